"""Room for a job's sockets under the limit on open files, which is often only 1,024."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from math import prod

_MOST_FILES = 1 << 16  # some programs close every possible descriptor as they start
_SPARE = 128  # for NCCL's rings and helpers, data loaders and checkpoints
_NCCL_SETTINGS = "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"  # whose product each connection opens besides its own
_MOST_CHOSEN_BY_NCCL, _MOST_SOCKETS = 16, 512  # the first is for a connection on AWS, the second for a rank


def limit_nccl_sockets(workers: int) -> None:
    """In a large job, keep NCCL to one socket a connection, unless the user has chosen. Two hops have a flow a peer.

    NCCL reads its settings once, so call this before the first collective between nodes.
    """
    is_large = 2 * (workers - 1) * (1 + _MOST_CHOSEN_BY_NCCL) > _MOST_SOCKETS
    if is_large and not any(name in os.environ for name in _NCCL_SETTINGS):
        os.environ[_NCCL_SETTINGS[0]] = "0"  # as NCCL itself chooses outside AWS and Google Cloud


def sockets_of_groups(backends: Collection[str], workers: int, ranks_per_worker: int) -> int:
    """What each rank opens for a topology's groups, at least.

    >>> sockets_of_groups(["nccl"], 64, 8), sockets_of_groups(["gloo"], 64, 8)
    (126, 581)
    """
    sockets = 0
    if "gloo" in backends:  # it connects every pair of a group's ranks
        sockets += workers * ranks_per_worker - 1
        sockets += workers - 1 + ranks_per_worker - 1 if min(workers, ranks_per_worker) > 1 else 0
    if "nccl" in backends:  # only the all-to-all between workers connects every pair, once each way
        for_data = prod(map(_nccl_setting, _NCCL_SETTINGS))
        sockets += 2 * (workers - 1) * (1 + min(for_data, 64))
    return sockets


def raise_limit() -> int:
    """Raise this process's soft limit towards the hard one. Returns how many more files it may open.

    NCCL does so only on a group's first rank. How many sockets it opens also depends on the network card.
    """
    if sys.platform == "win32":
        return _MOST_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft == resource.RLIM_INFINITY or soft >= _MOST_FILES:
        return _MOST_FILES
    with suppress(ValueError):  # macOS has another, lower limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/dev/fd"))


def make_room_in_launcher(ranks: int) -> None:
    """torchrun may hold the store, to which each rank has torch's connection and ours. A small job leaves it alone."""
    if sys.platform == "linux" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        import resource

        with suppress(OSError):  # in a container, the parent may be out of reach
            soft, hard = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
            if soft < 4 * ranks + _SPARE:
                resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (min(hard, _MOST_FILES), hard))


def require_room(rooms: Sequence[int], sockets: int, store_connections: int) -> None:
    """``rooms`` has each rank's :func:`raise_limit`. Rank 0 may also hold the other end of the store's connections."""
    for rank, room in enumerate(rooms):
        lacking = sockets + (store_connections if rank == 0 else 0) + _SPARE - room
        if lacking > 0:
            raise RuntimeError(
                f"Rank {rank} may open only {room} more files, and a job of {len(rooms)} ranks needs room for"
                f" {room + lacking}, mostly for sockets. Raise the hard limit on open files (`ulimit -Hn`) on every"
                " machine, for example with `LimitNOFILE` in systemd or `--ulimit nofile=65536` in Docker."
            )


def _nccl_setting(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
