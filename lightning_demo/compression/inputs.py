"""What the compressor is given for each slot, and how Adam's step follows from it."""

from collections.abc import Sequence
from math import inf, sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.ops.shared_moment import SharedMoment


class Conditioning(NamedTuple):
    """What is done to an input before it joins the error-feedback buffer."""

    maximize: bool = False
    l2: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-8
    scale: float = 1.0
    lead: float = 0.0  # this many more steps like the input count when the coefficients are chosen and sent
    lead_limit: float = inf  # on each element of that, as a multiple of the RMS of the tile's buffer

    def corrections(self, count: int) -> tuple[float, float, float]:
        """After ``count`` gradients: the second moment's bias, and ``eps`` and ``scale`` for the biased moments."""
        bias = 1 - self.beta2**count
        eps = max(self.eps * sqrt(bias), torch.finfo(torch.float32).tiny)
        return bias, eps, self.scale * sqrt(bias) / (1 - self.beta1**count)


def moment_dtype(of_weights: torch.dtype) -> torch.dtype:
    """bf16 stays bf16, as in torch's Adam, so that a model that fits under DDP fits here. fp16 lacks the range."""
    return torch.bfloat16 if of_weights == torch.bfloat16 else torch.float32


class Moments(NamedTuple):
    """Adam's state in contiguous tensors of the gradient's shape. An orthogonalised slot has only the first."""

    first: Tensor
    second: Tensor | None = None
    shared: SharedMoment | None = None

    def part(self, rows: slice, cols: int) -> "Moments":
        first, second = (None if each is None else each.view(-1, cols)[rows] for each in (self.first, self.second))
        assert first is not None
        return Moments(first, second, self.shared and self.shared.part(rows))


class GradInput(NamedTuple):
    """What one slot adds to its buffer."""

    gradient: Tensor  # or a whole step. Dense, with the slot's shape, and any floating dtype and strides
    conditioning: Conditioning = Conditioning()
    number: int = 1  # of the gradients that this worker has had for the slot, this one included
    moments: Moments | None = None


GradInputs = Sequence[GradInput | None]


class Received(NamedTuple):
    """What an owner of tiles sums: ``weight`` times each of the ``bodies``, and ``unit`` times its buffer."""

    bodies: Tensor  # a row for each worker
    weight: float
    unit: float
    is_applied: Sequence[Tensor]  # for each bucket, a flag a tile. Where it is false, the buffer takes no part


def conditioned(gradient: Tensor, weights: Tensor, conditioning: Conditioning) -> Tensor:
    """In fp32, with its sign and its L2 term. It may be the gradient itself."""
    result = -gradient.float() if conditioning.maximize else gradient.float()
    return result.add(weights.float(), alpha=conditioning.l2) if conditioning.l2 else result


def take_in_(moments: Moments, gradient: Tensor, conditioning: Conditioning) -> Moments:
    """Returns the new moments in fp32, before any rounding."""
    first, second = moments.first.float().lerp_(gradient, 1 - conditioning.beta1), None
    if moments.second is not None:
        second = moments.second.float().mul_(conditioning.beta2)
        second.addcmul_(gradient, gradient, value=1 - conditioning.beta2)
    for stored, value in zip(moments, (first, second), strict=False):
        if isinstance(stored, Tensor) and value is not None and stored is not value:
            stored.copy_(value)
    return Moments(first, second, moments.shared)


def adams_direction(moments: Moments, bias: float, eps: float, scratch: Tensor) -> Tensor:
    """For moments that are matrices. The result lives in ``scratch``, which is flat and has room for three."""
    first, second, shared = moments
    assert second is not None
    scratch = scratch[: 3 * second.numel()].view(3, *second.shape)
    divisor = (
        torch.sqrt(second, out=scratch[0]) if shared is None else shared.in_place_of(second, bias, scratch).sqrt_()
    )
    return torch.div(first, divisor.add_(eps), out=divisor)
