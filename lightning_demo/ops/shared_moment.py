"""A second moment that all workers have in common.

If each worker divides its gradient by numbers of its own, the mean of their steps is not the step of their mean, and
training comes to rest in the wrong place. The workers therefore share the row and column means of their second moments.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-37
SPREAD_FOR_DISTANCE = 6.0  # the logarithm of a spread, for each unit of distance between the own and shared means
MOST_LOWER_SPREAD = 4  # times the workers. The mean of their moments is at least one part in W of any one's


class SharedMoment(NamedTuple):
    """The outer product of ``rows`` and ``cols`` stands for the workers' mean second moment of one matrix.

    It is kept between two multiples of this worker's own, which are the farther apart the more the workers differ. So
    workers that agree take Adam's own steps, and an old value cannot make a step much too long.
    """

    limits: Tensor
    cols: Tensor
    rows: Tensor

    @classmethod
    def of(cls, packed: Tensor, cols: int) -> "SharedMoment":
        return cls(*packed.split([2, cols, len(packed) - 2 - cols]))

    def in_place_of(self, own: Tensor, bias: float, scratch: Tensor) -> Tensor:
        """``own`` is too small by the factor ``bias``, and so is the result.

        ``scratch`` stacks three matrices like ``own``, of which the first is returned.
        """
        shared, least, most = scratch
        torch.outer(self.rows * bias, self.cols, out=shared)
        return shared.clamp_(torch.mul(own, self.limits[0], out=least), torch.mul(own, self.limits[1], out=most))


def marginals(matrix: Tensor) -> Tensor:
    """The means of the columns, and then those of the rows."""
    return torch.cat([matrix.mean(dim=0), matrix.mean(dim=1)])


def rank_one(means: Tensor, cols: int) -> Tensor:
    """
    >>> rank_one(marginals(torch.tensor([[1.0, 2.0], [3.0, 6.0]])), cols=2)
    tensor([[1., 2.],
            [3., 6.]])
    """
    return torch.outer(means[cols:], _relative(means[:cols]))


def packed(own: Tensor, mean: Tensor, cols: int, workers: int) -> Tensor:
    """A :class:`SharedMoment` in one vector, from this worker's :func:`marginals` and the mean of all workers'."""
    distances = (own - mean).abs() / (own + mean).clamp(min=TINY)
    spread = (SPREAD_FOR_DISTANCE * (distances[:cols].mean() + distances[cols:].mean())).exp().view(1)
    return torch.cat([1 / spread.clamp(max=MOST_LOWER_SPREAD * workers), spread, _relative(mean[:cols]), mean[cols:]])


def _relative(means: Tensor) -> Tensor:
    return means / means.mean().clamp(min=TINY)
