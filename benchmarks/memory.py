"""Optimizer state and peak memory on GPT-2's layers, beside AdamW's. Linux only.

Each optimizer runs in a fresh process. The peak is the most that the kernel (or CUDA's allocator) held during three
steps, above the weights and gradients; scratch is the peak less the state.
"""

import argparse
import multiprocessing
import os
import re
from pathlib import Path
from typing import Any

import torch
from models import MODELS, Shapes, with_gradients

from lightning_demo.optim import DeMo

VARIANTS: dict[str, dict[str, Any] | None] = {
    "AdamW": None,
    "defaults": {},
    "preset='paper'": {"preset": "paper"},
    "update='muon'": {"update": "muon"},
}


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(options: dict[str, Any] | None, shapes: Shapes, device: str) -> tuple[int, int, int]:
    def build(params: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(params) if options is None else DeMo(params, **options)

    torch.set_num_threads(1)
    build(with_gradients([(128, 128), (128,)], device)).step()  # loads the code, which is not the optimizer's memory
    params = with_gradients(shapes, device)
    before, optimizer = peak_bytes(device), build(params)
    for _ in range(3):
        optimizer.step()
    state = sum(
        value.nbytes for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)
    )
    return sum(param.nbytes for param in params), state, peak_bytes(device) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="Two variants on a tiny model, to see that it runs.")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc returns what is freed
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # which any optimizer imports
    adamw_peak = 0
    for name, options in list(VARIANTS.items())[: 2 if args.quick else None]:
        with context.Pool(1) as pool:
            weights, state, peak = pool.apply(measure, (options, MODELS["tiny" if args.quick else "28M"], args.device))
        adamw_peak = adamw_peak or peak
        print(
            f"{name:<16} state {state / weights:.2f}x the weights, scratch {(peak - state) / 1e6:5.1f} MB,"
            f" peak {peak / 1e6:.0f} MB ({peak / adamw_peak:.2f}x AdamW's)"
        )


if __name__ == "__main__":
    main()
