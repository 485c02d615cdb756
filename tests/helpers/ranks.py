"""Real gloo ranks that stay up between tests, since starting one costs seconds."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 180


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, size, port, pipe):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    place = {"MASTER_ADDR": "127.0.0.1", **{name: str(value) for name, value in place.items()}}
    os.environ.update(place)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    environment = dict(os.environ)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        os.environ.clear()
        os.environ.update(environment)
        try:
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    def __init__(self, size):
        self.size = size
        self._processes, self._pipes = [], []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on every rank, and return the ranks' results."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        try:
            while len(results) < self.size:
                assert time.monotonic() < deadline, f"{function} hung; only ranks {list(results)} returned"
                for rank, pipe in enumerate(self._pipes):
                    if rank not in results and pipe.poll(0.01):
                        succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                        assert succeeded, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[rank] for rank in range(self.size)]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload(["torch._dynamo", "accelerate", "pytorch_lightning", "lightning"])
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, port, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def collectives():
    """The names of the collectives that reach gloo in the block, from Python or from DDP's C++."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name.removeprefix("gloo:") for event in profile.events() if event.name.startswith("gloo:")]


def snapshot(params):
    """Copies on the CPU. Shards are gathered."""
    return [getattr(param, "full_tensor", param.detach)().detach().cpu().clone() for param in params]


def identical(first, *others):
    """Whether lists of tensors are equal, bit for bit."""
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
