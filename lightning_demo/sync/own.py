"""An engine that lets the script's optimizer take each step itself, and then exchanges what the step changed."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo import torch_patches
from lightning_demo.ops import reductions
from lightning_demo.ops.shards import local
from lightning_demo.sync import wires
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Group, Param, ParamSet, tensors_of
from lightning_demo.sync.traits import CommunicatingOptimizerError, Traits, traits_of


class OwnEngine(Engine):
    """It comes before a method's engine among a class's bases. With one worker it leaves the optimizer alone."""

    def __init__(self, *args: Any) -> None:
        self._traits: list[Traits] = []
        self._undo = ExitStack()  # of what is changed in the optimizer during its step
        self._has_begun, self._is_finite, self._was_skipped = False, True, False
        super().__init__(*args)

    @property
    def traits(self) -> list[Traits]:
        """For each parameter group."""
        if (groups := self.groups[len(self._traits) :]) and self.topology.workers == 1:
            return [Traits()] * len(self.groups)
        if groups:
            self._traits += self._try_out(groups)
        return self._traits

    @override
    def attach(self, optimizer: Optimizer) -> None:
        super().attach(optimizer)
        self._hooks.append(optimizer.register_step_pre_hook(self._before_optimizer_step))

    @abstractmethod
    def _begin_step(self) -> None:
        """Get ready for the optimizer to change the weights."""

    def _before_closure(self) -> None:
        """The optimizer is about to compute its gradients."""

    @abstractmethod
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The group's settings that are replaced while the optimizer steps."""

    @torch.compiler.disable
    def _before_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self.topology.workers == 1 or torch_patches.is_nested_step(optimizer):
            return None
        self._undo.close()  # in case the last step raised
        with torch.no_grad():
            self._begin_step()
        self._has_begun, self._is_finite = True, True
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._preparing_after(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._preparing_after(args[1]), *args[2:]), kwargs
        self._prepare()
        return None

    def _preparing_after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        waiting = [self._prepare]  # an optimizer may call its closure several times

        def run() -> Any:
            if waiting:
                self._before_closure()
            loss = closure()
            if waiting:
                waiting.pop()()
            return loss

        return run

    @torch.no_grad()
    def _prepare(self) -> None:
        """The gradients are there. Unless all are finite, they are hidden, so that the optimizer's state is spared."""
        self._open_step()
        self._is_finite = self._check_gradients(ParamSet(self.groups), overflowed=False)
        for param in () if self._is_finite else tensors_of(self.groups):
            self._undo.callback(setattr, param, "grad", param.grad)
            param.grad = None
        for group, traits in zip(cast(Any, self.groups), self.traits, strict=True):
            settings = self._settings_during_step(group, traits)
            self._undo.callback(group.update, {name: group[name] for name in settings})
            group.update(settings)

    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        """Whether the worker's whole gradient is finite. Collective within a worker that has shards."""
        gradients = [each for param in params.trainable if (each := param.dense_gradient()) is not None]
        norm = reductions.norm(gradients, params.device) + (torch.inf if overflowed else 0)
        is_sharded = any(param.is_sharded for param in params.trainable)
        return bool((self.topology.intra_node.sum_(norm) if is_sharded else norm).isfinite())

    @override
    @torch.compiler.disable
    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch_patches.is_nested_step(optimizer):
            self._undo.close()
            self.step(*torch_patches.scaler_verdict(optimizer))  # a fused optimizer has unscaled for itself

    @override
    def _step(self, overflowed: bool, scaled: bool) -> None:
        has_begun, self._has_begun, self._was_skipped = self._has_begun, False, overflowed
        if self.topology.workers == 1:
            return
        if not has_begun:  # a loss scaler or the script has skipped the optimizer's step
            self._begin_step()
            self._is_finite = self._check_gradients(ParamSet(self.groups), overflowed)
        with self._moving_weight_copies():
            self._exchange(not self._is_finite, scaled)

    def _exchange(self, overflowed: bool, scaled: bool) -> None:
        super()._step(overflowed, scaled)  # type: ignore[safe-super]

    @property
    @override
    def step_was_skipped(self) -> bool:
        return self._was_skipped if self.topology.workers == 1 else super().step_was_skipped

    @property
    def _evaluates_at_other_weights(self) -> bool:
        """A schedule-free optimizer's ``eval()`` and ``train()`` rewrite the weights from its state.

        A worker's own weights cannot be put back after that, so under such an optimizer an averaging is for good.
        """
        return hasattr(self.optimizer, "eval") and any(traits.weight_copies for traits in self.traits)

    def _weight_copies(self) -> Iterator[tuple[Param, Tensor]]:
        for param in ParamSet(self.groups).trainable if any(each.weight_copies for each in self.traits) else ():
            entry = self.optimizer.state.get(param.tensor, {})
            for name in sorted(self.traits[param.group_index].weight_copies & entry.keys()):
                yield param, local(entry[name])

    def _average_weight_copies(self) -> None:
        """Collective."""
        copies = []
        for param, copy in self._weight_copies():
            copies.append(replace(param))
            copies[-1].weights = copy
        wires.average_(copies, self)

    @contextmanager
    def _moving_weight_copies(self) -> Iterator[None]:
        """Move them as far as the block moves the weights, or the optimizer's next step would undo that."""
        copies = list(self._weight_copies())
        for param, copy in copies:
            copy.sub_(param.weights)
        try:
            yield
        finally:
            for param, copy in copies:
                copy.add_(param.weights)

    def _try_out(self, groups: Any) -> list[Traits]:
        try:
            return traits_of(self.optimizer, groups)
        except CommunicatingOptimizerError:
            raise
        except Exception as error:  # a class that we know nothing of can fail in any way
            if cast(Any, self.options).gain is not None:
                return [Traits()] * len(groups)
            raise TypeError(
                f"{self.options.title} must know how {type(self.optimizer).__name__} treats its gradients, but a copy"
                f" of it could not take a step ({type(error).__name__}: {error}). If it divides by the size of its"
                f" gradients, as Adam does, set the `gain` option to {self.topology.workers**0.5:.1f}. If not, set it"
                " to 1."
            ) from error
