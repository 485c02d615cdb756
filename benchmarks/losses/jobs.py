"""Keeping the machine's cores busy with the runs that are missing."""

import multiprocessing
import socket
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path

import torch

from losses import real, simulated
from losses.runs import Run, record


def work(results: Path, cores: int, find_missing: Callable[[], Sequence[Run]]) -> list[Run]:
    """Return the runs that failed, once no other is missing. A result may bring new ones, as a tuned rate does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "lightning_demo.strategies.classes"])
    running: dict[Run, list[multiprocessing.Process]] = {}
    tried: set[Run] = set()
    began = time.monotonic()
    while True:
        missing = find_missing()
        for run in missing:
            ranks, busy = run.workers if run.real else 1, sum(map(len, running.values()))
            if run not in tried and (not busy or busy + ranks <= cores):
                print(f"[{time.monotonic() - began:4.0f} s, {len(missing)} to go] {run}", flush=True)
                port = _free_port()
                running[run] = [
                    context.Process(target=_train, args=(results, run, rank, port), daemon=True)
                    for rank in range(ranks)
                ]
                for process in running[run]:
                    process.start()
                tried.add(run)
        if not running:
            return list(missing)
        wait([process.sentinel for processes in running.values() for process in processes if process.is_alive()], 5)
        for run, processes in list(running.items()):
            codes = [process.exitcode for process in processes]
            if None not in codes or any(codes):
                for process in running.pop(run):
                    process.kill()  # the ranks that wait for a failed one


def _train(results: Path, run: Run, rank: int, port: int) -> None:
    torch.set_num_threads(1)
    if run.real:
        real.join(rank, run.workers, port)
        _, scores = real.train(run)
        torch.distributed.destroy_process_group()
    else:
        _, scores = simulated.train(run)
    if rank == 0:
        record(results, run, scores)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
