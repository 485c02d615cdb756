"""Under overlap, a worker's own packet stands in for the workers' mean while the next gradient is computed.

A gradient that knows nothing of the last step makes training oscillate. Between steps the packet is out again, so that
all workers hold the same weights.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_demo.compression.layout import Layout
from lightning_demo.sync.params import Group, Param, ParamSet, tensors_of
from lightning_demo.torch_patches import unseen_by_autograd

Changes = Mapping[int, Sequence[Tensor]]  # by parameter: places in this rank's flattened weights, and what they lose


def decode(layout: Layout, body: Tensor, factor: float) -> Changes:
    """For a packet that has no transform."""
    if not layout.slots:
        return {}
    changes = {}
    sections = body[: layout.body_bytes].split([each.tiles * each.codec.tile_bytes for each in layout.buckets])
    for bucket, data in zip(layout.buckets, sections, strict=True):
        counts = [slot.tiling.tiles for slot in bucket.slots]
        positions, values = bucket.codec.decode(data.view(bucket.tiles, -1))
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
    def __init__(self) -> None:
        self.changes: Changes | None = None  # while a packet is in flight
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}  # the values before and after

    @property
    def is_in(self) -> bool:
        return bool(self._replaced)

    def put_in(self, groups: Sequence[Group]) -> None:
        if self.changes is None or self.is_in:
            return
        # The script may have begun its pass by calling a part of the model.
        with torch.inference_mode(False), torch.no_grad(), unseen_by_autograd(tensors_of(groups)):
            for param in ParamSet(groups).all:
                if param.index in self.changes:
                    flat, values = self.changes[param.index]
                    weights, places = _places(param, flat)
                    before = weights[places]
                    weights.index_put_(places, -values.to(weights), accumulate=True)
                    self._replaced[param.index] = before, weights[places]

    def take_out(self, groups: Sequence[Group]) -> None:
        """What the script has written in the meantime stays."""
        if self.changes is None or not self.is_in:
            return
        with torch.inference_mode(False), torch.no_grad():
            for param in ParamSet(groups).all:
                if param.index in self._replaced:
                    weights, places = _places(param, self.changes[param.index][0])
                    now, (before, after) = weights[places], (each.to(weights) for each in self._replaced[param.index])
                    weights.index_put_(places, before.where(now == after, now))
        self._replaced = {}

    def end(self, groups: Sequence[Group]) -> None:
        self.take_out(groups)
        self.changes = None


def _places(param: Param, flat: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    weights, flat = param.weights, flat.to(param.weights.device)
    if weights.is_contiguous():
        return weights.view(-1), (flat,)
    return weights, torch.unravel_index(flat, weights.shape)
