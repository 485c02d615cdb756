"""The step that a worker takes alone, in plain torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, MTDAORule
from lightning_demo.methods.mtdao.state import buffer_of
from lightning_demo.ops import batches, muon
from lightning_demo.sync.params import Entry, Param
from lightning_demo.sync.wires import row_runs
from lightning_demo.torch_patches import foreach

# Elements worked on at once. A CPU wants them in its cache, and a GPU wants few kernel launches.
CPU_BATCH = 1 << 17
GPU_BATCH = 1 << 25

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}

Tensors = Sequence[Tensor]


class LocalInput(NamedTuple):
    param: Param
    entry: Entry
    gradient: Tensor  # dense, of this rank's shard
    measured_gain: float = 1.0


def step_in_torch(rule: MTDAORule, inputs: Sequence[LocalInput], scale: Tensor | None, proceed: Tensor | None) -> None:
    for batch in _batches(inputs, CPU_BATCH if inputs and inputs[0].gradient.is_cpu else GPU_BATCH, rule):
        _Step(rule, batch, proceed).take(scale)


@dataclass
class _Batch:
    """Tensors that share all coefficients."""

    first: LocalInput
    elements: int = 0
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)


def _batches(inputs: Sequence[LocalInput], size: int, rule: MTDAORule) -> Iterator[_Batch]:
    filling: dict[tuple[Any, ...], _Batch] = {}
    for each in inputs:
        param, entry, gradient, _ = each
        tensors = {name: buffer_of(param, entry, name) for name in rule.moments(param.group)}
        tensors |= {"weights": param.weights, "gradient": gradient}
        key = (id(param.group), entry["step"], param.fan_in, param.weights.dtype, gradient.dtype)
        runs = row_runs(param.weights, param.weights.numel() if rule.base == "muon" else size)
        for rows in runs:
            batch = filling.get(key) or filling.setdefault(key, _Batch(each))
            for name, tensor in tensors.items():
                batch.tensors.setdefault(name, []).append(tensor[rows] if len(runs) > 1 else tensor)
            batch.elements += batch.tensors["weights"][-1].numel()
            if 2 * batch.elements > size:
                yield filling.pop(key)
    yield from filling.values()


class _Step:
    def __init__(self, rule: MTDAORule, batch: _Batch, proceed: Tensor | None) -> None:
        self._rule, self._tensors, self._proceed = rule, batch.tensors, proceed
        self._group, self._number = batch.first.param.group, batch.first.entry["step"] + 1
        self._dtype = batch.first.param.working_dtype
        self._rates = rule.rates(batch.first.param, self._number, batch.first.measured_gain)

    def take(self, scale: Tensor | None) -> None:
        rule, stored = self._rule, self._tensors["weights"]
        step_size, decay, l2 = self._rates
        weights = self._widened(stored)  # so that a 16-bit weight is rounded once
        gradient = self._conditioned(weights, scale, l2)
        if rule.base == "adopt" and self._number == 1:
            self._take_in(SECOND_MOMENT, gradient)
            return
        if decay:
            foreach.mul_(weights, self._either(1 - decay, 1))
        if rule.base == "adam":
            self._take_in(SECOND_MOMENT, gradient)
            divisor = foreach.sqrt(self._tensors[SECOND_MOMENT])
            self._add_(divisor, self._either(rule.eps(self._group), torch.inf))
            foreach.addcdiv_(weights, self._mixed(gradient), divisor, -step_size)
        else:
            if rule.base == "adopt":
                update = self._mixed(self._normalized(gradient))
                self._take_in(SECOND_MOMENT, gradient)
            elif rule.base == "muon":
                update = [self._orthogonalized(each) for each in self._mixed(gradient)]
            else:
                update = self._as_sgd(gradient) if rule.follows_sgd else self._mixed(gradient)
            if self._proceed is not None:
                update = foreach.mul(update, self._either(1, 0))
            foreach.add_(weights, update, alpha=-step_size)
        if weights[0] is not stored[0]:
            foreach.copy_(stored, weights)

    def _conditioned(self, weights: Tensors, scale: Tensor | None, l2: float) -> Tensors:
        gradient = self._widened(self._tensors["gradient"])
        if scale is not None:
            gradient = foreach.mul(gradient, scale.to(self._dtype))
        if self._group.get("maximize"):
            gradient = foreach.neg(gradient)
        if l2:
            gradient = foreach.add(gradient, weights, alpha=l2)
        if self._proceed is None:
            return gradient
        # NaN times zero is NaN, but its bits times zero are those of zero.
        integer = _INTEGERS[self._dtype]
        bits = foreach.mul([each.view(integer) for each in gradient], self._proceed.to(integer))
        return [each.view(self._dtype) for each in bits]

    def _normalized(self, gradient: Tensors) -> Tensors:
        """ADOPT divides by the second moment from before this gradient."""
        divisor = foreach.sqrt(self._tensors[SECOND_MOMENT])
        foreach.clamp_min_(divisor, self._rule.eps(self._group))
        normalized, limit = foreach.div(gradient, divisor), (self._number - 1) ** 0.25
        foreach.clamp_min_(normalized, -limit)
        foreach.clamp_max_(normalized, limit)
        return normalized

    def _mixed(self, gradient: Tensors) -> Tensors:
        """Take the gradient into the momenta, and return the weighted mean of them all."""
        mixed, weight = gradient, max(1 - sum(self._rule.omegas), 0)
        for name, omega in zip(self._rule.momenta, self._rule.omegas, strict=True):
            self._take_in(name, gradient)
            if omega:
                momentum = self._tensors[name]
                mixed = foreach.lerp(mixed, momentum, omega / (weight + omega)) if weight else momentum
                weight += omega
        return mixed

    def _orthogonalized(self, update: Tensor) -> Tensor:
        """In DeMo's view of it as a matrix. A vector is one row, and so is only brought to a fixed length."""
        view = Tiling.of(update.shape, chunk=1)
        matrix = update.reshape(view.rows, view.cols).to(muon.dtype_on(update.device, self._dtype), copy=True)
        muon.orthogonalize_(matrix, GPU_BATCH).mul_(self._rule.muon_scale(self._group, view.rows, view.cols))
        return matrix.to(self._dtype).reshape(update.shape)

    def _as_sgd(self, gradient: Tensors) -> Tensors:
        momentum = float(self._group.get("momentum", 0))
        if not momentum:
            return gradient
        buffer, is_first = self._tensors[self._rule.momenta[0]], self._number == 1
        foreach.mul_(buffer, self._either(0 if is_first else momentum, 1))
        foreach.add_(buffer, gradient, alpha=1 if is_first else 1 - self._group.get("dampening", 0))
        return foreach.add(gradient, buffer, alpha=momentum) if self._group.get("nesterov") else buffer

    def _take_in(self, name: str, gradient: Tensors) -> None:
        moment, decay = self._tensors[name], self._rule.decay(name, self._group, self._number)
        foreach.mul_(moment, self._either(decay, 1))
        if name == SECOND_MOMENT:
            foreach.addcmul_(moment, gradient, gradient, 1 - decay)
        else:
            foreach.add_(moment, gradient, alpha=1 - decay)

    def _widened(self, tensors: Tensors) -> Tensors:
        return batches.converted(tensors, self._dtype)

    def _either(self, value: float, if_dropped: float) -> float | Tensor:
        proceed = self._proceed
        if proceed is None:
            return value
        return proceed.new_full((), if_dropped, dtype=self._dtype).masked_fill_(proceed, value)

    @staticmethod
    def _add_(tensors: Tensors, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            foreach.add_(tensors, value, alpha=1)  # without alpha, torch reads the value on the host
        else:
            foreach.add_(tensors, value)
