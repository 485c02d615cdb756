"""The time of an optimizer step on GPT-2's layers, in default torch.optim.AdamW steps.

The optimizers take turns, and each ratio is the median over rounds, so a machine's drift cancels out.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from models import GPT2_LAYER, with_gradients
from torch import Tensor

from lightning_demo.comm.link import Link
from lightning_demo.optim import DeMo


class Echo(Link):
    """Hands a worker its own packet as every peer's: all of a step's work for that many workers, and no network."""

    def __init__(self, workers: int) -> None:
        super().__init__()
        self._copies = workers

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.repeat(self._copies, 1)


VARIANTS: dict[str, tuple[int, dict[str, Any]]] = {
    "defaults, 1 worker": (1, {}),
    "defaults, 2 workers": (2, {}),
    "defaults, 8 workers": (8, {}),
    "topk=8, 2 workers": (2, {"topk": 8}),
    "preset='paper', 2 workers": (2, {"preset": "paper"}),
    "transform='random', 2 workers": (2, {"transform": "random"}),
    "update='muon', 2 workers": (2, {"update": "muon"}),
}


def seconds(optimizer: torch.optim.Optimizer, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    optimizer.step()
    wait()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="Run the variants whose name contains this.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    params = with_gradients(GPT2_LAYER * args.layers, args.device)
    adamw = torch.optim.AdamW(params)
    print(f"{sum(p.numel() for p in params) / 1e6:.1f}M parameters on {args.device}, torch {torch.__version__}")
    for name, (workers, options) in VARIANTS.items():
        if args.only not in name:
            continue
        demo = DeMo(params, weight_decay=0.01, **options)
        demo._engine.link = Echo(workers)
        rounds = []
        for _ in range(1 + args.rounds):  # the first allocates the state
            for param in params:
                param.grad.normal_()
            rounds.append((seconds(demo, args.device), seconds(adamw, args.device)))
        ours, theirs = (1000 * statistics.median(side) for side in zip(*rounds[1:], strict=True))
        ratio = statistics.median(a / b for a, b in rounds[1:])
        print(f"{name:<32}{ratio:6.2f}x   ({ours:.1f} ms, AdamW {theirs:.1f} ms)")


if __name__ == "__main__":
    main()
