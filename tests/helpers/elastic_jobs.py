"""Nodes of scripts/survivor.py on this machine, which a test can kill, freeze and start again."""

import json
import os
import re
import signal
import socket
import time
from contextlib import suppress
from itertools import count

from commands import SCRIPTS, end, start

_SECONDS = 120
_NOISE = re.compile(r"step |\s*$|.*(nanobind|- leaked|it/s\]|torchao|runtime|sent_bytes|\^\^\^)|.\[A")
_blocks = count()


def free_ports(number):
    """The first of a run, below the range from which the kernel hands ports to connections."""
    while True:
        first = 10_000 + (os.getpid() * 97 + next(_blocks)) % 600 * 16
        with suppress(OSError):
            for port in range(first, first + number):
                socket.create_server(("127.0.0.1", port)).close()
            return first


class Nodes:
    def __init__(self, python, folder, front, method, nodes=3, per_node=1, **options):
        self.python, self.folder, self.nodes, self.per_node = python, folder, nodes, per_node
        self.front, self.method, self.options = front, method, {"min_workers": 2, "timeout": 100, **options}
        self.port, self.processes, self.logs, self.all_logs = free_ports(nodes * per_node + 1), {}, {}, []

    def __enter__(self):
        for node in range(self.nodes):
            self.start(node)
        return self

    def __exit__(self, *_):
        for rank, process in self.processes.items():
            if process.poll() is None:
                with suppress(OSError):
                    self.send(rank, signal.SIGKILL)
            end(process)

    def start(self, node, **changes):
        for rank in range(node * self.per_node, (node + 1) * self.per_node):
            place = {"RANK": rank, "WORLD_SIZE": self.nodes * self.per_node, "NODE_RANK": node}
            place |= {"LOCAL_RANK": rank % self.per_node, "LOCAL_WORLD_SIZE": self.per_node}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
            self.launch(rank, self.script(**changes), {name: str(value) for name, value in place.items()})

    def script(self, **changes):
        return SCRIPTS / "survivor.py", self.front, self.method, json.dumps(self.options | changes)

    def launch(self, rank, arguments, variables=None):
        if rank in self.processes:
            self.processes[rank].wait(_SECONDS)
        self.logs[rank] = self.folder / f"{len(self.all_logs)}_rank_{rank}.log"
        self.all_logs.append(self.logs[rank])
        with self.logs[rank].open("w") as log:
            self.processes[rank] = start((self.python, *arguments), log, self.folder, variables)

    def send(self, rank, number):
        os.kill(int((self.folder / f"pid_{rank}").read_text()), number)

    def kill_in(self, place, rank):
        (self.folder / f"die_in_{place}_{rank}").touch()
        self.ended(rank)

    def output(self, rank):
        return self.logs[rank].read_text(errors="replace")

    def step(self, rank):
        return max(_steps(self.output(rank)), default=0)

    def wait_until(self, condition, watched=()):
        deadline = time.monotonic() + _SECONDS
        while not condition():
            has_ended = any(self.processes[rank].poll() is not None for rank in watched) and not condition()
            assert time.monotonic() < deadline and not has_ended, self.report()  # noqa: PT018
            time.sleep(0.05)

    def train(self, *ranks, steps=12):
        """Until each of these has taken some more steps."""
        self.wait_until(lambda: all(map(self.step, ranks)), ranks)
        goal = max(map(self.step, ranks)) + steps
        self.wait_until(lambda: min(map(self.step, ranks)) >= goal, ranks)

    def ended(self, rank):
        self.wait_until(lambda: self.processes[rank].poll() is not None)
        return self.processes[rank].returncode

    def finish(self, *ranks):
        """They end with the same weights, and every process has taken each step once, at the same learning rate."""
        (self.folder / "soon").write_text(str(max(map(self.step, ranks)) + 25))
        (self.folder / "soon").rename(self.folder / "stop_at")
        assert [self.ended(rank) for rank in ranks] == [0] * len(ranks), self.report()
        assert len({re.findall(r"^weights (\w+)", self.output(rank), re.MULTILINE)[0] for rank in ranks}) == 1
        seen = {}
        for output in (log.read_text(errors="replace") for log in self.all_logs):
            steps = _steps(output)
            assert not steps or list(steps) == list(range(min(steps), max(steps) + 1)), self.report()
            assert all(seen.setdefault(step, rest) == rest for step, rest in steps.items()), self.report()
            assert "differs between ranks" not in output, self.report()
            assert "different values" not in output, self.report()

    def report(self):
        parts = []
        for log in self.all_logs:
            lines = [line[:300] for line in log.read_text(errors="replace").splitlines() if not _NOISE.match(line)]
            parts += [
                f"--- {log.name}, after step {max(_steps(log.read_text(errors='replace')), default=0)}",
                *lines[-30:],
            ]
        return "\n".join(parts)


def _steps(output):
    found = re.findall(r"^step (\d+) (.*)\n", output, re.MULTILINE)
    steps = {int(step): rest for step, rest in found}
    assert len(steps) == len(found), f"a step was repeated:\n{output}"
    return steps
