"""Parameters that an optimizer holds but no wrapped model does, such as one rank's class centres.

DDP would not reduce their gradients, so they belong to their rank. The engine never sees them, and they get the plain
step of the script's optimizer.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_demo.ops import reductions
from lightning_demo.sync.engine import engine_of, has_engine
from lightning_demo.sync.own import Closure, when_gradients_exist
from lightning_demo.sync.params import RANK_OWNED, rank_owned, tensors_of
from lightning_demo.torch_patches import is_dtensor, is_nested_step, mark_stepped

Shared = Callable[[], Collection[Tensor] | None]  # the wrapped models' parameters, or None while there is no model

KEY = "parameters"  # in a rank's part of a checkpoint entry

_of_optimizer: "WeakKeyDictionary[Optimizer, RankParameters]" = WeakKeyDictionary()


def rank_parameters_of(optimizer: Optimizer) -> "RankParameters | None":
    return _of_optimizer.get(optimizer)


def shares_nothing(optimizer: Optimizer) -> bool:
    """Whether all its parameters belong to this rank. Its engine then takes no steps."""
    groups = engine_of(optimizer).groups
    own = rank_owned(groups)
    return bool(own) and all(id(param) in own for param in tensors_of(groups))


class RankParameters:
    """Build it before the optimizer gets its engine, which may change its class, and its settings during a step.

    ``steps_itself``: the optimizer hands its step on to others that it holds, so a copy cannot step in its place.
    """

    def __init__(self, optimizer: Optimizer, steps_itself: bool) -> None:
        self._class, self._steps_itself = type(optimizer), steps_itself
        self._state: dict[Tensor, Any] = defaultdict(dict)  # while one of our rules stands in for the optimizer
        self._sorted: set[int] = set()
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._loaded_weights: list[tuple[Tensor, Tensor]] = []
        self._expected: tuple[Mapping[int, Any], bool] | None = None
        self._has_stepped = False
        _of_optimizer[optimizer] = self

    def attach(self, optimizer: Optimizer) -> None:
        """Before the engine does, so that this step comes first."""
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def sort(self, optimizer: Optimizer, shared: Shared) -> bool:
        """Decide on new parameters, and take back those that a model has since gained. Returns whether any moved."""
        params, before = tensors_of(optimizer.param_groups), rank_owned(optimizer.param_groups)
        in_models = None if not before and self._sorted == set(map(id, params)) else shared()
        if in_models is None:
            return False
        undecided = (param for param in params if id(param) in before or id(param) not in self._sorted)
        own = {id(param): param for param in undecided if param not in in_models and not is_dtensor(param)}
        RANK_OWNED[optimizer], self._sorted = own, set(map(id, params))
        if not has_engine(optimizer):  # which is about to clear the optimizer's state
            self._state.update({param: optimizer.state[param] for param in own.values() if param in optimizer.state})
        return own.keys() != before.keys()

    def state_dict(self, optimizer: Optimizer) -> dict[int, Any]:
        """By the parameter's index in the optimizer."""
        state = self._state_in(optimizer)
        return {index: {"weights": each.detach(), "state": state.get(each, {})} for index, each in _own(optimizer)}

    def expect(self, saved: Mapping[int, Any], is_resume: bool) -> None:
        """A load has begun. In mid-run, loading an optimizer alone changes no weights, as under DDP."""
        self._expected = saved, is_resume and not self._has_stepped

    def install(self, optimizer: Optimizer) -> None:
        """The load has succeeded."""
        expected, self._expected = self._expected, None
        own = list(_own(optimizer))
        if expected is None or not own:
            return
        saved, is_resume = expected
        fitting = {index: saved[index] for index, param in own if index in saved and _fits(saved[index], param)}
        self._loaded_weights = [(p, fitting[i]["weights"]) for i, p in own if "weights" in fitting.get(i, ())]
        state = {place: fitting[index]["state"] for place, (index, _) in enumerate(own) if index in fitting}
        twin = self._twin(optimizer, defaultdict(dict))
        Optimizer.load_state_dict(twin, {**Optimizer.state_dict(twin), "state": state})  # which casts and moves it
        for _, param in own:
            self._state_in(optimizer)[param] = twin.state.get(param, {})
        if is_resume:
            self.restore_weights()

    @torch.no_grad()
    def restore_weights(self) -> None:
        """Those of the last load."""
        for param, weights in self._loaded_weights:
            param.copy_(weights)

    def _after_load(self, optimizer: Optimizer) -> None:
        if not engine_of(optimizer).rule.is_own:  # or its own load_state_dict, which may skip this hook, installs it
            self.install(optimizer)

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not rank_owned(optimizer.param_groups) or is_nested_step(optimizer):
            return None
        self._hidden, self._loaded_weights, self._has_stepped = [], [], True
        if engine_of(optimizer).rule.is_own and (self._steps_itself or shares_nothing(optimizer)):
            return None
        step = partial(self._step, optimizer)
        return when_gradients_exist(step, args, kwargs, partial(self._stepping_after, optimizer))

    def _stepping_after(self, optimizer: Optimizer, closure: Closure) -> Closure:
        def run() -> Any:
            loss = closure()
            self._step(optimizer)
            return loss

        return run

    @torch.no_grad()
    def _step(self, optimizer: Optimizer) -> None:
        """Then hide the gradients from the step that follows. An optimizer may call its closure several times."""
        params = [param for _, param in _own(optimizer)]
        gradients = [param.grad.to_dense() for param in params if param.grad is not None]
        if not self._hidden and all(reductions.norm([each], each.device).isfinite() for each in gradients):
            self._class.step(self._twin(optimizer, self._state_in(optimizer)))
        self._hidden = [(param, param.grad) for param in params]
        for param in params:
            param.grad = None

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._hidden or is_nested_step(optimizer):
            return
        for param, gradient in self._hidden:
            param.grad = gradient
        self._hidden = []
        mark_stepped(optimizer)

    def _twin(self, optimizer: Optimizer, state: Any) -> Optimizer:
        """An optimizer of the script's class with today's settings, over this rank's parameters, and with no hooks."""
        own = rank_owned(optimizer.param_groups)
        groups = [{**each, "params": [p for p in each["params"] if id(p) in own]} for each in optimizer.param_groups]
        fields = {name: value for name, value in vars(optimizer).items() if not name.endswith(("_hooks", "state_dict"))}
        fields.pop("step", None)  # a scheduler's wrapper
        twin = object.__new__(self._class)
        Optimizer.__setstate__(twin, {**fields, "state": state, "param_groups": [g for g in groups if g["params"]]})
        return twin

    def _state_in(self, optimizer: Optimizer) -> Any:
        """An optimizer that runs as itself may use the state outside its step, as a schedule-free one does."""
        return optimizer.state if engine_of(optimizer).rule.is_own else self._state


def saved_for(rank: int, world_size: int, state_dict: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[int, Any]:
    """A rank that has no saved parameters of its own gets rank 0's optimizer state, as under DDP."""
    by_rank = {number: each[KEY] for number, each in entry.get("ranks", {}).items() if KEY in each}
    if rank in by_rank and entry["num_ranks"] == world_size:
        return by_rank[rank]
    if 0 in by_rank:
        return {index: {"state": each["state"]} for index, each in by_rank[0].items()}
    return {index: {"state": state} for index, state in state_dict.get("state", {}).items()}


def _own(optimizer: Optimizer) -> Iterator[tuple[int, Tensor]]:
    own = rank_owned(optimizer.param_groups)
    return ((index, param) for index, param in enumerate(tensors_of(optimizer.param_groups)) if id(param) in own)


def _fits(saved: Mapping[str, Any], param: Tensor) -> bool:
    """Another rank's parameter may have another shape."""
    if "weights" in saved:
        return bool(saved["weights"].shape == param.shape)
    shapes = [each.shape for each in saved["state"].values() if isinstance(each, Tensor) and each.ndim]
    return not shapes or param.shape in shapes
