"""Dividing a payload among the ranks of a worker, so that each of its bytes crosses the slow link once."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


class NodeShares:
    """Cuts a row of runs, each of ``count`` indivisible units of one ``size``, as evenly as it can be cut.

    >>> shares = NodeShares([(3, 10), (2, 4)], ranks=2)
    >>> shares.cuts, shares.sizes
    ([(0, 2, 3), (0, 0, 2)], [20, 18])
    """

    def __init__(self, runs: Sequence[tuple[int, int]], ranks: int) -> None:
        self.cuts: list[tuple[int, ...]] = []  # for each run: the first unit of each rank, and the end
        self.sizes = [0] * ranks
        total, start = sum(count * size for count, size in runs), 0
        for count, size in runs:
            ideal = ((total * place / ranks - start) / size for place in range(ranks + 1))
            self.cuts.append(tuple(min(max(round(unit), 0), count) for unit in ideal))
            for place, (first, last) in enumerate(pairwise(self.cuts[-1])):
                self.sizes[place] += (last - first) * size
            start += count * size

    def take(self, payload: Tensor, place: int) -> Tensor:
        """One rank's share, padded to the largest."""
        share = payload.split(self.sizes)[place]
        padding = max(self.sizes) - len(share)
        return torch.nn.functional.pad(share, (0, padding)) if padding else share

    def join(self, shares: Tensor) -> Tensor:
        """The whole payload, from every rank's padded share. The dimensions between the first and the last are kept."""
        parts = [share[..., :size] for share, size in zip(shares, self.sizes, strict=True)]
        return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]
