"""A run on real ranks: a CPU process for each worker, under Fabric and the method's strategy."""

import logging
import os
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from lightning_demo import DeMoStrategy, MTDAOStrategy
from lightning_demo.sync.engine import engine_of
from losses.meter import Meter
from losses.optimizers import clip_and_step, end_training, optimizers_for
from losses.runs import Run, Scores
from losses.tasks import TASKS

_STRATEGIES = {"demo": DeMoStrategy, "mtdao": MTDAOStrategy}


def join(rank: int, workers: int, port: int) -> None:
    """Make this process a rank, as torchrun would."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    logging.disable(logging.INFO)


def train(run: Run) -> tuple[nn.Module, Scores]:
    """Call it on every rank. The model holds the workers' mean weights, and only rank 0 gets scores."""
    fabric = Fabric(accelerator="cpu", devices=run.workers, strategy=_strategy(run))
    fabric.launch()
    task = TASKS[run.task]
    model = task.model(run)
    optimizers = optimizers_for(model, run)
    fabric_model, *fabric_optimizers = fabric.setup(model, *optimizers)
    taken_over = optimizers if run.method in _STRATEGIES else []
    meter = Meter(taken_over)
    if run.method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, **run.keywords)
        fabric_model._forward_module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    torch.manual_seed(run.dropout_seed(fabric.global_rank))
    batch = task.batches(run)
    for step in range(run.steps):
        fabric.backward(fabric_model(batch(step, fabric.global_rank)))
        clip_and_step(model, fabric_optimizers, run, task.lr_factor(step, run.steps))
    for optimizer in taken_over:
        engine_of(optimizer).finish()

    fabric.barrier()  # the strategy puts the workers' mean weights in place
    end_training(optimizers)
    scores: Scores = {}
    if fabric.is_global_zero:
        with torch.no_grad():
            scores = task.scores(model.eval(), run)
        if taken_over:
            scores |= meter.scores()
        elif run.method == "powersgd":
            scores["saving"] = state.compression_stats()[0]
    fabric.barrier()
    return model, scores


def _strategy(run: Run) -> Any:
    if run.method in _STRATEGIES:
        return _STRATEGIES[run.method](**run.keywords)
    return DDPStrategy(bucket_cap_mb=100)  # with several buckets, PowerSGD's hook can hang on gloo
