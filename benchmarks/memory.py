"""Optimizer state and peak memory on GPT-2's layers, beside AdamW's. Linux only.

Each optimizer runs in a fresh process, with no network. The peak is the most that the kernel (or CUDA's allocator) held
during three steps, above the weights and gradients. The state includes what an owner of tiles keeps in two hops, and
scratch is the peak less the state. It is also measured on half of the model, as only the packets should make it grow.
"""

import argparse
import multiprocessing
import os
import re
from pathlib import Path

import torch
from models import MODELS, Shapes, with_gradients
from step_time import Builder, demo

from lightning_demo.sync.engine import has_engine

VARIANTS: dict[str, Builder] = {
    "AdamW": torch.optim.AdamW,
    "6 workers": demo(6),
    "2 workers": demo(2),
    "64 workers": demo(64),
    "6 workers, topk=1024": demo(6, topk=1024),
    "preset='paper'": demo(2, preset="paper"),
    "update='muon'": demo(2, update="muon"),
}


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    entries = [*optimizer.state.values()]
    if has_engine(optimizer):
        entries += optimizer.state_dict()["demo"].get("reducer", {}).get("errors", {}).values()
    return sum(value.nbytes for entry in entries for value in entry.values() if torch.is_tensor(value))


def measure(name: str, shapes: Shapes, device: str) -> tuple[int, int, int]:
    build = VARIANTS[name]
    torch.set_num_threads(1)
    build(with_gradients([(128, 128), (128,)], device)).step()  # loads the code, which is not the optimizer's memory
    params = with_gradients(shapes, device)
    before, optimizer = peak_bytes(device), build(params)
    for _ in range(3):  # the second moments are shared in the second
        for param in params:
            param.grad.normal_()
        optimizer.step()
    peak = peak_bytes(device) - before
    return sum(param.nbytes for param in params), state_bytes(optimizer), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="28M", choices=MODELS)
    parser.add_argument("--quick", action="store_true", help="Two variants on a tiny model, to see that it runs.")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc returns what is freed
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # which any optimizer imports
    shapes, adamw_peak = MODELS["tiny" if args.quick else args.model], 0
    for name in list(VARIANTS)[: 2 if args.quick else None]:
        results = []
        for part in (shapes, shapes[: len(shapes) // 2]):
            with context.Pool(1) as pool:
                results.append(pool.apply(measure, (name, part, args.device)))
        (weights, state, peak), (_, half_state, half_peak) = results
        adamw_peak = adamw_peak or peak
        print(
            f"{name:<21} state {state / weights:.2f}x the weights, scratch {(peak - state) / 1e6:5.1f} MB"
            f" ({(half_peak - half_state) / 1e6:5.1f} on half), peak {peak / 1e6:.0f} MB"
            f" ({peak / adamw_peak:.2f}x AdamW's)",
            flush=True,
        )


if __name__ == "__main__":
    main()
