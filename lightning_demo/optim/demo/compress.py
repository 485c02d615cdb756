"""The first half of a step: from this worker's gradients to its packet."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.quantization import to_pulses
from lightning_demo.compression.selection import largest
from lightning_demo.compression.transforms import Basis
from lightning_demo.optim.demo.layout import Bucket, Layout, Piece
from lightning_demo.optim.demo.rules import Conditioning, Rule
from lightning_demo.optim.demo.state import Buffers


class Recipe(NamedTuple):
    """What one slot adds to its momentum."""

    gradient: Tensor  # dense, with the slot's shape, and any floating dtype and strides
    conditioning: Conditioning
    number: int  # of the gradients that this worker has had for it, this one included


class Compressor:
    """Lives for one step.

    With a fixed basis the momentum is kept as coefficients, so that taking out what was sent is a scatter.
    """

    def __init__(self, layout: Layout, rule: Rule, buffers: Buffers, basis: Callable[[Bucket], Basis]) -> None:
        self._layout, self._rule, self._buffers, self._basis = layout, rule, buffers, basis
        self._work, self._spare = layout.new_scratch()
        self._gradient = self._work  # of the parameter at hand, which may span several slabs

    def fill(self, body: Tensor, recipes: Sequence[Recipe | None]) -> None:
        recipe_of = dict(zip(self._layout.slots, recipes, strict=True))

        def treatment(piece: Piece) -> tuple[Conditioning, int] | None:
            recipe = recipe_of[piece.slot]
            return recipe and (recipe.conditioning, recipe.number)

        for bucket, slab, data in self._layout.sections(body):
            tiles = self._work[: slab.tiles * bucket.codec.size].view(-1, bucket.height, bucket.width)
            for _, run in groupby(slab.pieces, key=treatment):
                pieces = list(run)
                for piece in pieces:
                    if recipe := recipe_of[piece.slot]:
                        self._load(piece, recipe, tiles[piece.tiles])
                if recipe:
                    start, stop = pieces[0].tiles.start, pieces[-1].tiles.stop
                    in_bucket = slice(slab.first_tile + start, slab.first_tile + stop)
                    self._compress(bucket, in_bucket, tiles[start:stop], recipe, data[start:stop])

    def _load(self, piece: Piece, recipe: Recipe, out: Tensor) -> None:
        param, tiling, conditioning = piece.slot.param, piece.slot.tiling, recipe.conditioning
        if piece.is_first:
            self._gradient = tiling.by_rows(recipe.gradient)
        rows = self._gradient[piece.rows]
        if conditioning.maximize:
            rows = -rows
        if conditioning.l2:
            rows = rows.float().add(tiling.by_rows(param)[piece.rows], alpha=conditioning.l2)
        tiling.cut(rows, out, self._spare)

    def _compress(self, bucket: Bucket, at: slice, tiles: Tensor, recipe: Recipe, out: Tensor) -> None:
        rule, basis = self._rule, self._basis(bucket)
        gain = 1.0
        if rule.has_second_moment:
            gain = self._normalize_(tiles, self._buffers.of(bucket, "second_moment")[at], recipe)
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

    def _normalize_(self, tiles: Tensor, second_moment: Tensor, recipe: Recipe) -> float:
        """Divide by the running RMS. Returns its bias correction, which the caller applies for free."""
        beta2 = recipe.conditioning.beta2
        second_moment.mul_(beta2).addcmul_(tiles, tiles, value=1 - beta2)
        correction = 1 - beta2**recipe.number
        floor = max(recipe.conditioning.eps**2 * correction, torch.finfo(torch.float32).tiny)
        tiles.mul_(torch.add(second_moment, floor, out=self._spare[: tiles.numel()].view_as(tiles)).rsqrt_())
        return sqrt(correction)
