"""One training run, said once and run through any front end with either method."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision as FabricPrecision
from lightning.pytorch.plugins import MixedPrecision
from ranks import rank, snapshot
from torch.utils.data import DataLoader, IterableDataset
from toys import adamw, loss_of, network, overflow_at, own_batches

from accelerate_plugin import DeMoPlugin, MTDAOPlugin
from lightning_demo import DeMoStrategy, MTDAOStrategy

METHODS = ("demo", "mtdao")
FRONTS = ("trainer", "fabric", "accelerate")
PERIOD = 4


def options_of(method, options):
    return {"sync_every": PERIOD, **options} if method == "mtdao" else options


def device():
    """A test asks for NCCL by giving its ranks host names."""
    return "cuda" if "NCCL_HOSTID" in os.environ else "cpu"


def strategy(method, **options):
    return (DeMoStrategy if method == "demo" else MTDAOStrategy)(**options_of(method, options))


def accelerator(method, options=None, **arguments):
    forget_accelerate()
    plugin = (DeMoPlugin if method == "demo" else MTDAOPlugin)(**options_of(method, options or {}))
    return plugin.attach(Accelerator(cpu=device() == "cpu", **arguments))


def layout():
    # Lightning removes the variable when a run ends.
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    return {"accelerator": device(), "devices": per_node, "num_nodes": size // per_node}


def trainer(method, options=None, **arguments):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {**layout(), **quiet, "max_epochs": 1, "use_distributed_sampler": False, "num_sanity_val_steps": 0}
    chosen = method if method == "ddp" else strategy(method, **options or {})
    return pl.Trainer(strategy=chosen, **{**defaults, **arguments})


class Stream(IterableDataset):
    """Batches whose number nobody knows."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@dataclass
class Run:
    """Subclasses override the model, the loss or a hook. Steps count from 0, and the ``*_after`` from 1."""

    front: str
    method: str
    options: dict = field(default_factory=dict)
    steps: int = 10
    norm: bool = False
    fp16: bool = False
    evaluate_every: int | None = None
    path: Path | None = None
    save_after: tuple = ()
    saving_ranks: tuple | None = None
    resume_after: int = 0
    keeps_history: bool = True  # which gathers shards, and so holds every rank up after each step

    def model(self):
        return network(seed=rank(), norm=self.norm)

    def optimizer(self, model):
        return adamw(model.parameters())

    def loss(self, model, batch, step):
        return loss_of(model, batch)

    def batches(self):
        return own_batches(self.steps)

    def after_step(self, step):
        pass

    def callbacks(self):
        return []

    def __call__(self):
        self.history, self.evaluated, self.losses = [], [], []
        self.scaler = torch.amp.GradScaler(device(), 256.0) if self.fp16 else None
        getattr(self, f"_with_{self.front}")()
        result = {name: vars(self)[name] for name in ("history", "evaluated", "losses")}
        return {
            **result,
            "final": snapshot(self.net.to(device()).state_dict().values()),
            "lr": self.stepper.param_groups[0]["lr"],
        }

    def _loss(self, model, batch, step):
        loss = self.loss(model, batch, step)
        self.losses.append(loss.item())
        return loss

    def _stepped(self, step, save):
        if self.keeps_history:
            self.history.append(snapshot(self.net.parameters()))
        if step + 1 in self.save_after and (self.saving_ranks is None or rank() in self.saving_ranks):
            save()
        self.after_step(step)

    def _see(self):
        self.evaluated.append(snapshot([*self.net.parameters(), *self.net.buffers()]))

    def _with_trainer(self):
        plugins = [MixedPrecision("16-mixed", device(), self.scaler)] if self.fp16 else None
        validation = {"val_check_interval": self.evaluate_every} if self.evaluate_every else {"limit_val_batches": 0}
        callbacks = self.callbacks()
        validation["enable_checkpointing"] = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
        self.host = trainer(self.method, self.options, plugins=plugins, callbacks=callbacks, **validation)
        self.host.fit(_Module(self), ckpt_path=self.path if self.resume_after else None)

    def _with_fabric(self):
        plugins = [FabricPrecision("16-mixed", device(), self.scaler)] if self.fp16 else None
        fabric = self.host = Fabric(strategy=strategy(self.method, **self.options), plugins=plugins, **layout())
        fabric.launch()
        self.net = self.model()
        model, self.stepper = fabric.setup(self.net, self.optimizer(self.net))
        state = {"model": model, "optimizer": self.stepper}
        if self.resume_after:
            fabric.load(self.path, state)
        self._loop(model, fabric.backward, fabric.all_reduce, lambda: fabric.save(self.path, state))
        fabric.barrier()

    def _with_accelerate(self):
        host = self.host = accelerator(self.method, self.options)
        host.scaler = self.scaler  # Accelerate only builds one on a GPU
        self.net = self.model()
        model, self.stepper = host.prepare(self.net, self.optimizer(self.net))
        if self.resume_after:
            host.load_state(self.path)
        self._loop(model, host.backward, host.reduce, lambda: host.save_state(self.path))
        host.wait_for_everyone()

    def _loop(self, model, backward, reduce, save):
        for step, batch in list(enumerate(self.batches().to(device())))[self.resume_after :]:
            self.stepper.zero_grad()
            backward(self._loss(model.train(), batch, step))
            self.stepper.step()
            self._stepped(step, save)
            if self.evaluate_every and (step + 1) % self.evaluate_every == 0:
                with torch.no_grad():
                    reduce(loss_of(model.eval(), batch))
                self._see()


class _Module(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def setup(self, stage):
        assert dist.is_initialized()
        self.net = self.run.net = self.run.model()

    def configure_optimizers(self):
        self.run.stepper = self.run.optimizer(self.net)
        return self.run.stepper

    def train_dataloader(self):
        return DataLoader(Stream(self.run.batches()[self.run.resume_after :]), batch_size=None)

    def val_dataloader(self):
        return DataLoader(own_batches(1), batch_size=None)

    def training_step(self, batch):
        return self.run._loss(self.net, batch, self.global_step)

    def on_train_batch_end(self, *_):
        self.run._stepped(self.global_step - 1, lambda: self.trainer.save_checkpoint(self.run.path))

    def validation_step(self, batch):
        self.log("loss", loss_of(self.net, batch), sync_dist=True)
        self.run._see()


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def become_nodes(per_node=2):
    node, place = divmod(dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]), per_node)
    os.environ.update(LOCAL_RANK=str(place), LOCAL_WORLD_SIZE=str(per_node), NODE_RANK=str(node))


def on_nodes(run, per_node=2):
    become_nodes(per_node)
    result = run()
    host = run.host
    savings = host._demo_session.savings if run.front == "accelerate" else getattr(host.strategy, "_savings", None)
    return {**result, "figures": savings.figures() if savings else dict(host.callback_metrics)}


class OverflowsOnce(Run):
    """Under fp16, rank 1 overflows at step 2, unless the run resumes."""

    def model(self):
        model = super().model()
        if self.fp16 and not self.resume_after:
            overflow_at(model, step=2, ranks=[1])
        return model
