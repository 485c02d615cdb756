"""The second half of a step: from all workers' packets to new weights.

Every rank must get the same bits from the same packets, so sums run in rank order and nothing here may depend
on local state.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_demo.compression.transforms import Basis
from lightning_demo.optim import muon
from lightning_demo.optim.demo.layout import Bucket, Layout, Piece, Slot
from lightning_demo.optim.demo.rules import LEAST_RMS, Rule

_WORKERS_AT_ONCE = 4  # decoding takes scratch space for each


def soft_sign_(tiles: Tensor) -> Tensor:
    """Each tile over its RMS, clamped to [-1, 1]. As bounded as a sign, which would add five times the noise."""
    norms = torch.linalg.vector_norm(tiles, dim=(-2, -1), keepdim=True)
    rms = norms.mul_(tiles.shape[-2:].numel() ** -0.5).clamp_(min=LEAST_RMS)
    return tiles.mul_(rms.reciprocal_()).clamp_(-1, 1)


class Updater:
    """Lives for one step."""

    def __init__(
        self, layout: Layout, rule: Rule, rates: Sequence[Sequence[float]], basis: Callable[[Bucket], Basis]
    ) -> None:
        self._layout, self._rule, self._basis = layout, rule, basis
        self._rates = dict(zip(layout.slots, rates, strict=True))
        self._work, self._spare = layout.new_scratch()
        self._matrix: Tensor | None = None  # Muon needs a parameter whole, and it may span several slabs

    def apply(self, bodies: Tensor) -> None:
        for bucket, slab, data in self._layout.sections(bodies):
            pieces = [piece for piece in slab.pieces if any(self._rates[piece.slot])]
            if not pieces:
                continue
            tiles = self._basis(bucket).inverse_(self._sum(bucket, data), self._spare)
            is_muon = self._rule.update == "muon" and bucket.height > 1
            if self._rule.update == "adam":
                soft_sign_(tiles)
            elif not is_muon and self._rule.update != "identity":
                tiles.sign_()
            for piece in pieces:
                rows = piece.slot.tiling.join(tiles[piece.tiles], piece.rows.stop - piece.rows.start, self._spare)
                if is_muon:
                    self._collect_for_muon(piece, rows)
                else:
                    self._step(piece.slot, piece.rows, rows)

    def _sum(self, bucket: Bucket, data: Tensor) -> Tensor:
        tiles = data.shape[1]
        total = self._work[: tiles * bucket.codec.size].view(tiles, -1).zero_()
        for some in data.split(_WORKERS_AT_ONCE):
            positions, values = bucket.codec.decode(some.flatten(0, 1))
            # One worker at a time: where its positions repeat its values do too, so their order cannot matter.
            for where, what in zip(positions.split(tiles), values.split(tiles), strict=True):
                total.scatter_add_(1, where, what)
        return total.view(tiles, bucket.height, bucket.width)

    def _collect_for_muon(self, piece: Piece, rows: Tensor) -> None:
        slot, tiling = piece.slot, piece.slot.tiling
        if self._matrix is None:
            self._matrix = rows.new_empty(tiling.rows, tiling.cols, dtype=muon.dtype_on(rows.device))
        self._matrix[piece.rows] = rows
        if piece.is_last:
            self._step(slot, slice(None), muon.orthogonalize_(self._matrix, self._layout.slab_size))
            self._matrix = None

    def _step(self, slot: Slot, rows: slice, direction: Tensor) -> None:
        step_size, decay = self._rates[slot]
        weights = slot.tiling.by_rows(slot.param)
        part = weights[rows]
        if decay:
            part.mul_(1 - decay)
        part.add_(direction.view(part.shape), alpha=-step_size)
        if weights.data_ptr() != slot.param.data_ptr():  # by_rows had to copy
            slot.param.copy_(weights.reshape(slot.param.shape))
