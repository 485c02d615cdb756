"""The tile compressor in plain torch: from gradients to a packet, and from all workers' packets to new weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import groupby
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.layout import Bucket, Buffers, Layout, Piece, Slot
from lightning_demo.compression.selection import largest, to_pulses
from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.ops import muon, reductions
from lightning_demo.ops.damping import damp_top_direction_

_WORKERS_AT_ONCE, _TILES_AT_ONCE = 4, 1024  # whichever is more; decoding takes scratch space for each


class Conditioning(NamedTuple):
    """What is done to a gradient before it joins the momentum."""

    maximize: bool = False
    l2: float = 0.0
    beta2: float = 0.99
    eps: float = 1e-8
    scale: float = 1.0  # a factor on a normalized gradient
    corrects_bias: bool = True

    def corrections(self, count: int) -> tuple[float, float]:
        """After ``count`` gradients: the floor under the second moment, and ``scale`` times the bias correction."""
        correction = 1 - self.beta2**count if self.corrects_bias else 1.0
        return max(self.eps**2 * correction, torch.finfo(torch.float32).tiny), self.scale * sqrt(correction)


class GradInput(NamedTuple):
    """What one slot adds to its momentum."""

    gradient: Tensor  # dense, with the slot's shape, and any floating dtype and strides
    conditioning: Conditioning = Conditioning()
    number: int = 1  # of the gradients that this worker has had for the slot, this one included


GradInputs = Sequence[GradInput | None]


class TileCompressor:
    """``inputs`` and ``rates`` follow the layout's slots, and tensors are on its device.

    This class reads ``proceed`` and ``rates`` on the host. Its subclass in ``kernels`` never does.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.settings = layout, layout.settings

    def all_finite(self, inputs: GradInputs) -> Tensor:
        """A boolean: whether the sum of the gradients' squares is finite in fp32."""
        return reductions.norm([each.gradient for each in inputs if each], self.layout.device).isfinite()

    def compress(self, body: Tensor, buffers: Buffers, inputs: GradInputs, proceed: Tensor, step: int) -> None:
        """Add the gradients to the state, and move its largest coefficients into the zeroed body of a packet.

        A slot with no input keeps its state, and its bytes stay zero. So do all, unless ``proceed`` is true.
        """
        if not proceed:
            return
        settings = self.settings
        with self._working(step) as (basis_of, work, spare):
            for bucket, at, tiles, first, out in self._cut(inputs, body, work, spare):
                basis, momentum, gain = basis_of(bucket), buffers[bucket, "momentum"][at], 1.0

                if settings.normalizes:
                    beta2, (floor, gain) = first.conditioning.beta2, first.conditioning.corrections(first.number)
                    moment, scratch = buffers[bucket, settings.moment][at], spare[: tiles.numel()].view_as(tiles)
                    if bucket.is_orthogonalized:
                        _orthogonalize_(tiles, moment, beta2, scratch)
                    else:
                        _normalize_(tiles, moment, beta2, floor, scratch)

                # M <- beta M + G. With a fixed basis T, the momentum is kept as its coefficients T M.
                if settings.transform == "random":
                    momentum.mul_(settings.beta).add_(tiles, alpha=gain)
                    coefficients = basis.forward_(tiles.copy_(momentum), spare).flatten(1)
                else:
                    basis.accumulate_(momentum, settings.beta, tiles, gain, spare)
                    coefficients = momentum.flatten(1)

                # Q = topk(T M)
                positions = largest(coefficients, bucket.codec.k, spare)
                sent = coefficients.gather(1, positions)
                if settings.value_bits == 1:
                    positions, sent = to_pulses(positions, sent)
                bucket.codec.encode(positions, sent, out)

                # M <- M - alpha T^-1 Q
                self._add_sent_(momentum, positions, sent, -settings.alpha, basis, tiles, spare)

    def update(self, bodies: Tensor, rates: Tensor, step: int) -> None:
        """Apply the workers' packets, a row each. All ranks get the same bits, as nothing here reads their state.

        ``rates`` is fp32, with a row of (step size, decay) for each slot. With two zeros, a slot is not touched.
        """
        phi, rates_of = self.settings.phi, dict(zip(self.layout.slots, rates.tolist(), strict=True))
        with self._working(step) as (basis_of, work, spare):
            for bucket, slab, data in self.layout.sections(bodies):
                if not (pieces := [piece for piece in slab.pieces if any(rates_of[piece.slot])]):
                    continue
                # D = phi(T^-1 (the sum of the workers' Q))
                tiles = basis_of(bucket).inverse_(_sum_packets(bucket, data, work), spare)
                is_muon = phi == "muon" and bucket.height > 1
                if phi == "clamp":
                    rms = tiles.square().mean(dim=(1, 2), keepdim=True).sqrt_()
                    tiles.div_(rms.clamp_(min=0.1)).clamp_(-1, 1)
                elif phi != "identity" and not is_muon:
                    tiles.sign_()

                for piece in pieces:
                    rows, tiling = piece.rows, piece.slot.tiling
                    if not is_muon and _descend_by_tiles_(piece, tiles[piece.tiles], *rates_of[piece.slot]):
                        continue
                    direction = tiling.join(tiles[piece.tiles], rows.stop - rows.start, spare)
                    if is_muon:  # it needs a matrix whole, which may span several slabs
                        if rows.start == 0:
                            matrix = direction.new_empty(tiling.rows, tiling.cols, dtype=muon.dtype_on(tiles.device))
                        matrix[rows] = direction
                        if rows.stop < tiling.rows:
                            continue
                        rows, direction = slice(None), muon.orthogonalize_(matrix, self.layout.slab_size)
                    # X <- (1 - decay) X - step size * D
                    _descend_(piece.slot, rows, direction, *rates_of[piece.slot])

    def put_back(self, body: Tensor, buffers: Buffers, step: int) -> None:
        """Return to the momentum what :meth:`compress` took out for a packet that did not arrive."""
        with self._working(step) as (basis_of, work, spare):
            for bucket, slab, data in self.layout.sections(body):
                momentum = buffers[bucket, "momentum"].narrow(0, slab.first_tile, slab.tiles)
                tiles = work[: momentum.numel()].view_as(momentum)
                self._add_sent_(
                    momentum, *bucket.codec.decode(data), self.settings.alpha, basis_of(bucket), tiles, spare
                )

    @contextmanager
    def _working(self, step: int) -> Iterator[tuple[Callable[[Bucket], Basis], Tensor, Tensor]]:
        """Each bucket's basis for this step, and scratch space."""
        transform, device = self.settings.transform, self.layout.device
        # The precision is global, and an owner of tiles sums them in a thread beside the script's forward pass.
        multiplies = transform != "identity" or self.settings.normalizes or self.settings.phi == "muon"
        with exact_matmul(device) if multiplies else nullcontext():
            yield cache(lambda b: Basis.of(transform, b.height, b.width, step, device)), *self.layout.new_scratch()

    def _cut(
        self, inputs: GradInputs, body: Tensor, work: Tensor, spare: Tensor
    ) -> Iterator[tuple[Bucket, slice, Tensor, GradInput, Tensor]]:
        """Runs of gradients' tiles that are conditioned alike: their place in the bucket, an input, and their bytes."""
        input_of = dict(zip(self.layout.slots, inputs, strict=True))

        def conditioning(piece: Piece) -> tuple[object, ...]:
            return (input_of[piece.slot] or ())[1:]

        for bucket, slab, data in self.layout.sections(body):
            tiles = work[: slab.tiles * bucket.codec.size].view(-1, bucket.height, bucket.width)
            for _, run in groupby(slab.pieces, key=conditioning):
                pieces = list(run)
                for piece in pieces:
                    if each := input_of[piece.slot]:
                        tiling, (maximize, l2, *_) = piece.slot.tiling, each.conditioning
                        if piece.rows.start == 0:  # this may copy, so a gradient that spans slabs does it once
                            gradient = tiling.by_rows(each.gradient)
                        rows = -gradient[piece.rows] if maximize else gradient[piece.rows]
                        if l2:
                            rows = rows.float().add(tiling.by_rows(piece.slot.tensor)[piece.rows], alpha=l2)
                        tiling.cut(rows, tiles[piece.tiles], spare)
                if each:
                    start, stop = pieces[0].tiles.start, pieces[-1].tiles.stop
                    at = slice(slab.first_tile + start, slab.first_tile + stop)
                    yield bucket, at, tiles[start:stop], each, data[start:stop]

    def _add_sent_(
        self,
        momentum: Tensor,
        positions: Tensor,
        sent: Tensor,
        factor: float,
        basis: Basis,
        tiles: Tensor,
        spare: Tensor,
    ) -> None:
        if self.settings.transform == "random":
            tiles.flatten(1).zero_().scatter_add_(1, positions, sent)
            momentum.add_(basis.inverse_(tiles, spare), alpha=factor)
        else:
            momentum.flatten(1).scatter_add_(1, positions, sent * factor)


def _normalize_(tiles: Tensor, second_moment: Tensor, beta2: float, floor: float, scratch: Tensor) -> None:
    """V <- beta2 V + (1 - beta2) G^2, and G <- damp(G / sqrt(V))"""
    second_moment.lerp_(torch.square(tiles, out=scratch), 1 - beta2)
    tiles.mul_(torch.add(second_moment, floor, out=scratch).rsqrt_())
    if tiles.shape[1] > 1:
        damp_top_direction_(tiles, scratch)


def _orthogonalize_(tiles: Tensor, first_moment: Tensor, beta: float, scratch: Tensor) -> None:
    """U <- beta U + (1 - beta) G, and G <- orthogonalize(U), with an RMS of 1 where G is not 0, and 0 elsewhere."""
    has_gradient = torch.ne(tiles, 0, out=scratch)
    torch.mul(muon.orthogonalize_tiles(first_moment.lerp_(tiles, 1 - beta)), has_gradient, out=tiles)
    squares = torch.linalg.vector_norm(tiles, dim=(1, 2), keepdim=True).square_().clamp_(min=muon.LEAST_SQUARE)
    tiles.mul_(has_gradient.sum(dim=(1, 2), keepdim=True).div_(squares).sqrt_())


def _sum_packets(bucket: Bucket, data: Tensor, work: Tensor) -> Tensor:
    tiles = data.shape[1]
    total = work[: tiles * bucket.codec.size].view(tiles, -1).zero_()
    for some in data.split(max(_WORKERS_AT_ONCE, _TILES_AT_ONCE // tiles)):
        positions, values = bucket.codec.decode(some.transpose(0, 1).flatten(0, 1))
        # The workers add up in rank order: a CPU adds along a row in order, and a GPU gets one worker at a time.
        # Where a worker's positions repeat its values do too, so their order is moot.
        at_once = len(some) * bucket.codec.k if total.is_cpu else bucket.codec.k
        for where, what in zip(*(each.view(tiles, -1).split(at_once, 1) for each in (positions, values)), strict=True):
            total.scatter_add_(1, where, what)
    return total.view(tiles, bucket.height, bucket.width)


def _descend_by_tiles_(piece: Piece, tiles: Tensor, step_size: float, decay: float) -> bool:
    """Spares joining the tiles, if they have no padding. Returns whether it could."""
    if not piece.slot.tensor.is_contiguous():
        return False
    tiling = piece.slot.tiling
    part = piece.slot.tensor.view(tiling.rows, tiling.cols)[piece.rows]
    if fits := part.numel() == tiles.numel():
        (part.mul_(1 - decay) if decay else part).view(-1, tiling.height, tiling.tiles_per_band, tiling.width).add_(
            tiles.view(-1, tiling.tiles_per_band, tiling.height, tiling.width).transpose(1, 2), alpha=-step_size
        )
    return fits


def _descend_(slot: Slot, rows: slice, direction: Tensor, step_size: float, decay: float) -> None:
    weights = slot.tiling.by_rows(slot.tensor)
    part = weights[rows]
    if decay:
        part.mul_(1 - decay)
    part.add_(direction.view(part.shape), alpha=-step_size)
    is_view = slot.tensor.is_contiguous() or 0 != weights.data_ptr() == slot.tensor.data_ptr()
    if not is_view:  # by_rows had to copy
        slot.tensor.copy_(weights.reshape(slot.tensor.shape))
