"""The example's validation loss under MT-DAO and under DDP, with the same AdamW, schedule, seed and batches.

Each worker is a process on gloo. With --device cuda they share one GPU.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_demo.optim.takeover import take_over
from lightning_demo.options import MTDAOOptions

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT, load_windows, warm_up_and_decay

BATCH = 16  # as in examples/train_lightning.py
VARIANTS = [None, {"preset": "local_adam"}, {}, {"wire": "bf16"}, {"wire": "compressed"}, {"overlap": True}]


def train(model: GPT, args: argparse.Namespace, seed: int, options: dict[str, Any] | None) -> tuple[float, float]:
    """The validation loss, and DDP's bytes over ours. ``options=None`` is DDP."""
    windows, validation = (
        data.tensors[0].to(args.device) for data in load_windows(args.steps * BATCH * args.workers, seed)
    )
    optimizer: Any = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.99), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay(step, args.steps))
    if options is not None:
        take_over(optimizer, MTDAOOptions.from_keywords(options))
    wrapped = DistributedDataParallel(model) if options is None else model
    for batch in windows[dist.get_rank() :: args.workers].split(BATCH):
        optimizer.zero_grad()
        wrapped(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    saving = 1.0
    if options is not None:
        traffic = optimizer._engine.traffic.take()
        saving = traffic["ddp_bytes"] / max(traffic["sent_bytes"], 1)
        optimizer._engine.agree(optimizer.param_groups, optimizer.state)
    with torch.no_grad():
        own = validation[dist.get_rank() :: args.workers]
        total = sum(model(batch) * len(batch) for batch in own.split(4 * BATCH)).cpu()
    dist.all_reduce(total)
    return float(total) / len(validation), saving


def run(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=args.workers)
    for seed in args.seeds:
        for options in args.options:
            torch.manual_seed(seed)
            loss, saving = train(GPT(args.width).to(args.device), args, seed, options)
            if rank == 0:
                setting = f"lr {args.lr}, {args.steps} steps, {args.workers} workers, seed {seed}"
                name = "DDP" if options is None else f"MT-DAO {json.dumps(options)}"
                print(f"{setting}, {name}: loss {loss:.4f}, saving {saving:.1f}x", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--steps", type=int, default=2400)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--options", type=json.loads, nargs="+", default=VARIANTS, help="""Such as '{"gain": 2}'. null is DDP."""
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (args, f"{folder}/store"), args.workers)


if __name__ == "__main__":
    main()
