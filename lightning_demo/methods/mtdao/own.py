"""MT-DAO's averaging of the weights, around the local steps of the script's own optimizer."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.methods.mtdao.dispatch import clip_factor, gradient_norm
from lightning_demo.methods.mtdao.engine import MTDAOEngine
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.state import ANCHOR, entry_of
from lightning_demo.sync.own import OwnEngine
from lightning_demo.sync.params import Group, ParamSet
from lightning_demo.sync.traits import Traits


class OwnMTDAOEngine(OwnEngine, MTDAOEngine):
    @override
    def _begin_step(self) -> None:
        self._catch_up()

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        inputs = self._inputs(params, overflowed)  # which gives each its anchor, before the weights move
        norm = gradient_norm(inputs, params.device, self._shard_holders(params), overflowed)
        if (scale := clip_factor(self.rule, norm)) is not None and norm.isfinite():
            for each in inputs:
                each.param.tensor.grad.mul_(scale)  # type: ignore[union-attr]
        return bool(norm.isfinite())

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        """The gain goes into the learning rate, and is taken out of the weight decay again."""
        gain = self.rule.options.gain or (1.0 if traits.is_linear else min(self.rule.gain, sqrt(self.topology.workers)))
        if gain == 1 or group.get("lr") is None:
            return {}
        return {"lr": group["lr"] * gain} | ({"weight_decay": group["weight_decay"] / gain} if traits.decay else {})

    @override
    def _step_locally(self, params: ParamSet, overflowed: bool) -> tuple[list[LocalInput], Tensor]:
        return self._inputs(params, overflowed), torch.tensor(not overflowed, device="cpu")  # the optimizer has

    @override
    def _exchange(self, overflowed: bool, scaled: bool) -> None:
        super()._exchange(overflowed, scaled)
        self._has_drifted |= self._evaluates_at_other_weights  # an averaging leaves the optimizer's copies apart

    @override
    def swap_in_average(self) -> None:
        was_synchronized = self.is_synchronized
        super().swap_in_average()
        if not was_synchronized and self._evaluates_at_other_weights:
            with torch.inference_mode(False), torch.no_grad():
                self._average_weight_copies()
                for param in (param for param in self._params() if param.index in self._stash):
                    entry_of(param, self.state)[ANCHOR].copy_(param.weights)
            self._stash = {}

    @override
    def start_up_note(self) -> str:
        anchors = sum(param.weights.nbytes for param in ParamSet(self.groups).trainable)
        return f"It keeps its own step and state, and MT-DAO adds a buffer of {anchors / 1e6:,.1f} MB on this rank."
