"""The callback's count of bytes against the kernel's, for DeMo and for DDP. Linux only.

It runs in a private network namespace, where loopback carries this job alone. That needs root, or user namespaces.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT, load_windows

FIRST, LAST = 5, 25  # the steps between which bytes are counted
INSIDE = "WIRE_BYTES_INSIDE_NAMESPACE"


def loopback_bytes() -> int:
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.partition(":")[2].split()[8])


class Counted(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT(width=256, layers=4)
        self.readings: list[dict[str, float]] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.gpt(*batch)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step in (FIRST, LAST):
            self.trainer.strategy.barrier()
            logged = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
            self.readings.append({"kernel": loopback_bytes() / self.trainer.world_size, **logged})
            self.trainer.strategy.barrier()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def bytes_a_step(strategy: str, workers: int) -> dict[str, float]:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    model = Counted()
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=workers, max_steps=LAST, **quiet)
    trainer.fit(model, DataLoader(load_windows(LAST * workers, seed=0)[0]))
    first, last = model.readings
    return {name: (last[name] - first[name]) / (LAST - FIRST) for name in last}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    if INSIDE not in os.environ:
        inner = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        environment = {**os.environ, INSIDE: "1", "GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(
            subprocess.call(["unshare", "--net", *(["--map-root-user"] * (os.geteuid() != 0)), *inner], env=environment)
        )

    demo, ddp = bytes_a_step("demo", workers), bytes_a_step("ddp", workers)
    if torch.distributed.get_rank() == 0:
        for name, counted, kernel in (
            ("comm/sent_bytes", demo["comm/sent_bytes"], demo["kernel"]),
            ("comm/ddp_bytes", demo["comm/ddp_bytes"], ddp["kernel"]),
        ):
            print(f"{name:<16} {counted:>12,.0f} a step, the kernel {kernel:>12,.0f}: {counted / kernel:.3f}")


if __name__ == "__main__":
    main()
