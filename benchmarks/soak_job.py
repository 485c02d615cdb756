"""The job that soak.py torments: two nodes of one rank, which save often and resume if they can.

A batch depends only on the rank and the step, so a run that resumes exactly prints the same losses again.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.distributed.nn.functional
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

from accelerate_plugin import DeMoPlugin, MTDAOPlugin
from lightning_demo import DeMoStrategy, MTDAOStrategy

SAVE_EVERY, STEP_SECONDS = 3, 0.05


class Job(NamedTuple):
    front: str  # "trainer" or "accelerate"
    method: str
    has_own_disks: bool
    timeout: float

    def run(self, rank: int) -> None:
        """In the folder that stands for this node's disk. It never ends by itself."""
        options: dict[str, Any] = {"timeout": self.timeout, **({"sync_every": 4} if self.method == "mtdao" else {})}
        (_with_trainer if self.front == "trainer" else _with_accelerate)(self, rank, options)


def _network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))


def _loss(model: nn.Module, rank: int, step: int) -> Tensor:
    time.sleep(STEP_SECONDS)
    inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(2 * step + rank))
    loss = (model(inputs) - inputs.roll(1, 1)).square().mean()
    print(f"\nstep {step} {loss.item().hex()}", flush=True)
    return loss


class _Module(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = _network()

    def training_step(self, _: Tensor) -> Tensor:
        return _loss(self.network, self.global_rank, self.global_step)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step % SAVE_EVERY == 0:
            self.trainer.save_checkpoint("latest")
            print(f"\nsaved {self.global_step}", flush=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def _with_trainer(job: Job, rank: int, options: dict[str, Any]) -> None:
    strategy = (DeMoStrategy if job.method == "demo" else MTDAOStrategy)(rank_files=job.has_own_disks, **options)
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, num_nodes=2, max_steps=10**6, barebones=True)
    trainer.fit(_Module(), DataLoader(range(10**6)), ckpt_path="latest" if Path("latest").exists() else None)


class _Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))


def _with_accelerate(job: Job, rank: int, options: dict[str, Any]) -> None:
    accelerator = Accelerator(cpu=True)
    accelerator.project_configuration.save_on_each_node = job.has_own_disks
    (DeMoPlugin if job.method == "demo" else MTDAOPlugin)(**options).attach(accelerator)
    model, counter = _network(), _Counter()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.register_for_checkpointing(counter)
    if Path("latest").exists():
        accelerator.load_state("latest")
    while True:
        accelerator.backward(_loss(model, rank, int(counter.steps)))
        optimizer.step()
        optimizer.zero_grad()
        counter.steps += 1
        if counter.steps % SAVE_EVERY == 0:
            accelerator.save_state("latest")
            print(f"\nsaved {int(counter.steps)}", flush=True)
