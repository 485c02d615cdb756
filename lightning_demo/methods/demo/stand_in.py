"""Under overlap, a worker's own packet stands in for the workers' mean while the next gradient is computed.

A gradient that knows nothing of the last step makes training oscillate. Between steps the packet is out again, so that
all workers hold the same weights.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_demo.compression.layout import Layout
from lightning_demo.sync.params import Param

Changes = Mapping[int, Sequence[Tensor]]  # by parameter: places in this rank's flattened weights, and what they lose


def decode(layout: Layout, body: Tensor, factor: float) -> Changes:
    """For a packet that has no transform."""
    if not layout.slots:
        return {}
    changes, sections = (
        {},
        body[: layout.body_bytes].split([each.tiles * each.codec.tile_bytes for each in layout.buckets]),
    )
    for bucket, data in zip(layout.buckets, sections, strict=True):
        counts, (positions, values) = (
            [s.tiling.tiles for s in bucket.slots],
            bucket.codec.decode(data.view(bucket.tiles, -1)),
        )
        for slot, where, what in zip(bucket.slots, positions.split(counts), values.split(counts), strict=True):
            tiling, tiles = slot.tiling, torch.arange(len(where), device=where.device).unsqueeze(1)
            rows = tiles // tiling.tiles_per_band * tiling.height + where // tiling.width
            cols = tiles % tiling.tiles_per_band * tiling.width + where % tiling.width
            is_inside = (rows < tiling.rows) & (cols < tiling.cols)
            changes[slot.index] = [
                ((rows * tiling.cols + cols) * is_inside).flatten(),
                (factor * what * is_inside).flatten(),
            ]
    return changes


class StandIn:
    def __init__(self, changes: Changes) -> None:
        self.changes = changes
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}  # the values before and after

    @property
    def is_in(self) -> bool:
        return bool(self._replaced)

    def put_in(self, params: Sequence[Param]) -> None:
        for param in params:
            if param.index in self.changes:
                weights, places = self._places(param)
                before = weights[places]
                weights.index_put_(places, -self.changes[param.index][1].to(weights), accumulate=True)
                self._replaced[param.index] = before, weights[places]

    def take_out(self, params: Sequence[Param]) -> None:
        """What the script has written in the meantime stays."""
        for param in params:
            if param.index in self._replaced:
                weights, places = self._places(param)
                now, (before, after) = weights[places], (each.to(weights) for each in self._replaced[param.index])
                weights.index_put_(places, before.where(now == after, now))
        self._replaced = {}

    def _places(self, param: Param) -> tuple[Tensor, tuple[Tensor, ...]]:
        weights, flat = param.weights, self.changes[param.index][0].to(param.weights.device)
        if weights.is_contiguous():
            return weights.view(-1), (flat,)
        return weights, torch.unravel_index(flat, weights.shape)
