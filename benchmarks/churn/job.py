"""A node's script: the examples' GPT under the Trainer or Accelerate. It resumes from its newest checkpoint.

It prints a line for each step and each save, and trains until its last step or the one in the file ``stop_at``.
"""

import os
import sys
import time
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_demo
from accelerate_plugin import DeMoPlugin, MTDAOPlugin

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import shakespeare

_WINDOWS = 100_000


class Job(NamedTuple):
    front: str  # "trainer" or "accelerate"
    method: str
    options: Mapping[str, Any]
    width: int = 128
    layers: int = 2
    batch: int = 1  # for each rank
    steps: int = 10**6
    save_every: int = 10**7
    step_seconds: float = 0  # a pause that stands for a GPU's work
    start_seconds: float = 0  # one that stands for starting Python and building the model
    seed: int = 0

    def run(self) -> None:
        time.sleep(self.start_seconds)
        self._set_up(newest_save(), is_training=True)

    def open(self, checkpoint: str) -> None:
        """Resume in this process alone, and print the weights' checksum."""
        self._replace(options={})._set_up(checkpoint, is_training=False)

    def model(self) -> nn.Module:
        torch.manual_seed(self.seed)
        return shakespeare.GPT(self.width, self.layers)

    def optimizer_and_scheduler(self, model: nn.Module) -> tuple[Any, Any]:
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.99), weight_decay=0.1)
        factor = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: shakespeare.warm_up_and_decay(at, self.steps))
        return optimizer, factor

    def loss(self, model: nn.Module, step: int, rank: int) -> Tensor:
        time.sleep(self.step_seconds)
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return model(windows(self.seed)[0][torch.randint(_WINDOWS, (self.batch,), generator=generator)])

    def _set_up(self, checkpoint: str | None, is_training: bool) -> None:
        (_with_trainer if self.front == "trainer" else _with_accelerate)(self, checkpoint, is_training)


@cache
def windows(seed: int) -> tuple[Tensor, Tensor]:
    train, validation = shakespeare.load_windows(_WINDOWS, seed)
    return train.tensors[0], validation.tensors[0]


@torch.no_grad()
def validation_loss(model: nn.Module) -> float:
    held_out = windows(0)[1]
    return float(sum(model(each) * len(each) for each in held_out.split(64)) / len(held_out))


def newest_save() -> str | None:
    steps = [int(each.suffix[1:]) for each in Path().glob("complete.*")]
    return f"step-{max(steps)}" if steps else None


def _say(kind: str, step: int, model: nn.Module) -> None:
    checksum = zlib.crc32(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes())
    os.write(1, f"\n{kind} {step} {checksum} {time.monotonic():.3f}\n".encode())


def _after_step(job: Job, step: int, model: nn.Module, save: Any) -> bool:
    """Whether it was the last."""
    _say("step", step, model)
    if step % job.save_every == 0:
        save(f"step-{step}")
        Path(f"complete.{step}").touch()
        _say("saved", step, model)
    return Path("stop_at").exists() and step >= int(Path("stop_at").read_text())


def _after_training(job: Job, step: int, model: nn.Module) -> None:
    _say("finished", step, model)
    if step == job.steps and lightning_demo.is_leader():
        print(f"\nvalidation {validation_loss(model)}", flush=True)


class _Module(L.LightningModule):
    def __init__(self, job: Job, is_training: bool) -> None:
        super().__init__()
        self.job, self.gpt, self.is_training = job, job.model(), is_training

    def on_train_start(self) -> None:
        if not self.is_training:
            _say("opened", self.global_step, self.gpt)
            os._exit(0)

    def training_step(self, _: Tensor) -> Tensor:
        return self.job.loss(self.gpt, self.global_step, self.global_rank)

    def on_train_batch_end(self, *_: Any) -> None:
        self.trainer.should_stop = _after_step(self.job, self.global_step, self.gpt, self.trainer.save_checkpoint)

    def on_train_end(self) -> None:
        _after_training(self.job, self.global_step, self.gpt)

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.job.optimizer_and_scheduler(self.gpt)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def _with_trainer(job: Job, checkpoint: str | None, is_training: bool) -> None:
    strategy = (lightning_demo.DeMoStrategy if job.method == "demo" else lightning_demo.MTDAOStrategy)(**job.options)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=1,
        num_nodes=int(os.environ["WORLD_SIZE"]),
        max_steps=job.steps,
        gradient_clip_val=1.0,
        barebones=True,
        use_distributed_sampler=False,
    )
    trainer.fit(_Module(job, is_training), DataLoader(range(job.steps)), ckpt_path=checkpoint)


def _with_accelerate(job: Job, checkpoint: str | None, is_training: bool) -> None:
    plugin = (DeMoPlugin if job.method == "demo" else MTDAOPlugin)(**job.options)
    accelerator = plugin.attach(Accelerator(cpu=True, step_scheduler_with_optimizer=False))
    model = job.model()
    model, optimizer, scheduler = accelerator.prepare(model, *job.optimizer_and_scheduler(model))
    if checkpoint is not None:
        accelerator.load_state(checkpoint)
    step = scheduler.scheduler.last_epoch
    if not is_training:
        _say("opened", step, model)
        return
    for step in lightning_demo.rejoinable(range(scheduler.scheduler.last_epoch + 1, job.steps + 1)):
        accelerator.backward(job.loss(model, step - 1, accelerator.process_index))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if _after_step(job, step, model, accelerator.save_state):
            break
    accelerator.end_training()
    _after_training(job, step, accelerator.unwrap_model(model))
