"""Letting the script's optimizer take each step itself, before an engine exchanges what the step changed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol, cast
from weakref import proxy

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.ops import reductions
from lightning_demo.ops.batches import grouped
from lightning_demo.ops.shards import local
from lightning_demo.sync.params import Group, Param, ParamSet, State, tensors_of
from lightning_demo.sync.rule import Rule
from lightning_demo.sync.traits import CommunicatingOptimizerError, Traits, traits_of
from lightning_demo.torch_patches import foreach

Closure = Callable[[], Any]


class Holder(Protocol):
    """What the parts of an engine may read of it."""

    topology: Topology
    traffic: Traffic
    state: State
    steps: int
    diagnostics: dict[str, float]

    @property
    def rule(self) -> Rule: ...
    @property
    def optimizer(self) -> Any: ...
    @property
    def groups(self) -> Sequence[Group]: ...


def when_gradients_exist(
    act: Callable[[], None], args: Any, kwargs: Any, followed_by_act: Callable[[Closure], Closure]
) -> tuple[Any, Any] | None:
    """For a step's pre-hook, which returns the result. Act now or, if the step has a closure, replace that."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": followed_by_act(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], followed_by_act(args[1]), *args[2:]), kwargs
    act()
    return None


class OwnOptimizer(ABC):
    """A part of an engine. With one worker it leaves the optimizer alone, and the engine takes no steps."""

    def __init__(self, engine: Holder) -> None:
        self._engine: Holder = proxy(engine)
        self._traits: list[Traits] = []
        self._undo = ExitStack()  # of what is changed in the optimizer during its step
        self._has_begun, self._is_finite = False, True

    @property
    def traits(self) -> list[Traits]:
        """For each parameter group."""
        untried = self._engine.groups[len(self._traits) :]
        if untried and self._engine.topology.workers == 1:
            return [Traits()] * len(self._engine.groups)
        if untried:
            self._traits += self._try_out(untried)
        return self._traits

    def begin_step(self, args: Any, kwargs: Any, on_gradients: Callable[[], None]) -> tuple[Any, Any] | None:
        """Takes and returns the arguments of ``step`` as a pre-hook does. A closure has yet to make the gradients."""
        if self._engine.topology.workers == 1:
            return None
        self._undo.close()  # in case the last step raised
        with torch.no_grad():
            self._before_step()
        self._has_begun, self._is_finite = True, True

        def prepare() -> None:
            on_gradients()
            self._prepare()

        return when_gradients_exist(prepare, args, kwargs, lambda closure: self._followed_by(prepare, closure))

    @contextmanager
    def ending_step(self, overflowed: bool) -> Iterator[bool]:
        """Wraps the engine's step, and yields whether the gradient was unusable."""
        self._undo.close()
        has_begun, self._has_begun = self._has_begun, False
        if not has_begun:  # a loss scaler or the script has skipped the optimizer's step
            self._before_step()
            self._is_finite = self._check_gradients(ParamSet(self._engine.groups), overflowed)
        with self._exchanging():
            yield not self._is_finite

    @property
    def evaluates_at_other_weights(self) -> bool:
        """A schedule-free optimizer's ``eval()`` and ``train()`` rewrite the weights from its state.

        A worker's own weights cannot be put back after that, so under such an optimizer an averaging is for good.
        """
        return hasattr(self._engine.optimizer, "eval") and any(traits.weight_copies for traits in self.traits)

    def weight_copies(self) -> list[Param]:
        """The optimizer's copies of the weights, each as the ``weights`` of its parameter."""
        copies = []
        for param, copy in self._weight_copies():
            copies.append(replace(param))
            copies[-1].weights = copy
        return copies

    @contextmanager
    def moving_weight_copies(self) -> Iterator[None]:
        """Move them as far as the block moves the weights, or the optimizer's next step would undo that."""
        pairs = ((copy, param.weights) for param, copy in self._weight_copies())
        alike = [list(zip(*each, strict=True)) for each in grouped(pairs, lambda pair: (pair[0].dtype, pair[1].dtype))]
        for copies, weights in alike:
            foreach.sub_(copies, weights)
        try:
            yield
        finally:
            for copies, weights in alike:
                foreach.add_(copies, weights)

    @abstractmethod
    def _before_step(self) -> None:
        """Get ready for the optimizer to change the weights."""

    def _before_closure(self) -> None:
        """The optimizer is about to compute its gradients."""

    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        """Whether the optimizer may see the gradients. Collective within a worker that has shards."""
        return bool(self._are_finite(params, overflowed))

    def _are_finite(self, params: ParamSet, overflowed: bool) -> Tensor:
        """Whether the worker's whole gradient is, on the device."""
        gradients = [each for each in map(Param.dense_gradient, params.trainable) if each is not None]
        norm = reductions.norm(gradients, params.device) + (torch.inf if overflowed else 0)
        is_sharded = any(param.is_sharded for param in params.trainable)
        return (self._engine.topology.intra_node.sum_(norm) if is_sharded else norm) < torch.inf

    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The group's settings that are replaced while the optimizer steps."""
        return {}

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        """Wraps the engine's step."""
        with self.moving_weight_copies():
            yield

    def _followed_by(self, prepare: Callable[[], None], closure: Closure) -> Closure:
        waiting = [prepare]  # an optimizer may call its closure several times

        def run() -> Any:
            if waiting:
                self._before_closure()
            loss = closure()
            if waiting:
                with torch.no_grad():
                    waiting.pop()()
            return loss

        return run

    @torch.no_grad()
    def _prepare(self) -> None:
        """The gradients are there. Unless all are finite, they are hidden, so that the optimizer's state is spared."""
        groups = self._engine.groups
        self._is_finite = self._check_gradients(ParamSet(groups), overflowed=False)
        for param in () if self._is_finite else tensors_of(groups):
            self._undo.callback(setattr, param, "grad", param.grad)
            param.grad = None
        for group, traits in zip(cast(Any, groups), self.traits, strict=True):
            settings = self._settings_during_step(group, traits)
            self._undo.callback(group.update, {name: group[name] for name in settings})
            group.update(settings)

    def _weight_copies(self) -> Iterator[tuple[Param, Tensor]]:
        if not any(each.weight_copies for each in self.traits):
            return
        for param in ParamSet(self._engine.groups).trainable:
            entry = self._engine.optimizer.state.get(param.tensor, {})
            for name in sorted(self.traits[param.group_index].weight_copies & entry.keys()):
                yield param, local(entry[name])

    def _try_out(self, groups: Any) -> list[Traits]:
        engine, options = self._engine, self._engine.rule.options
        try:
            return traits_of(engine.optimizer, groups)
        except CommunicatingOptimizerError:
            raise
        except Exception as error:  # a class that we know nothing of can fail in any way
            if cast(Any, options).gain is not None:
                return [Traits()] * len(groups)
            raise TypeError(
                f"{options.title} must know how {type(engine.optimizer).__name__} treats its gradients, but a"
                f" copy of it could not take a step ({type(error).__name__}: {error}). If it divides by the size of its"
                f" gradients, as Adam does, set the `gain` option to {engine.topology.workers**0.5:.1f}. If not, set it"
                " to 1."
            ) from error
