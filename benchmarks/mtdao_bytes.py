"""MT-DAO's bytes at a fixed period and DDP's, by the kernel's count and by ours. Linux only.

It runs in a private network namespace, where loopback carries this job alone. That needs root, or user namespaces.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_demo.optim import MTDAO
from lightning_demo.sync.engine import engine_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT, load_windows

INSIDE = "WIRE_BYTES_INSIDE_NAMESPACE"
VARIANTS = [{}, {"wire": "bf16"}, {"wire": "compressed"}]
PERIOD = 32


def loopback_bytes() -> int:
    dist.barrier()
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    dist.barrier()
    return int(line.partition(":")[2].split()[8])


def bytes_a_step(options: dict[str, Any] | None, steps: int) -> tuple[float, float]:
    """A worker's, by the kernel's count and by ours. ``options=None`` is DDP."""
    model = GPT() if options is not None else DistributedDataParallel(GPT())
    optimizer: Any = (
        torch.optim.AdamW(model.parameters())
        if options is None
        else MTDAO(model.parameters(), **({"sync_every": PERIOD} | options))
    )
    windows = load_windows(steps, seed=dist.get_rank())[0].tensors[0]
    before = loopback_bytes()
    for batch in windows.split(1):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    kernel = (loopback_bytes() - before) / dist.get_world_size()
    return kernel / steps, 0 if options is None else engine_of(optimizer).traffic.take()["sent_bytes"] / steps


def run(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=args.workers)
    ddp = bytes_a_step(None, PERIOD)[0]
    lines = [f"{args.workers} workers, bytes a step for each", f"{'DDP':<32}kernel {ddp:>10,.0f}"]
    for options in args.options:
        kernel, counted = bytes_a_step(options, args.steps)
        name = f"MT-DAO {json.dumps(options)}"
        lines.append(f"{name:<32}kernel {kernel:>10,.0f}, comm/sent_bytes {counted:>8,.0f}: {ddp / kernel:.1f}x fewer")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2 * PERIOD, help="A multiple of every period.")
    parser.add_argument("--options", type=json.loads, nargs="+", default=VARIANTS)
    args = parser.parse_args()
    if INSIDE not in os.environ:
        inner = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        unshare = ["unshare", "--net", *(["--map-root-user"] * (os.geteuid() != 0))]
        sys.exit(subprocess.call([*unshare, *inner], env={**os.environ, INSIDE: "1", "GLOO_SOCKET_IFNAME": "lo"}))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (args, f"{folder}/store"), args.workers)


if __name__ == "__main__":
    main()
