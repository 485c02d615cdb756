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
    row_factors: Tensor | None = None  # on the result: see :func:`row_factors`

    @classmethod
    def of(cls, packed: Tensor, cols: int, row_factors: Tensor | None = None) -> "SharedMoment":
        limits, of_cols, of_rows = packed.split([2, cols, len(packed) - 2 - cols])
        return cls(limits, of_cols, of_rows, row_factors)

    def part(self, rows: slice) -> "SharedMoment":
        factors = None if self.row_factors is None else self.row_factors[rows]
        return self._replace(rows=self.rows[rows], row_factors=factors)

    def addresses(self) -> list[int]:
        return [0 if part is None else part.data_ptr() for part in self]

    def in_place_of(self, own: Tensor, bias: float, scratch: Tensor) -> Tensor:
        """``own`` is too small by the factor ``bias``, and so is the result.

        ``scratch`` stacks three matrices like ``own``, of which the first is returned.
        """
        shared, least, most = scratch
        torch.outer(self.rows * bias, self.cols, out=shared)
        shared.clamp_(torch.mul(own, self.limits[0], out=least), torch.mul(own, self.limits[1], out=most))
        return shared if self.row_factors is None else shared.mul_(self.row_factors.unsqueeze(1))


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


def signed_row_sizes(matrix: Tensor, step: int) -> Tensor:
    """Each row's root mean square, with the sign of one of its elements, another at each step.

    The workers' mean of these keeps its size only where their rows point the same way.

    >>> signed_row_sizes(torch.tensor([[1.0, -7.0], [2.0, 2.0]]), step=1)
    tensor([-5.,  2.])
    """
    rows, cols = matrix.shape
    chosen = (torch.arange(rows, device=matrix.device) + step) % cols
    return matrix.square().mean(dim=1).sqrt() * matrix.gather(1, chosen.unsqueeze(1)).squeeze(1).sign()


def row_factors(firsts: Tensor, seconds: Tensor, gains: Tensor) -> Tensor:
    """What takes the gain off the rows whose gradient is steady and the same on all workers, as a rare token's is.

    The gain makes up for noise that those rows do not have. Under DDP, Adam's steps for them would be no longer than
    the learning rate. ``firsts`` is the workers' mean of the first moment's :func:`signed_row_sizes`, and ``seconds``
    that of the second moment's row means.

    >>> row_factors(firsts=torch.tensor([0.1, 1.5, -3.0]), seconds=torch.tensor(9.0), gains=torch.tensor(4.0))
    tensor([ 1.,  4., 16.])
    """
    return (gains.square() * (firsts.square() / seconds.clamp(min=TINY)).clamp(max=1)).clamp(min=1)


def _relative(means: Tensor) -> Tensor:
    return means / means.mean().clamp(min=TINY)
