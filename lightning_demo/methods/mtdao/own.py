"""MT-DAO's local steps, taken by the script's own optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import sqrt
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.methods.mtdao import worker
from lightning_demo.methods.mtdao.dispatch import clip_factor, copy_where_
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.schedule import MTDAOHolder, Schedule
from lightning_demo.ops import batches
from lightning_demo.ops.shards import local
from lightning_demo.ops.stash import pairs_of
from lightning_demo.sync.own import OwnOptimizer
from lightning_demo.sync.params import Group, Param, ParamSet
from lightning_demo.sync.traits import Traits
from lightning_demo.torch_patches import foreach


class _Engine(MTDAOHolder, Protocol):
    def _catch_up(self) -> None: ...

    def _read_gradients(
        self, params: ParamSet, overflowed: bool, loss_scale: Tensor | None = None
    ) -> tuple[list[LocalInput], Tensor]: ...


class OwnLocalSteps(OwnOptimizer):
    _engine: _Engine

    def __init__(self, engine: _Engine, schedule: Schedule) -> None:
        super().__init__(engine)
        self._schedule = schedule
        self.with_gradient: list[Param] = []  # noted before the step, in which an optimizer may free the gradients
        self.was_finite = torch.tensor(True, device="cpu")  # this step's gradient
        self._put_back: Callable[[], None] | None = None  # during a step that the device may have to take back

    @property
    def age(self) -> int:
        """The steps that the optimizer has counted, if it does."""
        counts = (entry.get("step") for entry in self._engine.optimizer.state.values() if isinstance(entry, Mapping))
        return next((int(count) for count in counts if count is not None), 0)

    @override
    def _before_step(self) -> None:
        self._engine._catch_up()

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        # A GradScaler sets this for a fused optimizer, which unscales for itself.
        loss_scale = getattr(self._engine.optimizer, "grad_scale", None)
        inputs, norm = self._engine._read_gradients(params, overflowed, loss_scale)  # which gives each its anchor
        self.with_gradient = [each.param for each in inputs]
        gradients = [local(cast(Tensor, param.tensor.grad)) for param in self.with_gradient]
        finite, self._put_back = norm.isfinite(), None
        is_masked = self._can_mask(gradients, finite.device)
        self.was_finite = finite if is_masked else finite.cpu()
        if not (is_masked or self.was_finite):
            return False
        scale = clip_factor(self._engine.rule, norm if loss_scale is None else norm / loss_scale)
        if scale is not None:
            for alike in batches.grouped(gradients, lambda gradient: (gradient.dtype, gradient.layout)):
                factor = scale if scale.is_cpu else scale.to(alike[0].dtype)  # or a GPU takes a tensor at a time
                foreach.mul_(alike, factor.reshape(()))
        if is_masked:
            self._mask(gradients)
        return True

    def _mask(self, gradients: Sequence[Tensor]) -> None:
        """Only the host can hide gradients from the optimizer. A GPU gives it zeros, and later puts the weights back.

        If the gradients are finite, nothing is copied.
        """
        weights = [param.weights for param in self.with_gradient]
        copies, flags = list(map(torch.empty_like, weights)), ~self.was_finite.expand(2 * len(weights))
        copy_where_(flags, pairs_of([*copies, *gradients], [*weights, *_zeros_like(gradients)]))
        self._put_back = partial(copy_where_, flags, pairs_of(weights, copies))

    def _can_mask(self, gradients: Sequence[Tensor], device: torch.device) -> bool:
        """While gradients are shared, the host has waited already."""
        is_masking = device.type in worker.MASKING_DEVICES and not self._schedule.shares_gradients
        return is_masking and bool(gradients) and all(each.layout == torch.strided for each in gradients)

    @override
    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        if self._put_back is not None:
            self._put_back()
            self._put_back = None
        with super()._exchanging():
            yield

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The gain goes into the learning rate, and is taken out of the weight decay again."""
        engine, rule = self._engine, self._engine.rule
        default = self._schedule.pace.gain if rule.measures_gain else min(rule.gain, sqrt(engine.topology.workers))
        gain = rule.options.gain or (1.0 if traits.is_linear else default)
        if gain == 1 or group.get("lr") is None:
            return {}
        return {"lr": group["lr"] * gain} | ({"weight_decay": group["weight_decay"] / gain} if traits.decay else {})


def _zeros_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Only to be read: those of contiguous tensors share their memory."""
    largest = max(tensors, key=Tensor.numel)
    zeros = {dtype: largest.new_zeros(largest.numel(), dtype=dtype) for dtype in {each.dtype for each in tensors}}
    return [
        zeros[each.dtype][: each.numel()].view(each.shape) if each.is_contiguous() else torch.zeros_like(each)
        for each in tensors
    ]
