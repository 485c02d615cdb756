"""Every use of torch's private optimizer attributes. tests/test_private_hooks.py fails when one of them moves."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from lightning_demo.versions import require

_Step = TypeVar("_Step")


class ScalerAware:
    """Has a ``GradScaler`` call ``step`` even after an overflow, where it would leave the other workers waiting."""

    _engine: Any
    param_groups: list[dict[str, Any]]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Lightning will not clip for an optimizer that says yes, so the front ends use `scaled_step` instead.
        return self._engine.topology.world.size > 1 and not self._engine.is_managed

    @property
    def _is_scaled(self) -> bool:
        return hasattr(self, "found_inf")

    def _unscale_and_find_overflow(self) -> bool:
        if getattr(self, "found_inf", False):
            return True
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad.detach().div_(scale.to(param.device))
        return False


def change_class(optimizer: Optimizer, cls: type[Optimizer]) -> None:
    """Swap an optimizer's class, leaving the schedulers that were built on it working."""
    vars(optimizer).pop("step", None)  # a scheduler's wrapper, bound to the old class
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    optimizer.__class__ = cls
    require(Optimizer, "_patch_step_function")(optimizer)  # step hooks and the profiler


def stands_in_for_scheduler_wrapper(step: _Step) -> _Step:
    """Tell schedulers not to wrap this ``step``, or to miss their wrapper: it calls ``mark_stepped`` itself."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning that they were stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def back_off(scaler: "torch.amp.GradScaler", scale_before: float) -> None:
    """Leave the scaler as its own overflow would have."""
    state = scaler.state_dict()
    scaler.load_state_dict({**state, "scale": scale_before * state["backoff_factor"], "_growth_tracker": 0})


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collectives_begun() -> int:
    """How many collectives this rank has started on the default group, whoever asked for them."""
    group = dist.group.WORLD
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that does not count
        return 0
