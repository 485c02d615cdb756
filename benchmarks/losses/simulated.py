"""A run with all its workers in one process. tests/benchmarks/test_loss_benchmark.py compares it with real ranks."""

import copy
from collections.abc import Iterator
from itertools import chain

import torch
from in_process import Workers
from torch import Tensor, nn

from lightning_demo.job.takeover import take_over
from lightning_demo.options.job import METHODS
from lightning_demo.sync import layers
from lightning_demo.sync.engine import engine_of
from losses.meter import Meter
from losses.optimizers import clip_and_step, end_training, optimizers_for
from losses.runs import Run, Scores
from losses.tasks import TASKS


def train(run: Run) -> tuple[nn.Module, Scores]:
    """The trained model, with the workers' mean weights and rank 0's buffers, and its scores."""
    task = TASKS[run.task]
    model = task.model(run)
    figures = _train_under_ddp(model, run) if run.method == "ddp" else _train_under_method(model, run)
    with torch.no_grad():
        return model, task.scores(model.eval(), run) | figures


def _train_under_ddp(model: nn.Module, run: Run) -> Scores:
    """The workers share one set of parameters, in which their mean gradient adds up."""
    models = _replicate(model, run.workers, shared=list(model.parameters()))
    optimizers = optimizers_for(model, run)
    for lr_factor in _backward_passes(models, run, loss_divisor=run.workers):
        clip_and_step(model, optimizers, run, lr_factor)
    end_training(optimizers)
    return {}


def _train_under_method(model: nn.Module, run: Run) -> Scores:
    """Each worker has its own parameters and its own optimizers, which the method takes over."""
    models = _replicate(model, run.workers, shared=[param for param in model.parameters() if not param.requires_grad])
    for each in models:
        layers.note_model(each)  # as a front end does
    optimizers = [optimizers_for(each, run) for each in models]
    options = METHODS[run.method].from_keywords(run.keywords)

    def connect(rank: int) -> None:
        for optimizer in optimizers[rank]:
            take_over(optimizer, options, workers.topologies[rank])

    def finish(rank: int) -> None:
        for optimizer in optimizers[rank]:
            engine_of(optimizer).finish()
            engine_of(optimizer).swap_in_average()
        end_training(optimizers[rank])

    with Workers(run.workers) as workers:
        workers.run(connect)
        meter = Meter(optimizers[0])
        for lr_factor in _backward_passes(models, run):
            workers.run(lambda rank, factor=lr_factor: clip_and_step(models[rank], optimizers[rank], run, factor))
            for optimizer in chain(*optimizers) if run.method == "demo" else ():
                engine_of(optimizer).restore_local()  # as a front end does before a training pass
        workers.run(finish)
    return meter.scores()


def _replicate(model: nn.Module, workers: int, shared: list[Tensor]) -> list[nn.Module]:
    """The model as rank 0's, and a copy for each other worker. The ``shared`` parameters are not copied."""
    return [model, *(copy.deepcopy(model, {id(param): param for param in shared}) for _ in range(workers - 1))]


def _backward_passes(models: list[nn.Module], run: Run, loss_divisor: int = 1) -> Iterator[float]:
    """For each step, compute every worker's gradient and then yield the factor on the learning rate.

    torch has one generator for dropout, so the workers take turns, and each keeps its own state of it.
    """
    task = TASKS[run.task]
    batch = task.batches(run)
    generator_states = [torch.manual_seed(run.dropout_seed(rank)).get_state() for rank in range(run.workers)]
    for step in range(run.steps):
        for rank, model in enumerate(models):
            torch.set_rng_state(generator_states[rank])
            (model(batch(step, rank)) / loss_divisor).backward()
            generator_states[rank] = torch.get_rng_state()
        yield task.lr_factor(step, run.steps)
