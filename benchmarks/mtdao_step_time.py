"""The time of MT-DAO's local step on GPT-2's layers, in default torch.optim.AdamW steps.

The optimizers take turns, and each ratio is the median over rounds, so a machine's drift cancels out.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from models import GPT2_LAYER, with_gradients

from lightning_demo.optim import MTDAO

VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "clip=1": {"clip": 1.0},
    "two momenta": {"betas": (0.9, 0.999), "omegas": (0.3, 0.6)},
    "preset='paper'": {"preset": "paper"},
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
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    torch.set_num_threads(1)
    params = with_gradients(GPT2_LAYER * args.layers, args.device)
    adamw = torch.optim.AdamW(params)
    print(f"{sum(p.numel() for p in params) / 1e6:.1f}M parameters on {args.device}, torch {torch.__version__}")
    for name, options in VARIANTS.items():
        mtdao = MTDAO(params, weight_decay=0.01, sync_every=10**6, **options)
        # The first two rounds allocate the state.
        rounds = [(seconds(mtdao, args.device), seconds(adamw, args.device)) for _ in range(2 + args.rounds)][2:]
        ours, theirs = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        print(f"{name:<16}{ratio:6.2f}x   ({ours:.1f} ms, AdamW {theirs:.1f} ms)", flush=True)


if __name__ == "__main__":
    main()
