"""A run on real ranks: a CPU process for each worker, under Fabric and the method's strategy."""

import logging
import os
import statistics
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from lightning_demo import DeMoStrategy, MTDAOStrategy
from losses.optimizers import optimizers_for, set_rates
from losses.runs import Run, Scores
from losses.tasks import TASKS


def join(rank: int, workers: int, port: int) -> None:
    """Make this process a rank, as torchrun would."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    logging.disable(logging.INFO)


def train(run: Run) -> tuple[nn.Module, Scores]:
    """Call it on every rank. The model holds the agreed weights, and the scores are rank 0's alone."""
    fabric = Fabric(accelerator="cpu", devices=run.workers, strategy=_strategy(run))
    fabric.launch()
    task = TASKS[run.task]
    model = task.model(run)
    wrapped, *optimizers = fabric.setup(model, *optimizers_for(model, run))
    if run.method == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, **run.keywords)
        wrapped._forward_module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    engine = getattr(optimizers[0], "_engine", None)

    torch.manual_seed(run.seed * run.workers + fabric.global_rank)  # for dropout
    examples, diagnostics = task.examples(), []
    for step, drawn in enumerate(task.draws(run)[:, fabric.global_rank]):
        set_rates(optimizers, task.lr_factor(step, run.steps))
        model.zero_grad()
        fabric.backward(wrapped(examples[drawn]))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        if run.keywords.get("diagnostics") and "weights" in engine.rule.due(step + 1):
            diagnostics.append(engine.diagnostics)

    fabric.barrier()  # the workers agree on one model
    scores: Scores = {}
    if fabric.is_global_zero:
        with torch.no_grad():
            scores = task.scores(model.eval(), run)
        for name in diagnostics[0] if diagnostics else ():
            scores[name] = statistics.median(each[name] for each in diagnostics)
        if run.method == "powersgd":
            scores["saving"] = state.compression_stats()[0]
    fabric.barrier()
    return model, scores


def _strategy(run: Run) -> Any:
    if run.method in ("ddp", "powersgd"):
        return DDPStrategy(bucket_cap_mb=100)  # with several buckets, PowerSGD's hook can hang on gloo
    return {"demo": DeMoStrategy, "mtdao": MTDAOStrategy}[run.method](**run.keywords)
