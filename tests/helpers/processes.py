"""Ranks that start, fail and exit as a script's do. They are forked from a server that has done the imports."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from commands import plain_environment
from ranks import free_port

TIMEOUT_SECONDS = 90


class Ended(NamedTuple):
    status: int | None  # None if it hung
    output: str


class Processes:
    def __init__(self, executable=sys.executable, **variables):
        command, environment = [executable, __file__, *sys.path], plain_environment() | variables
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def run(self, function, *args, size=2, absent=(), per_node=None, frozen=()):
        """How each rank ended. ``absent`` ranks never start, and ``frozen`` ones are not waited for."""
        port, per_node = free_port(), per_node or size
        with tempfile.TemporaryDirectory() as folder:
            ranks = {
                rank: {
                    **{"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
                    **{"LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node, "NODE_RANK": rank // per_node},
                }
                for rank in range(size)
                if rank not in absent
            }
            pickle.dump((function, args, ranks, frozen, folder), self._server.stdin)
            self._server.stdin.flush()
            statuses = pickle.load(self._server.stdout)
            ended = {rank: Ended(statuses.get(rank), Path(folder, str(rank)).read_text()) for rank in ranks}
        hung = [rank for rank in ranks if ended[rank].status is None and rank not in frozen]
        assert not hung, f"ranks {hung} hung:\n" + "\n".join(each.output for each in ended.values())
        return ended

    def stop(self):
        self._server.stdin.close()
        self._server.wait()
        self._server.stdout.close()


def _serve():
    """Returns only in a child, with what it is to run."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            function, args, ranks, frozen, folder = pickle.load(sys.stdin.buffer)
        except EOFError:
            sys.exit()
        children = {}
        for rank, place in ranks.items():
            if not (pid := os.fork()):
                os.environ.update({name: str(value) for name, value in place.items()})
                os.chdir(folder)
                log = os.open(str(rank), os.O_WRONLY | os.O_CREAT)
                os.dup2(log, 1)
                os.dup2(log, 2)
                return function, args
            children[rank] = pid
        pickle.dump(_reap(children, frozen), replies)
        replies.flush()


def _reap(children, frozen):
    statuses, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
    while children.keys() - statuses.keys() - set(frozen) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank in children.keys() - statuses.keys():
            pid, status = os.waitpid(children[rank], os.WNOHANG)
            if pid:
                statuses[rank] = os.waitstatus_to_exitcode(status)
    for rank in children.keys() - statuses.keys():
        os.kill(children[rank], signal.SIGKILL)
        os.waitpid(children[rank], 0)
    return statuses


if __name__ == "__main__":
    import gc

    import torch._dynamo
    import torch.distributed.nn.functional  # noqa: F401

    sys.path += sys.argv[1:]  # to unpickle the tests' functions
    del sys.argv[1:]
    gc.freeze()
    main, arguments = _serve()
    gc.freeze()  # the collections at exit take seconds
    main(*arguments)
