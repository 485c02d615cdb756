"""MT-DAO's averaging of the weights, around the local steps of the script's own optimizer."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.methods.mtdao.dispatch import clip_factor
from lightning_demo.methods.mtdao.engine import MTDAOEngine
from lightning_demo.sync.own import OwnEngine
from lightning_demo.sync.params import Group, Param, ParamSet
from lightning_demo.sync.traits import Traits


class OwnMTDAOEngine(OwnEngine, MTDAOEngine):
    def __init__(self, *args: Any) -> None:
        self._with_gradient: list[Param] = []  # noted before the step, in which an optimizer may free the gradients
        super().__init__(*args)

    @override
    def _begin_step(self) -> None:
        self._catch_up()

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        # A GradScaler sets this for a fused optimizer, which unscales for itself.
        loss_scale = getattr(self.optimizer, "grad_scale", None)
        inputs, norm = self._read_gradients(params, overflowed, loss_scale)  # each has its anchor before it moves
        self._with_gradient = [each.param for each in inputs]
        if (scale := clip_factor(self.rule, norm if loss_scale is None else norm / loss_scale)) is not None:
            for each in inputs if norm.isfinite() else ():
                each.param.tensor.grad.mul_(scale)  # type: ignore[union-attr]
        return bool(norm.isfinite())

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The gain goes into the learning rate, and is taken out of the weight decay again."""
        default = self._pace.gain if self.rule.measures_gain else min(self.rule.gain, sqrt(self.topology.workers))
        gain = self.rule.options.gain or (1.0 if traits.is_linear else default)
        if gain == 1 or group.get("lr") is None:
            return {}
        return {"lr": group["lr"] * gain} | ({"weight_decay": group["weight_decay"] / gain} if traits.decay else {})

    @override
    def _step_locally(self, params: ParamSet, overflowed: bool) -> tuple[list[Param], Tensor]:
        return self._with_gradient, torch.tensor(not overflowed, device="cpu")  # the optimizer has

    @override
    def _age(self) -> int:
        counts = (entry.get("step") for entry in self.optimizer.state.values() if isinstance(entry, Mapping))
        return max(super()._age(), next((int(count) for count in counts if count is not None), 0))

    @property
    @override
    def _is_linear(self) -> bool:
        return all(traits.is_linear for traits in self.traits)

    @override
    def _after_averaging(self, has_weights: bool) -> None:
        super()._after_averaging(has_weights)
        if self._evaluates_at_other_weights:
            self._average_weight_copies()

    @override
    def _average_in_mid_period(self) -> None:
        with self._moving_weight_copies():
            super()._average_in_mid_period()
            if self._evaluates_at_other_weights:
                self._average_weight_copies()

    @override
    def show_agreed_weights(self) -> None:
        # Such an optimizer's eval() works from this worker's state, and so needs this worker's weights.
        if not self._evaluates_at_other_weights:
            super().show_agreed_weights()

    @override
    def start_up_note(self) -> str:
        anchors = sum(param.weights.nbytes for param in ParamSet(self.groups).trainable)
        note = f"It keeps its own step and state, and MT-DAO adds a buffer of {anchors / 1e6:,.1f} MB on this rank."
        return f"{note} {super().start_up_note()}".rstrip()
