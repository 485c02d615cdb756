"""Each rank's record of its steps and validations, a line of JSON for each. It knows nothing of the framework.

After the trial's steps, the workers agree on a model. Its weights are then held for some more steps, on batches that
are the same in every run. Only the script knows how to get a loss from a batch, so that is how the model is scored.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_demo.compare import nodes, patches, seeds
from lightning_demo.compare.batches import Batches
from lightning_demo.compare.metrics import choose_metric, held_out
from lightning_demo.options.trial import HELD_STEPS, Trial
from lightning_demo.wrapping import wrap

if TYPE_CHECKING:
    from lightning_demo.job.job import Job

_SECONDS_TO_BE_STOPPED = 300


class Recorder:
    """A step's loss is the sum of what was differentiated since the last, before any loss scaling."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._steps = trial, 0
        self._losses: list[Tensor] = []
        self._optimizers: list[Optimizer] = []
        self._held: dict[Tensor, Tensor] | None = None
        self._is_in_jobs_step = False
        self.job: Job | None = None
        self.batches = Batches()
        self.accumulation = 1  # the factor by which the framework was told to take more batches a step

    @property
    def is_at_last_step(self) -> bool:
        return self._steps == self._trial.steps

    def before_backward(self, loss: Tensor) -> None:
        self._losses.append(loss.detach().float().sum())

    @torch.compiler.disable
    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not any(optimizer is each for each in self._optimizers):
            self._optimizers.append(optimizer)
        self.hold_weights()
        if self._losses:  # or it is a wrapper, or another optimizer on the same gradient
            self._end_step(_facts_of(optimizer) | {"optimizer": id(optimizer)})

    def after_scaler_update(self) -> None:
        """A step that the scaler skipped counts too, as the other workers may have taken it."""
        if self._losses:
            self._end_step({})

    @contextmanager
    def in_step_of(self, job: "Job") -> Iterator[None]:
        self.job, self._is_in_jobs_step = job, True
        try:
            yield
        finally:
            self._is_in_jobs_step = False
        self._agree_if_due()

    def hold_weights(self) -> None:
        for param, weights in (self._held or {}).items():
            param.data.copy_(weights)

    def after_validation(self, logged: Mapping[str, Any], monitored: Mapping[str, str]) -> None:
        """Of a framework's own loop, on every rank."""
        metric = choose_metric(logged, monitored)
        if 0 < self._steps <= self._trial.steps:
            self._write({"validated_at": self._steps, "metric": metric, "is_final": self.is_at_last_step})
        if metric is not None and self.is_at_last_step:
            _wait_to_be_stopped()

    def after_logging(self, logged: Mapping[str, Any]) -> None:
        """By a script's own loop. Only the names say what is a validation, and only rank 0 is sure to log."""
        metric = choose_metric(held_out(logged), {})
        if metric is not None and _rank() == 0 and 0 < self._steps <= self._trial.steps:
            self._write({"validated_at": self._steps, "metric": metric, "is_final": False})

    def _end_step(self, facts: dict[str, Any]) -> None:
        self._steps += 1
        record = {"loss": float(sum(self._losses)), "time": time.time(), "samples": self.batches.end_step(), **facts}
        self._losses.clear()
        if self._steps == 1:
            ranks = dist.get_world_size() if dist.is_initialized() else 1
            layout = vars(nodes.current_trial())
            self._write({"rank": _rank(), "ranks": ranks, "accumulation": self.accumulation, "trial": layout})
        self._write(record)
        if self._steps == self._trial.steps + HELD_STEPS:
            _wait_to_be_stopped()
        if not self._is_in_jobs_step:
            self._agree_if_due()

    def _agree_if_due(self) -> None:
        if self._held is not None or self._steps < self._trial.steps:
            return
        if self.job is not None:
            self.job.swap_in_average()
        params = (param for each in self._optimizers for group in each.param_groups for param in group["params"])
        self._held = {param: param.detach().to("cpu", copy=True) for param in params if param.requires_grad}
        self.batches.make_common(Path(self._trial.folder).with_name(f"batches-{self._steps}-{_rank()}"))
        # For dropout, and for batches that come from no loader. The XOR undoes the trial's own.
        seeds.seed_all(((1 << 31) + _rank()) ^ self._trial.seed_offset)

    def _write(self, record: Mapping[str, Any]) -> None:
        with Path(self._trial.folder, f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")


@cache
def recorder() -> Recorder:
    return Recorder(nodes.current_trial())


def start(_: ModuleType) -> None:
    """Once torch has been imported."""
    patches.call_before_backward(recorder().before_backward)
    patches.call_after_scaler_update(recorder().after_scaler_update)
    patches.filter_batches(recorder().batches.choose)
    register_optimizer_step_post_hook(recorder().after_step)
    nodes.share_gpus_over_gloo()
    if nodes.current_trial().seed_offset:
        seeds.shift_seeds(nodes.current_trial().seed_offset)
    seeds.seed_all(int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0))  # for a script that sets none


def extend_job(module: ModuleType) -> None:
    @contextmanager
    def stepping(original: Callable[..., Any], job: "Job", *args: Any, **kwargs: Any) -> Iterator[None]:
        with recorder().in_step_of(job), original(job, *args, **kwargs):
            yield

    def restore_local(original: Callable[..., None], job: "Job") -> None:
        original(job)
        recorder().job = job
        recorder().hold_weights()

    wrap(module.Job, "stepping", stepping)
    wrap(module.Job, "restore_local", restore_local)


def _facts_of(optimizer: Optimizer) -> dict[str, Any]:
    from lightning_demo.sync.engine import engine_of, has_engine  # torch is still loading when this module does

    groups = optimizer.param_groups
    facts: dict[str, Any] = {
        "rate": max((float(group.get("scheduled_lr", group.get("lr")) or 0) for group in groups), default=0),
        "peak_rate": max((float(group.get("max_lr", group.get("initial_lr")) or 0) for group in groups), default=0),
    }
    if has_engine(optimizer):
        engine = engine_of(optimizer)
        facts |= {name: engine.traffic.total(name) for name in ("sent_bytes", "ddp_bytes")}
        facts |= {"method": engine.rule.options.title, "workers": engine.topology.workers, "engine": id(engine)}
    return facts


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def _wait_to_be_stopped() -> None:
    """Before the script can go on to save or publish its model."""
    time.sleep(_SECONDS_TO_BE_STOPPED)
    os.abort()
