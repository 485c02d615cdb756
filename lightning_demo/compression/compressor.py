"""The tile compressor in plain torch: from gradients to a packet, and from all workers' packets to new weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import groupby
from math import inf, sqrt

import torch
from torch import Tensor

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.inputs import (
    Conditioning,
    GradInput,
    GradInputs,
    Received,
    adams_direction,
    conditioned,
    take_in_,
)
from lightning_demo.compression.layout import Bucket, Buffers, Layout, Piece, Slot
from lightning_demo.compression.selection import largest, to_pulses
from lightning_demo.compression.transforms import Basis, exact_matmul, signs
from lightning_demo.ops import muon, reductions

_WORKERS_AT_ONCE, _TILES_AT_ONCE = 4, 1024  # whichever is more; decoding takes scratch space for each
ROUNDING = 1e-5  # a smaller relative change of a signature is no write

Changes = Mapping[int, Sequence[Tensor]]  # by a slot's index: places in its flattened tensor, and what they lose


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
        """Add the inputs to the buffer, and move its largest coefficients into the zeroed body of a packet.

        A slot with no input keeps its state, and its bytes stay zero. So do all, unless ``proceed`` is true.
        """
        if not proceed:
            return
        settings = self.settings
        with self._working(step) as (basis_of, work, spare):
            for bucket, at, tiles, how, out in self._cut(inputs, body, work, spare):
                basis, momentum = basis_of(bucket), buffers[bucket, "momentum"][at]

                # E <- beta E + U. With a fixed basis T, the buffer is kept as its coefficients T E.
                if settings.transform != "random":
                    basis.forward_(tiles, spare)
                (momentum if settings.beta == 1 else momentum.mul_(settings.beta)).add_(tiles, alpha=how.scale)

                # Q = topk(T (E + lead U))
                wanted = _with_lead_(tiles, momentum, how) if how.lead else momentum
                if settings.transform == "random":
                    wanted = basis.forward_(tiles.copy_(wanted), spare)
                positions, sent = _encode_largest(wanted.flatten(1), bucket.codec, out, spare)

                # E <- E - alpha T^-1 Q
                self._add_sent_(momentum, positions, sent, -settings.alpha, basis, tiles, spare)

    def relay(self, rows: Tensor, buffers: Buffers, received: Received) -> None:
        """Compress the sum into zeroed bodies, each from what the last has left. The buffer does not change yet."""
        work, spare = self.layout.new_scratch()
        for bucket, data, total, _, _ in self._sums(rows, buffers, received, work, spare):
            for out in data:
                positions, sent = _encode_largest(total, bucket.codec, out, spare)
                total.scatter_add_(1, positions, -sent)

    def settle(self, rows: Tensor, buffers: Buffers, received: Received) -> None:
        """Once the ``rows`` of :meth:`relay` have arrived, keep what they lack of the sum.

        Working the sum out again spares an owner a second copy of its tiles.
        """
        for bucket, data, total, errors, is_applied in self._sums(rows, buffers, received, *self.layout.new_scratch()):
            _add_packets_(total, bucket.codec, data, negated=True)
            if is_applied.is_cpu and is_applied.all():  # several times as fast
                torch.div(total, received.unit, out=errors)
            else:
                torch.where(is_applied, total.div_(received.unit), errors, out=errors)

    def take_in(self, inputs: GradInputs, proceed: Tensor) -> None:
        """Add the gradients to their moments, and send nothing."""
        for slot, each in zip(self.layout.slots, inputs, strict=True):
            if each and each.moments and proceed:
                gradient = conditioned(each.gradient, slot.tensor, each.conditioning)
                take_in_(each.moments, gradient.reshape(each.moments.first.shape), each.conditioning)

    def signatures(self) -> list[Tensor]:
        """For each bucket, a sum with random signs of each row of each tile of the weights."""
        result = self.layout.new_signatures()
        work, spare = self.layout.new_scratch()
        with exact_matmul(self.layout.device):
            for bucket, out in zip(self.layout.buckets, result, strict=True):
                for slab in bucket.slabs:
                    for piece in slab.pieces:
                        _sign(piece, out[slab.first_tile :][piece.tiles], work, spare)
        return result

    def find_writes(
        self, before: list[Tensor], after: list[Tensor], written_at: list[Tensor], step: int, since: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """From two sets of signatures: each tile's squared change, and whether it is the first after step ``since``.

        The lists have a tensor for each bucket. The tiles that have changed get ``step`` in ``written_at``.
        """
        changes, are_first = [], []
        for then, now, last in zip(before, after, written_at, strict=True):
            change = (now - then).square_().sum(dim=1).nan_to_num_(torch.inf)
            changes.append(change.masked_fill_(change < ROUNDING**2 * now.square().sum(dim=1), 0))
            are_first.append((change > 0) & (last <= since))
            last.masked_fill_(change > 0, step)
        return changes, are_first

    def drop_overwritten(self, buffers: Buffers, changes: list[Tensor], always: list[Tensor]) -> list[Tensor]:
        """Empty the tiles whose weights were changed by more than the buffer holds, or at all if ``always`` says so.

        The lists have a tensor for each bucket, with an element for each tile. ``changes`` are squared norms. Returns
        which tiles were emptied.
        """
        result = []
        for bucket, change, is_forced in zip(self.layout.buckets, changes, always, strict=True):
            is_dropped = change > 0
            result.append(is_dropped)
            if is_dropped.any():
                momentum = buffers[bucket, "momentum"]
                is_dropped &= is_forced | (change > torch.linalg.vector_norm(momentum, dim=(1, 2)).square())
                momentum.masked_fill_(is_dropped.view(-1, 1, 1), 0)
        return result

    def update(self, bodies: Tensor, rates: Tensor, step: int) -> None:
        """Apply the workers' packets, a row each. All ranks get the same bits, as nothing here reads their state.

        ``rates`` is fp32, with a row of (step size, decay) for each slot. With two zeros, a slot is not touched.
        """
        phi, rates_of = self.settings.phi, dict(zip(self.layout.slots, rates.tolist(), strict=True))
        with self._working(step) as (basis_of, work, spare):
            for bucket, slab, data in self.layout.sections(bodies):
                pieces = [piece for piece in slab.pieces if any(rates_of[piece.slot])]
                if not pieces:
                    continue
                # D = phi(T^-1 (the sum of the workers' Q))
                tiles = basis_of(bucket).inverse_(_sum_packets(bucket, data, work), spare)
                is_muon = phi == "muon" and bucket.height > 1
                if phi != "identity" and not is_muon:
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

    def update_and_sign(self, bodies: Tensor, rates: Tensor, step: int) -> list[Tensor]:
        """:meth:`update`, and then the :meth:`signatures`. The kernels read the weights only once."""
        self.update(bodies, rates, step)
        return self.signatures()

    def changes(self, body: Tensor, factor: float) -> Changes:
        """A packet that has no transform, times ``factor``. What lies in a tile's padding becomes a zero at place 0."""
        buckets, changes = self.layout.buckets, {}
        sections = body[: self.layout.body_bytes].split([each.tiles * each.codec.tile_bytes for each in buckets])
        for bucket, data in zip(buckets, sections, strict=True):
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
    ) -> Iterator[tuple[Bucket, slice, Tensor, Conditioning, Tensor]]:
        """Runs of tiles that are conditioned alike: their place in the bucket, U over its scale, and their bytes."""
        input_of = dict(zip(self.layout.slots, inputs, strict=True))
        for_adam = work.new_empty(3 * self.layout.largest_piece * any(each and each.moments for each in inputs))

        def conditioning(piece: Piece) -> tuple[object, ...]:
            return (input_of[piece.slot] or ())[1:3]

        for bucket, slab, data in self.layout.sections(body):
            tiles = work[: slab.tiles * bucket.codec.size].view(-1, bucket.height, bucket.width)
            for _, run in groupby(slab.pieces, key=conditioning):
                pieces = list(run)
                for piece in pieces:
                    each = input_of[piece.slot]
                    if each:
                        if piece.rows.start == 0:  # this may copy, so a gradient that spans slabs does it once
                            gradient = piece.slot.tiling.by_rows(each.gradient)
                        how = _cut_direction(piece, gradient[piece.rows], each, tiles[piece.tiles], spare, for_adam)
                if each:
                    start, stop = pieces[0].tiles.start, pieces[-1].tiles.stop
                    at = slice(slab.first_tile + start, slab.first_tile + stop)
                    yield bucket, at, tiles[start:stop], how, data[start:stop]

    def _sums(
        self, rows: Tensor, buffers: Buffers, received: Received, work: Tensor, spare: Tensor
    ) -> Iterator[tuple[Bucket, Tensor, Tensor, Tensor, Tensor]]:
        """For each slab: its bucket and its bytes in ``rows``, and with a row a tile, its sum, buffer and flags."""
        flags = dict(zip(self.layout.buckets, received.is_applied, strict=True))
        sections = zip(self.layout.sections(rows), self.layout.sections(received.bodies), strict=True)
        for (bucket, slab, data), (_, _, bodies) in sections:
            at = slice(slab.first_tile, slab.first_tile + slab.tiles)
            errors, is_applied = buffers[bucket, "momentum"][at].flatten(1), flags[bucket][at, None]
            total = torch.mul(errors, is_applied.float() * received.unit, out=work[: errors.numel()].view_as(errors))
            total.add_(_sum_packets(bucket, bodies, spare).flatten(1), alpha=received.weight)
            yield bucket, data, total, errors, is_applied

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


def _cut_direction(
    piece: Piece, rows: Tensor, each: GradInput, out: Tensor, spare: Tensor, for_adam: Tensor
) -> Conditioning:
    """Fill ``out`` with a piece's direction, from its rows of the input. Returns the scale that makes it a step."""
    tiling, how = piece.slot.tiling, each.conditioning
    if each.moments is not None or how.maximize or how.l2:
        rows = conditioned(rows, tiling.by_rows(piece.slot.tensor)[piece.rows] if how.l2 else rows, how)
    if each.moments is None:
        tiling.cut(rows, out, spare)
        return how
    moments, rows = each.moments.part(piece.rows, tiling.cols), rows.reshape(-1, tiling.cols)
    moments = take_in_(moments, rows, how)
    if piece.slot.is_orthogonalized:
        tiling.cut(moments.first, out, spare)
        has_gradient = torch.empty_like(out)
        tiling.cut(rows != 0, has_gradient, spare)
        _orthogonalize_(out, has_gradient)
        return how
    bias, eps, scale = how.corrections(each.number)
    tiling.cut(adams_direction(moments, bias, eps, for_adam), out, spare)
    return how._replace(scale=scale)


def _orthogonalize_(tiles: Tensor, has_gradient: Tensor) -> None:
    """The result has an RMS of 1 where there is a gradient, and is 0 elsewhere."""
    torch.mul(muon.orthogonalize_tiles(tiles), has_gradient, out=tiles)
    squares = torch.linalg.vector_norm(tiles, dim=(1, 2), keepdim=True).square_().clamp_(min=muon.LEAST_SQUARE)
    tiles.mul_(has_gradient.sum(dim=(1, 2), keepdim=True).div_(squares).sqrt_())


def _with_lead_(directions: Tensor, momentum: Tensor, how: Conditioning) -> Tensor:
    if how.lead_limit == inf:
        return torch.add(momentum, directions, alpha=how.lead * how.scale, out=directions)
    limits = torch.linalg.vector_norm(momentum, dim=(1, 2), keepdim=True) * (how.lead_limit / sqrt(momentum[0].numel()))
    return directions.mul_(how.lead * how.scale).clamp_(-limits, limits).add_(momentum)


def _sign(piece: Piece, out: Tensor, work: Tensor, spare: Tensor) -> None:
    tiling, factors = piece.slot.tiling, signs(piece.slot.tiling.width, out.device)
    rows, size = tiling.by_rows(piece.slot.tensor)[piece.rows], out.numel() * tiling.width
    if rows.numel() == size and rows.dtype == torch.float32 and rows.is_contiguous() and not tiling.is_vector:
        sums = torch.mv(rows.view(-1, tiling.width), factors).view(-1, tiling.height, tiling.tiles_per_band)
        out.view(-1, tiling.tiles_per_band, tiling.height).copy_(sums.mT)
    else:
        tiles = work[:size].view(-1, tiling.height, tiling.width)
        tiling.cut(rows, tiles, spare)
        torch.mv(tiles.flatten(0, 1), factors, out=out.view(-1))


def _encode_largest(coefficients: Tensor, codec: TileCodec, out: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """Each has a row for each tile. Returns the positions and the values that ``out`` stands for."""
    positions = largest(coefficients, codec.k, spare)
    sent = coefficients.gather(1, positions)
    if codec.value_bits == 1:
        positions, sent = to_pulses(positions, sent)
    codec.encode(positions, sent, out)
    return positions, sent


def _sum_packets(bucket: Bucket, data: Tensor, work: Tensor) -> Tensor:
    tiles = data.shape[1]
    total = work[: tiles * bucket.codec.size].view(tiles, -1).zero_()
    _add_packets_(total, bucket.codec, data)
    return total.view(tiles, bucket.height, bucket.width)


def _add_packets_(total: Tensor, codec: TileCodec, data: Tensor, negated: bool = False) -> None:
    tiles = len(total)
    for some in data.split(max(_WORKERS_AT_ONCE, _TILES_AT_ONCE // tiles)):
        positions, values = codec.decode(some.transpose(0, 1).flatten(0, 1))
        if negated:
            values.neg_()
        # The workers add up in rank order: a CPU adds along a row in order, and a GPU gets one worker at a time.
        # Where a worker's positions repeat its values do too, so their order is moot.
        at_once = len(some) * codec.k if total.is_cpu else codec.k
        for where, what in zip(*(each.view(tiles, -1).split(at_once, 1) for each in (positions, values)), strict=True):
            total.scatter_add_(1, where, what)


def _descend_by_tiles_(piece: Piece, tiles: Tensor, step_size: float, decay: float) -> bool:
    """Spares joining the tiles, if they have no padding. Returns whether it could."""
    if not piece.slot.tensor.is_contiguous():
        return False
    tiling = piece.slot.tiling
    part = piece.slot.tensor.view(tiling.rows, tiling.cols)[piece.rows]
    fits = part.numel() == tiles.numel()
    if fits:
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
