"""Keeping the machine's cores, and its GPU, busy with the runs that are missing."""

import multiprocessing
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch

from losses import real, stacked
from losses.runs import Run, record
from losses.traffic import savings

# Work for one process, in windows of text a step. A GPU is full with a few such processes.
_STACKED_WINDOWS = {"cuda": 1024, "cpu": 48}
_PROCESSES_ON_A_GPU = 6


@dataclass(frozen=True)
class Machine:
    results: Path
    cores: int
    device: str  # of the simulation
    bf16: bool  # for its gradients


def work(machine: Machine, find_missing: Callable[[], Sequence[Run]]) -> list[Run]:
    """Return the runs that failed, once no other is missing. A result may bring new ones, as a tuned rate does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "sklearn.datasets", "lightning_demo.strategies.namespaces"])
    running: dict[tuple[Run, ...], list[multiprocessing.Process]] = {}
    tried: set[Run] = set()
    began = time.monotonic()
    while True:
        missing = find_missing()
        for runs in _jobs([run for run in missing if run not in tried], machine.device):
            first, busy = runs[0], sum(map(len, running.values()))
            ranks = first.workers if first.real else 1
            on_gpu = sum(not each[0].real for each in running) if machine.device == "cuda" and not first.real else 0
            if (not busy or busy + ranks <= machine.cores) and on_gpu < _PROCESSES_ON_A_GPU:
                more = f", and {len(runs) - 1} more" * (len(runs) > 1)
                print(f"[{time.monotonic() - began:4.0f} s, {len(missing)} to go] {first}{more}", flush=True)
                port = _free_port()
                running[runs] = [
                    context.Process(target=_train, args=(machine, runs, rank, port), daemon=True)
                    for rank in range(ranks)
                ]
                for process in running[runs]:
                    process.start()
                tried.update(runs)
        if not running:
            return list(missing)
        wait([process.sentinel for processes in running.values() for process in processes if process.is_alive()], 5)
        for runs, processes in list(running.items()):
            codes = [process.exitcode for process in processes]
            if None not in codes or any(codes):
                for process in running.pop(runs):
                    process.kill()  # the ranks that wait for a failed one


def _jobs(runs: Sequence[Run], device: str) -> Iterator[tuple[Run, ...]]:
    cohorts: dict[object, list[Run]] = {}
    for run in runs:
        cohorts.setdefault(run if run.real else stacked.cohort_of(run), []).append(run)
    for alike in cohorts.values():
        size = max(_STACKED_WINDOWS[device] // (alike[0].workers * alike[0].batch), 1)
        yield from (tuple(alike[start : start + size]) for start in range(0, len(alike), size))


def _train(machine: Machine, runs: Sequence[Run], rank: int, port: int) -> None:
    torch.set_num_threads(1)
    if runs[0].real:
        real.join(rank, runs[0].workers, port)
        results, where = {runs[0]: real.train(runs[0])}, "CPU"
        torch.distributed.destroy_process_group()
        sys.stdout = None  # the strategies' closing tables
    else:
        results = stacked.train(runs, torch.device(machine.device), torch.bfloat16 if machine.bf16 else torch.float32)
        where = torch.cuda.get_device_name() if machine.device == "cuda" else "CPU"
        where += ", bf16" * machine.bf16
    for run, (model, scores) in results.items() if rank == 0 else ():
        record(machine.results, run, {**scores, **savings(model, run), "on": f"{where}, torch {torch.__version__}"})


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
