"""MT-DAO's local steps, taken by the script's own optimizer."""

from collections.abc import Mapping
from math import sqrt
from typing import Any, Protocol, cast

from torch import Tensor
from typing_extensions import override

from lightning_demo.methods.mtdao.dispatch import clip_factor
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.schedule import MTDAOHolder, Schedule
from lightning_demo.ops import batches
from lightning_demo.ops.shards import local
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
        is_finite = bool(norm.isfinite())
        scale = clip_factor(self._engine.rule, norm if loss_scale is None else norm / loss_scale)
        if is_finite and scale is not None:
            gradients = [local(cast(Tensor, param.tensor.grad)) for param in self.with_gradient]
            for alike in batches.grouped(gradients, lambda gradient: (gradient.dtype, gradient.layout)):
                factor = scale if scale.is_cpu else scale.to(alike[0].dtype)  # or a GPU takes a tensor at a time
                foreach.mul_(alike, factor.reshape(()))
        return is_finite

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The gain goes into the learning rate, and is taken out of the weight decay again."""
        engine, rule = self._engine, self._engine.rule
        default = self._schedule.pace.gain if rule.measures_gain else min(rule.gain, sqrt(engine.topology.workers))
        gain = rule.options.gain or (1.0 if traits.is_linear else default)
        if gain == 1 or group.get("lr") is None:
            return {}
        return {"lr": group["lr"] * gain} | ({"weight_decay": group["weight_decay"] / gain} if traits.decay else {})
