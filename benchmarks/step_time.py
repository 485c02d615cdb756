"""The time of an optimizer step on GPT-2's shapes, in torch.optim.AdamW steps: fused on a GPU, the default on a CPU.

The optimizers take turns on fresh gradients, and each one's shortest time counts, since a busy machine only adds to it.
The network is left out. On a CPU, the time is the process's own, and the C library is told to keep the memory that is
freed. Otherwise AdamW may or may not spend half of its time on page faults. On a GPU a step is timed in two ways:

- whole: from the call, on an idle device, until the device is idle again, which includes all of the host's work;
- queued: the device's time alone, as when the step is queued behind a backward pass.
"""

import argparse
import ctypes
import platform
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from models import MODELS, with_gradients
from torch import Tensor

from lightning_demo.distributed.all_to_all import Exchanges
from lightning_demo.distributed.communicator import Communicator, Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync import small_means
from lightning_demo.sync.two_hops import ROWS

Builder = Callable[[list[Tensor]], torch.optim.Optimizer]

SETTLING_ROUNDS = {"cpu": 12, "cuda": 12}  # the buffer fills up, and second moments are shared at most early steps
BACKWARD_CYCLES = 20_000_000
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Echo(Communicator):
    """Hands a worker its own packet as every peer's: all of a step's work for that many workers, and no network."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._place = (0, workers)
        self._past: deque[Tensor] = deque(maxlen=workers)

    def start_all_gather(self, tensor: Tensor) -> Pending:
        return lambda: tensor.expand(self.size, *tensor.shape).contiguous()

    def start_exchanges(
        self, exchanges: Exchanges, device: torch.device, after_loss: object = None
    ) -> Callable[[], tuple[Tensor, ...]]:
        """Each peer sends the tiles of another of the last steps, as the sum of equal ones would be all ties."""
        if exchanges.func.__module__ == small_means.__name__:
            return partial(exchanges, lambda data, *_: data)
        sent: list[Tensor] = []

        def all_to_all(data: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
            if sent:  # every owner answers with the tiles that it was sent, in each of its rows
                tiles = [each[len(each) - size // ROWS :] for each, size in zip(sent, from_each, strict=True)]
                self._past.append(tiles[0])
                return torch.cat([each for each in tiles for _ in range(ROWS)])
            sent.extend(data.split(list(to_each)))
            received = sent[0].repeat(self.size, 1)
            for row, tiles in zip(received[1:], cycle(self._past), strict=False):
                row[len(row) - len(tiles) :] = tiles
            return received.flatten()

        results = exchanges(all_to_all)
        return lambda: results

    def broadcast(self, tensors: Any, source: int = 0) -> None:
        pass


class Node(Echo):
    """The ranks of one worker."""

    def start_sum_(self, tensor: Tensor) -> Pending:
        return lambda: tensor.mul_(self.size)


def echoing(workers: int, ranks: int = 1) -> Topology:
    return Topology(Echo(workers * ranks), Node(ranks) if ranks > 1 else Communicator.alone(), Echo(workers))


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def cpu_seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()  # which leaves out the time given to other programs
    work()
    return time.process_time() - began


def whole_seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def queued_seconds(work: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(BACKWARD_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def compare(model: str, builders: dict[str, Builder], device: str, rounds: int) -> None:
    params = with_gradients(MODELS[model], device)
    adamw = torch.optim.AdamW(params, fused=True if device == "cuda" else None)
    where = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread"
    print(f"{sum(p.numel() for p in params) / 1e6:.1f}M parameters on {where}, torch {torch.__version__}")
    timers = {"whole": whole_seconds, "queued": queued_seconds} if device == "cuda" else {"": cpu_seconds}

    def turn(optimizer: torch.optim.Optimizer, timer: Callable[..., float]) -> tuple[float, float]:
        for param in params:
            param.grad.normal_()
        return timer(optimizer.step), timer(adamw.step)

    for name, build in builders.items():
        began = time.perf_counter()
        optimizer = build(params)
        optimizer.step()
        first_use = time.perf_counter() - began
        for _ in range(SETTLING_ROUNDS[device]):
            turn(optimizer, next(iter(timers.values())))
        line = f"{name:<32}"
        for label, timer in timers.items():
            times = [turn(optimizer, timer) for _ in range(rounds)]
            ours, theirs = (1000 * min(side) for side in zip(*times, strict=True))
            line += f"{label}{ours / theirs:6.2f}x ({ours:.2f} ms, AdamW {theirs:.2f})   "
        print(line + f"first use {first_use:.1f} s" * (device == "cuda"), flush=True)
        del optimizer


def run(description: str, builders: dict[str, dict[str, Builder]]) -> None:
    """The command line, given each device's variants."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", choices=MODELS, help="By default 28M on a CPU, 124M and 1B on a GPU.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="Run the variants whose name contains this.")
    parser.add_argument("--page-faults", action="store_true", help="Leave the C library's allocator as it is.")
    parser.add_argument("--quick", action="store_true", help="One round on a tiny model, to see that it runs.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    if not (args.page_faults or args.quick):
        keep_freed_memory()
    models = ["tiny"] if args.quick else ["124M", "1B"] if args.device == "cuda" else ["28M"]
    chosen = {name: build for name, build in builders[args.device].items() if args.only in name}
    for model in args.models or models:
        compare(model, chosen, args.device, 1 if args.quick else args.rounds)


def demo(workers: int, ranks: int = 1, **options: Any) -> Builder:
    return around(partial(DeMo, weight_decay=0.01, **options), workers, ranks)


def around(build_optimizer: Builder, workers: int, ranks: int = 1, **options: Any) -> Builder:
    """A script's optimizer, as a front end would take it over."""

    def build(params: list[Tensor]) -> torch.optim.Optimizer:
        optimizer = build_optimizer(params)
        take_over(optimizer, DeMoOptions(**options), echoing(workers, ranks))
        return optimizer

    return build


SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01)
RMSPROP = partial(torch.optim.RMSprop, lr=0.001, weight_decay=0.01)

CPU_VARIANTS = {
    "defaults, 1 worker": demo(1),
    "defaults, 2 workers": demo(2),
    "defaults, 5 workers": demo(5),  # each of the fewest workers that take two hops owns the most tiles
    "defaults, 8 workers": demo(8),
    "defaults, 80 workers": demo(80),
    "topk=256, 2 workers": demo(2, topk=256),
    "topk=256, 8 workers": demo(8, topk=256),
    "preset='paper', 2 workers": demo(2, preset="paper"),
    "transform='random', 2 workers": demo(2, transform="random"),
    "update='muon', 2 workers": demo(2, update="muon"),
    "update='local_muon', 2 workers": demo(2, update="local_muon"),
}
CUDA_VARIANTS = {
    "defaults, 2 workers": demo(2),
    "defaults, 8 workers": demo(8),
    "defaults, 64 workers": demo(64),
    "defaults, 8 workers of 8 ranks": demo(8, ranks=8),
    "defaults, 64 workers of 8 ranks": demo(64, ranks=8),
    "topk=256, 8 workers": demo(8, topk=256),
    "topk=1024, 8 workers": demo(8, topk=1024),
    "SGD alone": SGD,
    "SGD, 8 workers": around(SGD, 8),
    "RMSprop alone": RMSPROP,
    "RMSprop, 8 workers": around(RMSPROP, 8),
    "preset='paper', 8 workers": demo(8, preset="paper"),
    "update='muon', 8 workers": demo(8, update="muon"),
    "update='local_muon', 8 workers": demo(8, update="local_muon"),
    "torch.optim.Muon, matrices only": lambda params: torch.optim.Muon([each for each in params if each.ndim == 2]),
    "fused=False, 8 workers": demo(8, fused=False),
}

if __name__ == "__main__":
    run(__doc__, {"cpu": CPU_VARIANTS, "cuda": CUDA_VARIANTS})
