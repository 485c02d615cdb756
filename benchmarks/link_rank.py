"""One rank's side of `link_job.py`. Rank 0 prints a record for each run."""

import gc
import json
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from hosts import link_bytes
from lightning.pytorch.strategies import DDPStrategy
from link_job import Record, Run
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader

from lightning_demo import CommSavings, DeMoStrategy, MTDAOStrategy
from lightning_demo.methods.demo.rules import TOPKS

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT, load_windows
from train_lightning import CharacterModel

VALIDATION_STRIDE = 4  # every fourth window of the validation text
COUNTED = ("sent_bytes", "ddp_bytes", "compress_seconds", "wait_seconds")


class Peer(L.Callback):
    """Installs one of torch's communication hooks. Lightning's own arguments for that only work on CUDA."""

    def __init__(self, run: Run) -> None:
        self.run, self.averager = run, None

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        # Lightning broadcasts a flag at every step, which would cost even local steps a round trip.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
        ddp, options = trainer.strategy.model, self.run.options
        if self.run.method == "no_exchange":
            ddp.register_comm_hook(None, noop_hook)
        elif self.run.method == "fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self.run.method == "powersgd":
            state = powerSGD_hook.PowerSGDState(
                None,
                options["rank"],
                start_powerSGD_iter=options["dense_steps"],
                min_compression_rate=1,
                batch_tensors_with_same_shape=True,
            )
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif self.run.method == "post_local":
            state = post_localSGD_hook.PostLocalSGDState(None, None, options["dense_steps"], False)
            ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
            self.averager = PeriodicModelAverager(options["period"], options["dense_steps"])

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        if self.averager is not None:  # as PostLocalSGDOptimizer does after its step
            self.averager.average_parameters(module.parameters())


class Recorder(L.Callback):
    """It only copies the weights during training, since validation would hide an exchange that runs behind it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.due = {round(run.steps * (point + 1) / run.evaluations) for point in range(run.evaluations)}
        self.snapshots: list[tuple[int, float, Tensor]] = []
        self.readings: list[dict[str, float]] = []
        self.topks: set[float] = set()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == 0:
            dist.barrier()
            self.began, self.bytes_before = time.perf_counter(), link_bytes()
            if not self.run.warm_up:
                self._read(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        step = trainer.global_step
        self.topks.add(float(trainer.callback_metrics.get("demo/topk", TOPKS[0])))
        if step in self.due:
            weights = parameters_to_vector(module.parameters()).detach()
            self.snapshots.append((step, time.perf_counter() - self.began, weights))
        if step in (self.run.warm_up, self.run.steps):
            self._read(trainer)

    def record(self) -> Record:
        first, last = self.readings
        steps = self.run.steps - self.run.warm_up
        each = {f"step_{name}": (last[name] - first[name]) / steps for name in last}
        starved = torch.tensor(each["step_starved_seconds"])
        dist.all_reduce(starved, dist.ReduceOp.MAX)
        return {
            "processor": processor(),
            "raised_topk": len(self.topks) > 1,
            "warm_up_seconds": first["seconds"],
            **each | {"step_starved_seconds": float(starved)},
            "curve": [[step, seconds, self._validate(weights)] for step, seconds, weights in self.snapshots],
        }

    def _read(self, trainer: L.Trainer) -> None:
        counted = {name: float(trainer.callback_metrics.get(f"comm/{name}", 0)) for name in COUNTED}
        seconds = time.perf_counter() - self.began
        crossed, starved = link_bytes() - self.bytes_before, starved_seconds()
        self.readings.append({"seconds": seconds, "bytes": crossed, "starved_seconds": starved, **counted})

    @torch.no_grad()
    def _validate(self, weights: Tensor) -> float:
        """The loss at the ranks' mean weights. Collective."""
        model, ranks = GPT(self.run.width, self.run.layers), dist.get_world_size()
        dist.all_reduce(weights)
        vector_to_parameters(weights / ranks, model.parameters())
        windows = load_windows(0, seed=0)[1].tensors[0][::VALIDATION_STRIDE]
        total = sum(model(batch) * len(batch) for batch in windows[dist.get_rank() :: ranks].split(16))
        dist.all_reduce(total)
        return float(total) / len(windows)


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def starved_seconds() -> float:
    """How long this thread has been ready to run without a core, if the kernel counts that."""
    counts = Path("/proc/thread-self/schedstat")
    return int(counts.read_text().split()[1]) / 1e9 if counts.exists() else 0


def strategy_and_callback(run: Run) -> tuple[DDPStrategy, L.Callback]:
    if run.method in ("demo", "mtdao"):
        return {"demo": DeMoStrategy, "mtdao": MTDAOStrategy}[run.method](**run.options), CommSavings(table=False)
    # PowerSGD starts collectives from callbacks, whose order on gloo is only certain with a single bucket.
    arguments = {"bucket_cap_mb": 1024} if run.method == "powersgd" else {}
    return DDPStrategy(gradient_as_bucket_view=True, **arguments), Peer(run)


def train(run: Run) -> Record:
    L.seed_everything(run.seed, verbose=False)
    model = CharacterModel(run.lr)
    model.gpt = GPT(run.width, run.layers)
    (strategy, callback), recorder = strategy_and_callback(run), Recorder(run)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=2,
        max_steps=run.steps,
        gradient_clip_val=1.0,
        callbacks=[callback, recorder],
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    )
    windows = load_windows(run.steps * run.batch * trainer.world_size, run.seed)[0]
    trainer.fit(model, DataLoader(windows, run.batch))
    return recorder.record()


if __name__ == "__main__":
    # Hosts do not share cores, but the scheduler likes to wake a rank on the core of the one that wrote to it.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(os.environ["RANK"]) % len(cores) :: int(os.environ["WORLD_SIZE"])])
    for fields in json.loads(sys.argv[1]):
        record = train(Run(**fields))
        if dist.get_rank() == 0:
            print(json.dumps(record), flush=True)
    dist.barrier()
    gc.collect()  # the Trainers hold the group, whose threads can abort an interpreter that is shutting down
    dist.destroy_process_group()
