"""The norm of the workers' mean gradient, which no worker holds."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.sync import small_means

# Primes. The norm's error is about one over the square root of twice the width.
_NARROW, _WIDE, _MANY_ELEMENTS = 127, 1021, 1 << 20
_SMOOTHING, _MOST_GROWTH = 0.9, 2.0  # of the usual norm, in a step
_TINY = 1e-30


class Measurement(NamedTuple):
    """Tensors of one number, with the same bits on every rank."""

    norm: Tensor  # of the mean gradient, in which one that is not finite counts as zero
    shrinkage: Tensor  # that norm over the root mean square of the workers' own
    is_finite: Tensor  # on all workers
    is_wanted: Tensor  # by any worker


def sketch_width(elements: int) -> int:
    return _NARROW if elements < _MANY_ELEMENTS else _WIDE


def measure(sketch: Tensor, own_norm: Tensor, is_wanted: bool, topology: Topology, traffic: Traffic) -> Measurement:
    """Collective. The sketches give only the shrinkage, so the result is exact where the workers agree."""
    squares = torch.stack([sketch.square().sum(), own_norm.float().square()])
    is_not_finite = ~(squares.max() < inf)  # a NaN too
    terms = torch.cat([sketch, squares]).masked_fill_(is_not_finite, 0)
    flags = [is_not_finite.float().view(1), terms.new_full((1,), is_wanted)]
    means = small_means.mean(torch.cat([terms, *flags]), topology, traffic)
    sketch_square, own_square, not_finite, wanted = means[-4:]
    shrinkage = (means[:-4].square().sum() / sketch_square.clamp(min=_TINY)).sqrt().clamp(max=1)
    return Measurement(shrinkage * own_square.sqrt(), shrinkage, not_finite == 0, wanted > 0)


class Estimator:
    """Stands in for a measurement at a step in which the workers exchange nothing.

    A gradient of the usual size shrinks in the mean as it last did. What exceeds that size is taken to be this worker's
    alone, so the mean has one part in ``workers`` of it.
    """

    def __init__(self, saved: Sequence[float] = (1.0, 0.0)) -> None:
        self._shrinkage, self._usual = (torch.tensor(each, dtype=torch.float32, device="cpu") for each in saved)

    def observe(self, own_norm: Tensor, measurement: Measurement | None) -> None:
        own, usual = own_norm.float(), self._usual.to(own_norm.device)
        followed = usual.lerp(own.minimum(_MOST_GROWTH * usual), 1 - _SMOOTHING).where(usual > 0, own)
        self._usual = followed.where(own < inf, usual)
        if measurement is not None:
            self._shrinkage = measurement.shrinkage.where(measurement.norm > 0, self._shrinkage)

    def estimate(self, own_norm: Tensor, workers: int) -> Tensor:
        own = own_norm.float()
        usual = own.minimum(self._usual)
        return (self._shrinkage * usual).hypot((own.square() - usual.square()).sqrt() / workers)

    def state_dict(self) -> list[float]:
        return [float(self._shrinkage), float(self._usual)]
