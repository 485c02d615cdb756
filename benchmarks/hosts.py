"""Hosts on one Linux machine: private network namespaces, joined by a link of a given speed or through a switch.

It needs iproute2, util-linux, and root or user namespaces. The machine's own interfaces are never touched, and the
hosts have no route to anything but each other.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

INTERFACE = "wire"
ADDRESSES = tuple(f"192.0.2.{number}" for number in range(1, 255))
# What may pass at once after a pause, in seconds of the link. A large burst would carry a small packet for free.
_BURST_SECONDS = 0.001
# A namespace lasts as long as a process in it. This one ends with its input, so also if we are killed.
_HOLDER = ("sh", "-c", "echo && exec cat")


class Refused(RuntimeError):
    """This machine does not let us build the hosts."""


class Wire(NamedTuple):
    megabits: float | None = None  # a second, each way; None is as fast as the kernel can copy
    round_trip_ms: float = 0

    def __str__(self) -> str:
        if self.megabits is None:
            speed = "unshaped"
        else:
            speed = f"{self.megabits / 1000:g} Gbit/s" if self.megabits >= 1000 else f"{self.megabits:g} Mbit/s"
        return speed + f", {self.round_trip_ms:g} ms" * (self.round_trip_ms > 0)


def link_bytes() -> float:
    """What has crossed the link, by the kernel's count on the calling process's host: the mean of the two ways."""
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    (counters,) = (counters.split() for name, _, counters in rows if name.strip() == INTERFACE)
    return (int(counters[0]) + int(counters[8])) / 2


class Hosts:
    """Get one from :func:`two_hosts`."""

    def __init__(self, stack: ExitStack, count: int = 2) -> None:
        self._stack, self._count, self._is_root, self._jobs = stack, count, os.geteuid() == 0, 0
        self._pids = [self._start_helper(["unshare", "--net", *["--map-root-user"] * (not self._is_root), *_HOLDER])]
        for _ in range(count - 1):
            self._add_namespace()

    def connect(self, wire: Wire) -> None:
        if wire.round_trip_ms:
            relay = [sys.executable, Path(__file__).with_name("delay.py"), wire.round_trip_ms / 2000, INTERFACE, "far"]
            self._start_helper(self._inside(0, *relay))
            self._configure(0, f"ip link set far netns {self._pids[1]}")
            self._configure(1, f"ip link set far name {INTERFACE}")
        else:
            self._configure(0, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {self._pids[1]}")
        for host in range(2):
            self._bring_up(host, wire)

    def set_link(self, is_up: bool) -> None:
        self._configure(1, f"ip link set {INTERFACE} {'up' if is_up else 'down'}")

    def enter(self, host: int) -> None:
        """Move this process, which must have a single thread, to a host."""
        for kind in ("net",) if self._is_root else ("user", "net"):
            with open(f"/proc/{self._pids[host]}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise Refused(f"Cannot enter a host's namespace: {os.strerror(ctypes.get_errno())}.")

    def environments(self, ranks_per_host: int = 1) -> Iterator[dict[str, str]]:
        """The variables of each rank of a new job."""
        self._jobs += 1
        for rank in range(self._count * ranks_per_host):
            place = {
                **{"RANK": rank, "WORLD_SIZE": self._count * ranks_per_host, "NODE_RANK": rank // ranks_per_host},
                **{"LOCAL_RANK": rank % ranks_per_host, "LOCAL_WORLD_SIZE": ranks_per_host},
                **{"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500 + self._jobs},
                **{"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""},
            }
            yield {name: str(value) for name, value in place.items()}

    def run(self, command: Sequence[Any], ranks_per_host: int = 1) -> Iterator[str]:
        """Start a command as a job's ranks, and yield rank 0's lines. If any rank fails, so does this."""
        with ExitStack() as stack:
            folder, ranks = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
            for rank, place in enumerate(self.environments(ranks_per_host)):
                inside = self._inside(rank // ranks_per_host, *command)
                out, err = (stack.enter_context((folder / f"{rank}.{kind}").open("w")) for kind in ("out", "err"))
                ranks.append(subprocess.Popen(inside, env=os.environ | place, stdout=out, stderr=err))
                stack.callback(_end, ranks[-1])
            output, unread, is_running = stack.enter_context((folder / "0.out").open()), "", True
            while is_running:
                time.sleep(0.2)
                statuses = [process.poll() for process in ranks]
                *lines, unread = (unread + output.read()).split("\n")
                yield from lines
                if failed := [rank for rank, status in enumerate(statuses) if status]:
                    logs = (f"Rank {rank} failed:\n{(folder / f'{rank}.err').read_text()}" for rank in failed)
                    raise RuntimeError("\n".join(logs))
                is_running = None in statuses

    def _add_namespace(self) -> None:
        self._pids.append(self._start_helper(self._inside(0, "unshare", "--net", *_HOLDER)))

    def _bring_up(self, host: int, wire: Wire) -> None:
        self._configure(host, f"ip address add {ADDRESSES[host]}/24 dev {INTERFACE}")
        self._configure(host, f"ip link set {INTERFACE} up")
        self._configure(host, "ip link set lo up")
        self._shape(host, INTERFACE, wire)

    def _shape(self, host: int, interface: str, wire: Wire) -> None:
        if wire.megabits is not None:
            burst = max(round(wire.megabits * 1e6 / 8 * _BURST_SECONDS), 3000)
            shape = f"tbf rate {wire.megabits}mbit burst {burst} latency 400ms"
            self._configure(host, f"tc qdisc add dev {interface} root {shape}")

    def _inside(self, host: int, *command: Any) -> list[str]:
        user = [] if self._is_root else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._pids[host]}", "--net", *user, *map(str, command)]

    def _start_helper(self, command: list[str]) -> int:
        """Returns once it has printed a line, by when it is in its namespace."""
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self._stack.callback(_end, process)
        if not process.stdout.readline():
            raise Refused(process.stderr.read().strip().rpartition("\n")[2])
        return process.pid

    def _configure(self, host: int, command: str) -> None:
        # Debian keeps tc out of an ordinary user's path.
        environment = os.environ | {"PATH": os.pathsep.join((*os.get_exec_path(), "/usr/sbin", "/sbin"))}
        result = subprocess.run(self._inside(host, *command.split()), env=environment, capture_output=True, text=True)
        if result.returncode:
            raise Refused(f"{command}: {result.stderr.strip()}")


class Switch(Hosts):
    """Each host has a link of its own to a switch. Get one from :func:`switched_hosts`."""

    def connect(self, wire: Wire) -> None:
        if wire.round_trip_ms:
            raise ValueError("A switch's links cannot be delayed.")
        self._add_namespace()
        self._split_off: Collection[int] = ()
        for bridge in ("main", "apart"):
            self._configure(-1, f"ip link add name {bridge} up type bridge")
        for host in range(self._count):
            self._configure(-1, f"ip link add port{host} type veth peer name {INTERFACE} netns {self._pids[host]}")
            self._configure(-1, f"ip link set port{host} master main up")
            self._shape(-1, f"port{host}", wire)
            self._bring_up(host, wire)

    def split_off(self, hosts: Collection[int]) -> None:
        """They reach only each other, and nobody is told."""
        self._split_off = hosts
        for host in hosts:
            self._configure(-1, f"ip link set port{host} master apart")

    def mend(self) -> None:
        for host in self._split_off:
            self._configure(-1, f"ip link set port{host} master main")
        self._split_off = ()


_Hosts = TypeVar("_Hosts", bound=Hosts)


def two_hosts(wire: Wire) -> AbstractContextManager[Hosts]:
    return _connected(Hosts, wire)


def switched_hosts(count: int, wire: Wire) -> AbstractContextManager[Switch]:
    return _connected(lambda stack: Switch(stack, count), wire)


@contextmanager
def _connected(build: Callable[[ExitStack], _Hosts], wire: Wire) -> Iterator[_Hosts]:
    with ExitStack() as stack:
        try:
            hosts = build(stack)
            hosts.connect(wire)
        except (Refused, FileNotFoundError) as error:
            raise Refused(
                f"Cannot build network namespaces and their links ({wire}): {error}. That needs Linux with iproute2 and"
                " util-linux, and root or user namespaces."
            ) from None
        yield hosts


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
