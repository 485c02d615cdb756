"""The first half of a step: from this worker's gradients to its packet."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import sqrt

import torch
from torch import Tensor

from lightning_demo.compression.quantization import to_pulses
from lightning_demo.compression.selection import largest
from lightning_demo.compression.transforms import Basis
from lightning_demo.optim.layout import Bucket, Layout, Piece
from lightning_demo.optim.rules import Conditioning, Rule
from lightning_demo.optim.state import Buffers

# A parameter's conditioning and how many gradients it has had, this one included.
Recipe = tuple[Conditioning, int]


class Compressor:
    """Lives for one step.

    With a fixed basis the momentum is kept as coefficients, so that taking out what was sent is a scatter.
    """

    def __init__(self, layout: Layout, rule: Rule, buffers: Buffers, basis: Callable[[Bucket], Basis]) -> None:
        self._layout, self._rule, self._buffers, self._basis = layout, rule, buffers, basis
        self._work, self._spare = layout.new_scratch()
        self._gradient = self._work  # of the parameter at hand, which may span several slabs

    def fill(self, body: Tensor, recipes: Sequence[Recipe | None]) -> Tensor:
        """Write a zeroed packet body, and return whether all that it says is finite.

        ``recipes`` follows the layout's slots. A parameter without one has no gradient: its state rests, and
        its bytes stay zero.
        """
        recipe_of = dict(zip(self._layout.slots, recipes, strict=True))
        total = torch.zeros((), dtype=torch.float32, device=body.device)
        for bucket, slab, data in self._layout.sections(body):
            for recipe, run in groupby(slab.pieces, key=lambda piece: recipe_of[piece.slot]):
                if recipe is None:
                    continue
                pieces = list(run)
                start, stop = pieces[0].tiles.start, pieces[-1].tiles.stop
                tiles = self._work[: slab.tiles * bucket.codec.size].view(-1, bucket.height, bucket.width)
                for piece in pieces:
                    self._load(piece, recipe[0], tiles[piece.tiles])
                in_bucket = slice(slab.first_tile + start, slab.first_tile + stop)
                total += self._compress(bucket, in_bucket, tiles[start:stop], recipe, data[start:stop]).sum()
        return total.isfinite()

    def _load(self, piece: Piece, conditioning: Conditioning, out: Tensor) -> None:
        param, tiling = piece.slot.param, piece.slot.tiling
        if piece.is_first:
            assert param.grad is not None
            self._gradient = tiling.by_rows(param.grad.to_dense())
        rows = self._gradient[piece.rows]
        if conditioning.maximize:
            rows = -rows
        if conditioning.l2:
            rows = rows.float().add(tiling.by_rows(param)[piece.rows], alpha=conditioning.l2)
        tiling.cut(rows, out, self._spare)

    def _compress(self, bucket: Bucket, at: slice, tiles: Tensor, recipe: Recipe, out: Tensor) -> Tensor:
        rule, basis = self._rule, self._basis(bucket)
        gain = 1.0
        if rule.has_second_moment:
            gain = self._normalize_(tiles, self._buffers.of(bucket, "second_moment")[at], *recipe)
        momentum = self._buffers.of(bucket, "momentum")[at]
        basis_is_fixed = rule.options.transform != "random"
        if basis_is_fixed:
            basis.accumulate_(momentum, rule.beta, tiles, gain, self._spare)
            coefficients = momentum.flatten(1)
        else:
            momentum.mul_(rule.beta).add_(tiles, alpha=gain)
            coefficients = basis.forward_(tiles.copy_(momentum), self._spare).flatten(1)

        positions = largest(coefficients, bucket.codec.k, self._spare)
        sent = coefficients.gather(1, positions)
        if rule.options.value_bits == 1:
            positions, sent = to_pulses(positions, sent)
        bucket.codec.encode(positions, sent, out)

        if basis_is_fixed:
            coefficients.scatter_add_(1, positions, sent * -rule.alpha)
        else:
            coefficients.zero_().scatter_add_(1, positions, sent)
            momentum.sub_(basis.inverse_(tiles, self._spare), alpha=rule.alpha)
        return sent

    def _normalize_(self, tiles: Tensor, second_moment: Tensor, conditioning: Conditioning, count: int) -> float:
        """Divide by the running RMS. Returns its bias correction, which the caller applies for free."""
        beta2 = conditioning.beta2
        second_moment.mul_(beta2).addcmul_(tiles, tiles, value=1 - beta2)
        correction = 1 - beta2**count
        floor = max(conditioning.eps**2 * correction, torch.finfo(torch.float32).tiny)
        tiles.mul_(torch.add(second_moment, floor, out=self._spare[: tiles.numel()].view_as(tiles)).rsqrt_())
        return sqrt(correction)
