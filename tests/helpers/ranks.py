"""Real gloo ranks that stay up between tests, since starting one costs seconds."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 180


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    environment = dict(os.environ)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        os.environ.clear()
        os.environ.update(environment)
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """``variables`` are added to the ranks' environment."""

    def __init__(self, size, executable=sys.executable, **variables):
        self.size, self._executable, self._variables = size, executable, variables
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return the ranks' results."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        try:
            while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"{function} hung; only ranks {list(results)} returned"
                rank = self._pipes.index(ready[0])
                succeeded, results[rank] = pickle.loads(ready[0].recv_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.wait()
            pipe.close()
        self._processes, self._pipes = [], []

    def _start(self):
        shared = {"WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.size}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **self._variables}
        for rank in range(self.size):
            place = {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            ours, theirs = multiprocessing.Pipe()
            command = [self._executable, __file__, str(theirs.fileno()), *sys.path]
            self._processes.append(subprocess.Popen(command, env=os.environ | place, pass_fds=[theirs.fileno()]))
            self._pipes.append(ours)
            theirs.close()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def collectives(prefix="gloo:"):
    """The names of the collectives that reach gloo in the block, from Python or from DDP's C++.

    With the prefix ``c10d::``, they are in the order in which they were called, across all groups.
    """
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    # profile.events() would take seconds to build a tree of every operator.
    events = [event for event in profile.profiler.kineto_results.events() if event.name().startswith(prefix)]
    names += [event.name().removeprefix(prefix) for event in sorted(events, key=lambda event: event.start_ns())]


def snapshot(params):
    """Copies on the CPU. Shards are gathered."""
    return [getattr(param, "full_tensor", param.detach)().detach().cpu().clone() for param in params]


def identical(first, *others):
    """Whether lists of tensors are equal, bit for bit."""
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


if __name__ == "__main__":
    import torch.distributed.nn.functional

    descriptor, *path = sys.argv[1:]
    sys.path += path  # to unpickle the tests' functions
    del sys.argv[1:]
    _serve(Connection(int(descriptor)))
