"""The step that a worker takes alone."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.kernels import support
from lightning_demo.optim import gradients, muon
from lightning_demo.optim.mtdao.rules import SECOND_MOMENT, Rule
from lightning_demo.optim.mtdao.state import Entry, Slot, row_runs, working_dtype

# Elements worked on at once. A CPU wants them in its cache, and a GPU wants few kernel launches.
CPU_BATCH = 1 << 17
GPU_BATCH = 1 << 25

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}

Tensors = Sequence[Tensor]
# Typed as Any because the stubs of the foreach functions differ between releases of torch.
_ops: Any = torch


class Item(NamedTuple):
    slot: Slot
    entry: Entry
    gradient: Tensor  # dense, of this rank's shard


def gradient_norm(items: Sequence[Item], device: torch.device, node: Communicator | None, overflowed: bool) -> Tensor:
    """The norm of the worker's whole gradient. With ``node``, whose ranks hold its shards, this is a collective."""
    if overflowed:
        infinity = torch.full((), torch.inf, dtype=torch.float32, device=device)
        return infinity if node is None else node.sum_(infinity)
    if node is None:
        return _norm([item.gradient for item in items], device)
    own = _norm([item.gradient for item in items if item.slot.is_sharded], device)
    common = _norm([item.gradient for item in items if not item.slot.is_sharded], device)
    return node.sum_(own.square() + common.square() / node.size).sqrt()


def take_step(rule: Rule, items: Sequence[Item], norm: Tensor, proceed: Tensor | None) -> None:
    """Update the weights and the moments, but not the entries' counts.

    Where the boolean ``proceed`` is false, no value changes, and the host does not find out.
    """
    clip = rule.options.clip
    scale = None if clip is None else (clip / (norm + 1e-6)).clamp_(max=1)
    if rule.base != "muon" and _kernels_serve([item.gradient for item in items], norm.device, rule):
        from lightning_demo.kernels.local import step_in_kernels

        items = step_in_kernels(rule, items, scale, proceed)
    step_in_torch(rule, items, scale, proceed)


def step_in_torch(rule: Rule, items: Sequence[Item], scale: Tensor | None, proceed: Tensor | None) -> None:
    for batch in _batches(items, CPU_BATCH if items and items[0].gradient.is_cpu else GPU_BATCH, rule):
        _Step(rule, batch, proceed).take(scale)


def _norm(tensors: Tensors, device: torch.device) -> Tensor:
    if not _kernels_serve(tensors, device):
        return gradients.norm(tensors, device)
    from lightning_demo.kernels.local import norm_in_kernels

    return norm_in_kernels(tensors, device)


def _kernels_serve(tensors: Tensors, device: torch.device, rule: Rule | None = None) -> bool:
    """For the step under ``rule``, or without one for the norm."""
    dtypes = [dtype for dtype in {tensor.dtype for tensor in tensors} if support.suits(device, dtype)]
    return bool(dtypes) and all(_kernel_works(dtype, device, rule) for dtype in dtypes)


@cache
def _kernel_works(dtype: torch.dtype, device: torch.device, rule: Rule | None) -> bool:
    """Each process decides alone: unlike DeMo's update, a local step need not give the same bits on every rank."""

    def check() -> None:
        from lightning_demo.kernels import local  # late: Triton may be missing, and takes a while to load

        return local.check_norm(dtype, device) if rule is None else local.check_step(rule, dtype, device)

    if failure := support.failure_of(check, device):
        warnings.warn(f"MT-DAO's Triton kernels failed ({failure}), so it uses the slower torch path.", stacklevel=2)
    return failure is None


@dataclass
class _Batch:
    """Tensors that share all coefficients."""

    first: Item
    elements: int = 0
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)


def _batches(items: Sequence[Item], size: int, rule: Rule) -> Iterator[_Batch]:
    filling: dict[tuple[Any, ...], _Batch] = {}
    for item in items:
        slot, entry, gradient = item
        tensors = {name: slot.buffer(entry, name) for name in rule.moments(slot.group)}
        tensors |= {"weights": slot.weights, "gradient": gradient}
        key = (id(slot.group), entry["step"], slot.weights.dtype)
        runs = row_runs(slot.weights, slot.weights.numel() if rule.base == "muon" else size)
        for rows in runs:
            batch = filling.get(key) or filling.setdefault(key, _Batch(item))
            for name, tensor in tensors.items():
                batch.tensors.setdefault(name, []).append(tensor[rows] if len(runs) > 1 else tensor)
            batch.elements += batch.tensors["weights"][-1].numel()
            if 2 * batch.elements > size:
                yield filling.pop(key)
    yield from filling.values()


class _Step:
    def __init__(self, rule: Rule, batch: _Batch, proceed: Tensor | None) -> None:
        self._rule, self._tensors, self._proceed = rule, batch.tensors, proceed
        self._group, self._number = batch.first.slot.group, batch.first.entry["step"] + 1
        self._dtype = working_dtype(batch.first.slot.weights)

    def take(self, scale: Tensor | None) -> None:
        rule, stored = self._rule, self._tensors["weights"]
        step_size, decay, l2 = rule.rates(self._group)
        weights = self._widened(stored)  # so that a 16-bit weight is rounded once
        gradient = self._conditioned(weights, scale, l2)
        if rule.base == "adopt" and self._number == 1:
            self._take_in(SECOND_MOMENT, gradient)
            return
        if decay:
            _ops._foreach_mul_(weights, self._either(1 - decay, 1))
        if rule.base == "adam":
            self._take_in(SECOND_MOMENT, gradient)
            divisor = _ops._foreach_sqrt(self._tensors[SECOND_MOMENT])
            self._add_(divisor, self._either(rule.eps(self._group), torch.inf))
            _ops._foreach_addcdiv_(weights, self._mixed(gradient), divisor, -step_size)
        else:
            if rule.base == "adopt":
                update = self._mixed(self._normalized(gradient))
                self._take_in(SECOND_MOMENT, gradient)
            elif rule.base == "muon":
                update = [self._orthogonalized(each) for each in self._mixed(gradient)]
            else:
                update = self._as_sgd(gradient) if rule.follows_sgd else self._mixed(gradient)
            if self._proceed is not None:
                update = _ops._foreach_mul(update, self._either(1, 0))
            _ops._foreach_add_(weights, update, alpha=-step_size)
        if weights[0] is not stored[0]:
            for target, value in zip(stored, weights, strict=True):
                target.copy_(value)

    def _conditioned(self, weights: Tensors, scale: Tensor | None, l2: float) -> Tensors:
        gradient = self._widened(self._tensors["gradient"])
        if scale is not None:
            gradient = _ops._foreach_mul(gradient, scale.to(self._dtype))
        if self._group.get("maximize"):
            gradient = _ops._foreach_neg(gradient)
        if l2:
            gradient = _ops._foreach_add(gradient, weights, alpha=l2)
        if self._proceed is None:
            return gradient
        # NaN times zero is NaN, but its bits times zero are those of zero.
        integer = _INTEGERS[self._dtype]
        bits = _ops._foreach_mul([each.view(integer) for each in gradient], self._proceed.to(integer))
        return [each.view(self._dtype) for each in bits]

    def _normalized(self, gradient: Tensors) -> Tensors:
        """ADOPT divides by the second moment from before this gradient."""
        divisor = _ops._foreach_sqrt(self._tensors[SECOND_MOMENT])
        _ops._foreach_clamp_min_(divisor, self._rule.eps(self._group))
        normalized, limit = _ops._foreach_div(gradient, divisor), (self._number - 1) ** 0.25
        _ops._foreach_clamp_min_(normalized, -limit)
        _ops._foreach_clamp_max_(normalized, limit)
        return normalized

    def _mixed(self, gradient: Tensors) -> Tensors:
        """Take the gradient into the momenta, and return the weighted mean of them all."""
        mixed, weight = gradient, max(1 - sum(self._rule.omegas), 0)
        for name, omega in zip(self._rule.momenta, self._rule.omegas, strict=True):
            self._take_in(name, gradient)
            if omega:
                momentum = self._tensors[name]
                mixed = _ops._foreach_lerp(mixed, momentum, omega / (weight + omega)) if weight else momentum
                weight += omega
        return mixed

    def _orthogonalized(self, update: Tensor) -> Tensor:
        """In DeMo's view of it as a matrix. A vector is one row, and so is only brought to a fixed length."""
        view = Tiling.of(update.shape, chunk=1)
        matrix = update.reshape(view.rows, view.cols).to(muon.dtype_on(update.device, self._dtype), copy=True)
        muon.orthogonalize_(matrix, GPU_BATCH).mul_(self._rule.muon_scale(self._group, view.rows, view.cols))
        return matrix.to(self._dtype).reshape(update.shape)

    def _as_sgd(self, gradient: Tensors) -> Tensors:
        if not (momentum := float(self._group.get("momentum", 0))):
            return gradient
        buffer, is_first = self._tensors[self._rule.momenta[0]], self._number == 1
        _ops._foreach_mul_(buffer, self._either(0 if is_first else momentum, 1))
        _ops._foreach_add_(buffer, gradient, alpha=1 if is_first else 1 - self._group.get("dampening", 0))
        return _ops._foreach_add(gradient, buffer, alpha=momentum) if self._group.get("nesterov") else buffer

    def _take_in(self, name: str, gradient: Tensors) -> None:
        moment, decay = self._tensors[name], self._rule.decay(name, self._group, self._number)
        _ops._foreach_mul_(moment, self._either(decay, 1))
        if name == SECOND_MOMENT:
            _ops._foreach_addcmul_(moment, gradient, gradient, 1 - decay)
        else:
            _ops._foreach_add_(moment, gradient, alpha=1 - decay)

    def _widened(self, tensors: Tensors) -> Tensors:
        return [tensor if tensor.dtype == self._dtype else tensor.to(self._dtype) for tensor in tensors]

    def _either(self, value: float, if_dropped: float) -> float | Tensor:
        if (proceed := self._proceed) is None:
            return value
        return proceed.new_full((), if_dropped, dtype=self._dtype).masked_fill_(proceed, value)

    @staticmethod
    def _add_(tensors: Tensors, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            _ops._foreach_add_(tensors, value, alpha=1)  # without alpha, torch reads the value on the host
        else:
            _ops._foreach_add_(tensors, value)
