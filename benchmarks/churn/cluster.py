"""A job's nodes, each a process on a host of its own, and what they have printed."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from forks import fork_script
from hosts import Switch, Wire, switched_hosts

from churn.job import Job

_PATIENCE_SECONDS = 90


class Problem(Exception):
    """The first argument is its kind."""


class Line(NamedTuple):
    checksum: str
    time: float


class Process:
    def __init__(self, pid: int, log: Path) -> None:
        self._pid, self.log, self._status = pid, log, None

    @property
    def status(self) -> int | None:
        if self._status is None:
            has_ended, status = os.waitpid(self._pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if has_ended else None
        return self._status

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    @property
    def step(self) -> int:
        return max(self.lines("step"), default=0)

    def lines(self, kind: str) -> dict[int, Line]:
        """By step."""
        found = re.findall(rf"^{kind} (\d+) (\d+) (\S+)\n", self.output, re.MULTILINE)
        lines = {int(step): Line(checksum, float(at)) for step, checksum, at in found}
        if len(lines) < len(found):
            raise Problem("lost steps", f"{self.log.name} has repeated one")
        return lines

    def send(self, number: int) -> None:
        if self.status is None:
            os.kill(self._pid, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        while self.status is None:
            time.sleep(0.01)


class Cluster:
    """``nodes`` has each node's latest process, and ``processes`` all that there have been."""

    def __init__(self, job: Job, switch: Switch, folder: Path) -> None:
        self.job, self.switch, self.folder = job, switch, folder
        self.nodes: dict[int, Process] = {}
        self.processes: list[Process] = []
        self.start_all()

    def start_all(self) -> None:
        self._environments = list(self.switch.environments())
        for node in range(len(self._environments)):
            self.start(node)

    def start(self, node: int) -> None:
        self.nodes[node] = self._fork(self.job.run, node, self._environments[node])

    def open(self, step: int) -> Process:
        """Load that step's checkpoint in a job of one process."""
        alone = self._environments[0] | {"WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29400"}
        return self._fork(partial(self.job.open, f"step-{step}"), 0, alone)

    def kill_all(self) -> None:
        for process in self.processes:
            process.kill()

    def wait_until(self, condition: Callable[[], object], running: Iterable[int] = ()) -> None:
        deadline, running = time.monotonic() + _PATIENCE_SECONDS, list(running)
        while not condition():
            ended = [node for node in running if self.nodes[node].status is not None]
            if ended and not condition():
                raise Problem("needless ends", f"node {ended[0]} has ended")
            if time.monotonic() > deadline:
                raise Problem("hangs", f"what was waited for has not happened in {_PATIENCE_SECONDS} s")
            time.sleep(0.1)

    def train(self, nodes: Iterable[int], steps: int = 3) -> None:
        """Until each of these has taken some more steps."""
        ours = {node: self.nodes[node] for node in nodes}
        goal = max(each.step for each in ours.values()) + steps
        self.wait_until(lambda: all(each.step >= goal for each in ours.values()), ours)

    def describe(self) -> str:
        """The end of each node's log."""
        parts = []
        for process in self.nodes.values():
            distinct = dict.fromkeys(process.output.splitlines())
            lines = [line[:400] for line in distinct if not re.match(r"step |saved |\s*$", line)]
            parts += [f"--- {process.log.name}, status {process.status}, after step {process.step}", *lines[-25:]]
        return "\n".join(parts)

    def _fork(self, script: Callable[[], None], host: int, environment: dict[str, str]) -> Process:
        log = self.folder / f"{len(self.processes)}_node_{host}.log"
        pid = fork_script(script, partial(self.switch.enter, host), self.folder, environment, log)
        self.processes.append(Process(pid, log))
        return self.processes[-1]


@contextmanager
def running(job: Job, nodes: int, wire: Wire) -> Iterator[Cluster]:
    with switched_hosts(nodes, wire) as switch, TemporaryDirectory() as folder:
        cluster = Cluster(job, switch, Path(folder))
        try:
            yield cluster
        except Problem as problem:
            print(f"{job}: {problem.args[1]}", cluster.describe(), sep="\n", flush=True)
            raise
        finally:
            cluster.kill_all()
