"""The ``local_metrics`` option: in a training step, a gather of metrics does not leave the worker."""

from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from accelerate_plugin.patches import Original
from accelerate_plugin.session import job_of, require_session
from lightning_demo.report.script_collectives import calling_frame

# While they train, these only log what they gather. Others, such as GRPO's, train on it.
_ONLY_LOGGING = frozenset(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward"))


def gather_for_metrics(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    session = require_session(accelerator)
    session.is_gathering_metrics = True
    try:
        return original(accelerator, *args, **kwargs)
    finally:
        session.is_gathering_metrics = False


def gather(original: Original, accelerator: Any, tensor: Any) -> Any:
    """The worker's own values stand for every worker's, so shapes stay, and sums and means become estimates."""
    if not _stays_in_worker(accelerator):
        return original(accelerator, tensor)
    topology = require_session(accelerator).job.topology

    def within_worker(values: Tensor) -> Tensor:
        gathered = topology.intra_node.all_gather(torch.atleast_1d(values.detach()).contiguous())
        return torch.cat([gathered.flatten(0, 1)] * topology.workers)

    return recursively_apply(within_worker, tensor, error_on_other_type=True)


def _stays_in_worker(accelerator: Any) -> bool:
    """Evaluation stays global, as it may choose a checkpoint or stop the run."""
    session, job = require_session(accelerator), job_of(accelerator)
    if not (session.job_options.local_metrics and job and job.models and all(each.training for each in job.models)):
        return False
    caller = calling_frame()
    if caller.f_globals.get("__name__") in _ONLY_LOGGING:
        return "loss" in caller.f_code.co_name  # not DPO's pass over the data for the reference's scores
    return session.is_gathering_metrics and torch.is_grad_enabled() and accelerator.gradient_state.in_dataloader
