"""A job in a hand-written loop, where only the model's hooks say when it trains and when it is looked at.

A training pass, from its forward call to the optimizer's step, runs on the worker's own weights. At any other time the
model holds the weights that the workers last agreed on. If all ranks evaluate, export or wait, they agree anew first.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_demo.distributed import context
from lightning_demo.job import request
from lightning_demo.job.job import Job
from lightning_demo.membership.membership import Stateful
from lightning_demo.sync.params import tensors_of
from lightning_demo.torch_patches import uncompiled

if TYPE_CHECKING:
    from lightning_demo.report.savings import Savings

_EVALUATION, _EXPORT = "evaluates the model", "calls state_dict()"
_COSTLY_RUN = 16  # steps in a row

# Not in the hooks themselves, which a copy of the model would inherit.
_jobs: "WeakKeyDictionary[Module, ref[LoopJob]]" = WeakKeyDictionary()

_latest: "list[ref[LoopJob]]" = []


def latest_job() -> "LoopJob | None":
    return _latest[0]() if _latest and context.current() is not None else None


class LoopJob(Job):
    def __init__(self, *args: Any, savings: "Savings") -> None:
        request.cancel()
        self._hooks: list[RemovableHandle] = []
        super().__init__(*args)
        self.savings = savings
        self._steps = 0
        self._awaits_backward = False
        # Whether each model was in train() mode in its latest pass with gradients, and in the last one before a step.
        self._latest_modes: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()
        self._learning_modes: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()
        self._alone_at: dict[str, int] = {}  # the last step after which the others did not join this rank
        self._averaged_at, self._averaged_in_a_row = 0, 0
        # For rejoinable(): what the front end adds to the loop's state, and what it does before a rank joins.
        self.carried: list[Stateful] = []
        self.before_joining: Callable[[], None] = lambda: None
        self.in_loop: Sequence[Stateful] = ()  # what the script has given it
        self.loops_begun = 0
        _latest[:] = [ref(self)]
        if context.current() is not None:
            context.report_sigterm()

    @override
    def add_model(self, module: Module, share_buffers: bool = True) -> None:
        super().add_model(module, share_buffers)
        if self.membership is not None and len(self.models) == 1:
            self._hooks.append(self.membership.samples.count_inputs_of(module))
        if _job_of(module) is not self:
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
            self._hooks += [
                module.register_forward_pre_hook(_before_forward, prepend=True),  # before FSDP2 gathers the weights
                uncompiled(module).register_state_dict_pre_hook(_before_state_dict),  # the script may export either
            ]
            _jobs[module] = _jobs[uncompiled(module)] = ref(self)

    @override
    def _after_step(self, optimizer: Optimizer) -> None:
        super()._after_step(optimizer)
        self._steps += 1
        self._awaits_backward = False
        self._learning_modes.update(self._latest_modes)

    @override
    def counts(self) -> dict[str, Any]:
        self.savings.collect(self.optimizers)
        return super().counts() | {"loop": [self._steps, self._averaged_at], "savings": self.savings.totals()}

    @override
    def load_counts(self, counts: Mapping[str, Any]) -> None:
        super().load_counts(counts)
        self._steps, self._averaged_at = counts["loop"]
        self.savings.restore(counts["savings"])

    @property
    @override
    def _is_told_of_passes(self) -> bool:
        # A script that calls only a model's parts gets past its hooks. So does code compiled for a twin without them.
        unseen = (module for module in self.models if module not in self._latest_modes)
        return bool(self._latest_modes) and not any(map(self._is_trained, unseen))

    @override
    def begin_save(self) -> bool:
        is_together = super().begin_save()
        if not is_together:
            self._alone_at[_EXPORT] = self._steps
        return is_together

    @override
    def forget(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for module in [each for each in _jobs if _job_of(each) is self]:
            del _jobs[module]
        super().forget()
        self._awaits_backward = False

    @override
    def after_backward(self) -> None:
        super().after_backward()
        self._awaits_backward = False

    def before_barrier(self) -> None:
        if self._steps:
            self.swap_in_average(verify=True)

    def before_forward(self, module: Module) -> None:
        """Some scripts train in eval() mode, and others evaluate with gradients. Only the former go on to a step."""
        if torch.is_grad_enabled():
            self._latest_modes[module] = module.training
            is_training = module.training or self._awaits_backward or not self._learning_modes.get(module, False)
            self._awaits_backward |= is_training
        else:  # a pass between another one and its backward belongs to that step
            is_training = self._awaits_backward or (module.training and not self.takes_local_steps)
        if not is_training and not self._has_agreed and self._is_trained(module):
            self._agree(_EVALUATION)
        self.note_forward_pass()
        if is_training:
            self.restore_local()

    def before_state_dict(self) -> None:
        self._agree(_EXPORT)

    @property
    def _has_agreed(self) -> bool:
        return not self._steps or (self._averaged_at == self._steps and self.is_synchronized)

    def _is_trained(self, module: Module) -> bool:
        trained = {param for optimizer in self.optimizers for param in tensors_of(optimizer.param_groups)}
        return not trained.isdisjoint(module.parameters())

    def _agree(self, what: str) -> None:
        """A rank that was alone here a step ago does not wait for the others again."""
        if self._has_agreed:
            return
        if self._is_recent(self._alone_at.get(what)) or not self._average_if_all_arrive():
            self._alone_at[what] = self._steps
            self.show_agreed_weights()
        else:
            self._note_averaging(what)

    def _average_if_all_arrive(self) -> bool:
        return self.swap_in_average()

    def _note_averaging(self, what: str) -> None:
        self._averaged_in_a_row = self._averaged_in_a_row + 1 if self._is_recent(self._averaged_at) else 1
        self._averaged_at = self._steps
        if self._averaged_in_a_row == _COSTLY_RUN and self.takes_local_steps and self.topology.workers > 1:
            warnings.warn(
                f"The script {what} after every step, and the workers average their weights each time. That sends as"
                " many bytes as DDP. Do it less often to save some.",
                stacklevel=2,
            )

    def _is_recent(self, step: int | None) -> bool:
        return step is not None and self._steps - step <= len(self.optimizers)


def _job_of(module: Module) -> LoopJob | None:
    return _jobs[module]() if module in _jobs else None


@torch.compiler.disable
def _before_forward(module: Module, args: Any) -> None:
    job = _job_of(module)
    if job:
        job.before_forward(module)


def _before_state_dict(module: Module, prefix: str, keep_vars: bool) -> None:
    job = _job_of(module)
    if job:
        job.before_state_dict()
