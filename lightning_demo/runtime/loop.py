"""A job in a hand-written loop, where no hook says when training gives way to evaluation or export."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.distributed import context
from lightning_demo.runtime.job import Job

# What happens on this many steps in a row is part of training, like a teacher's pass or a moving average.
_STEPS_IN_A_ROW = 4
_EVALUATION, _EXPORT, _BARRIER = "evaluates the model", "calls state_dict()", "waits at a barrier"

# Not in the hooks themselves, which a copy of the model would inherit.
_jobs: "WeakKeyDictionary[Module, ref[LoopJob]]" = WeakKeyDictionary()


class LoopJob(Job):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._steps = 0
        self._streaks: dict[str, tuple[int, int]] = {}  # the last step, and how many came in a row
        self._tried: set[str] = set()  # since the last training pass, so that a rank that is alone asks once
        self._awaits_backward = False
        if context.current() is not None:
            context.report_sigterm()

    @override
    def add_model(self, module: Module, share_buffers: bool = True) -> None:
        super().add_model(module, share_buffers)
        _jobs.pop(module, None)
        self._add_hooks(module)

    @override
    def take_over(self, optimizer: Optimizer) -> str:
        line = super().take_over(optimizer)
        for module in self.models:
            self._add_hooks(module)
        return line

    def _add_hooks(self, module: Module) -> None:
        """Where the weights are always equal, a whole model with no saved buffer needs none."""
        if self.topology.world.size == 1 or module in _jobs:
            return
        if (
            self.weights_may_differ
            or self._sharded_units
            or module.state_dict().keys() & dict(module.named_buffers()).keys()
        ):
            module.register_forward_pre_hook(_before_forward, prepend=True)  # before FSDP2 gathers the weights
            module.register_state_dict_pre_hook(_before_state_dict)
            _jobs[module] = ref(self)

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        super()._after_step(optimizer)
        self._steps += 1
        self._awaits_backward = False

    @override
    def begin_save(self) -> bool:
        self._tried.add(_EXPORT)
        return super().begin_save()

    @override
    def forget(self) -> None:
        super().forget()
        self._awaits_backward = False

    @override
    def after_backward(self) -> None:
        super().after_backward()
        self._awaits_backward = False

    def before_barrier(self) -> None:
        self._try_to_average(_BARRIER)

    def before_forward(self, is_training: bool) -> None:
        if is_training or torch.is_grad_enabled():
            self.restore_local()
            self._tried.clear()
            self._awaits_backward |= is_training and torch.is_grad_enabled()
        else:
            self._try_to_average(_EVALUATION)
        self.note_forward_pass()

    def before_state_dict(self) -> None:
        self._try_to_average(_EXPORT)

    def _try_to_average(self, what: str) -> None:
        """Swap in the average, if the other ranks are at such a point too."""
        # Weights must not change under a graph that is still to be differentiated.
        if self._awaits_backward or (what in self._tried and what != _BARRIER) or not self._steps:
            return
        self._tried.add(what)
        last, streak = self._streaks.get(what, (-1, 0))
        if last != self._steps:
            streak = streak + 1 if self._steps - last <= len(self.optimizers) else 1
        self._streaks[what] = self._steps, streak
        if streak == _STEPS_IN_A_ROW and self.weights_may_differ:
            warnings.warn(
                f"The script {what} after every step. From now on each rank keeps its own weights there, as averaging"
                " them every time would cost more than DDP. Do it less often to see the workers' average.",
                stacklevel=2,
            )
        is_alone = streak < _STEPS_IN_A_ROW and not self.swap_in_average(verify=what == _BARRIER)
        if is_alone and self.weights_may_differ and what != _BARRIER:
            warnings.warn(
                f"Rank {self.topology.world.rank} {what} without the others, so it sees its own weights and not the"
                " workers' average. Put accelerator.wait_for_everyone() or fabric.barrier() before it.",
                stacklevel=2,
            )


def _job_of(module: Module) -> LoopJob | None:
    return _jobs[module]() if module in _jobs else None


@torch.compiler.disable
def _before_forward(module: Module, args: Any) -> None:
    if job := _job_of(module):
        job.before_forward(module.training)


def _before_state_dict(module: Module, prefix: str, keep_vars: bool) -> None:
    if job := _job_of(module):
        job.before_state_dict()
