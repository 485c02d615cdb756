"""The time of an optimizer step on GPT-2's shapes, in torch.optim.AdamW steps: fused on a GPU, the default on a CPU.

The optimizers take turns on fresh gradients, and each ratio is the median over rounds, so a machine's drift cancels
out. On a GPU a step is queued behind other work, as it is behind a backward pass, and timed with events; the time that
the host takes to queue it is shown apart.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from models import MODELS, with_gradients
from torch import Tensor

from lightning_demo.comm.link import Link, Pending
from lightning_demo.optim import DeMo

Variants = dict[str, tuple[int, dict[str, Any]]]

CPU_VARIANTS: Variants = {
    "defaults, 1 worker": (1, {}),
    "defaults, 2 workers": (2, {}),
    "defaults, 8 workers": (8, {}),
    "topk=8, 2 workers": (2, {"topk": 8}),
    "preset='paper', 2 workers": (2, {"preset": "paper"}),
    "transform='random', 2 workers": (2, {"transform": "random"}),
    "update='muon', 2 workers": (2, {"update": "muon"}),
}
CUDA_VARIANTS: Variants = {
    "defaults, 2 workers": (2, {}),
    "defaults, 8 workers": (8, {}),
    "defaults, 64 workers": (64, {}),
    "preset='paper', 8 workers": (8, {"preset": "paper"}),
    "update='muon', 8 workers": (8, {"update": "muon"}),
    "fused=False, 8 workers": (8, {"fused": False}),
}
SETTLING_ROUNDS = {"cpu": 1, "cuda": 10}  # the first allocates the state; the kernels' search depends on the momentum
BACKWARD_CYCLES = 20_000_000


class Echo(Link):
    """Hands a worker its own packet as every peer's: all the decoding for that many workers, and no network."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._copies = workers

    def start_all_gather(self, tensor: Tensor) -> Pending:
        return lambda: tensor.repeat(self._copies, 1)


def seconds(work: Callable[[], Any], device: str) -> tuple[float, float]:
    """How long the device is busy, and how long the host is."""
    if device == "cpu":
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began,) * 2
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(BACKWARD_CYCLES)
    start.record()
    _, host = seconds(work, "cpu")
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000, host


def compare(model: str, variants: Variants, device: str, rounds: int) -> None:
    params = with_gradients(MODELS[model], device)
    adamw = torch.optim.AdamW(params, fused=True if device == "cuda" else None)
    where = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread"
    print(f"{sum(p.numel() for p in params) / 1e6:.1f}M parameters on {where}, torch {torch.__version__}")
    for name, (workers, options) in variants.items():
        demo = DeMo(params, weight_decay=0.01, **options)
        demo._engine.team = replace(demo._engine.team, lane=Echo(workers))
        times = []
        for _ in range(SETTLING_ROUNDS[device] + rounds):
            for param in params:
                param.grad.normal_()
            times.append((*seconds(demo.step, device), *seconds(adamw.step, device)))
        ours, our_host, theirs, their_host = (1000 * statistics.median(t) for t in zip(*times[-rounds:], strict=True))
        ratio = statistics.median(a / b for a, _, b, _ in times[-rounds:])
        host = f"; host {our_host:.2f} ms, AdamW {their_host:.2f} ms" if device == "cuda" else ""
        print(f"{name:<32}{ratio:6.2f}x   ({ours:.2f} ms, AdamW {theirs:.2f} ms{host})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", choices=MODELS, help="By default 28M on a CPU, 124M and 1B on a GPU.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="Run the variants whose name contains this.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    models, variants = (["124M", "1B"], CUDA_VARIANTS) if args.device == "cuda" else (["28M"], CPU_VARIANTS)
    for model in args.models or models:
        compare(model, {name: v for name, v in variants.items() if args.only in name}, args.device, args.rounds)


if __name__ == "__main__":
    main()
