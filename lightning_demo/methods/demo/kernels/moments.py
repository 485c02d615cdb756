"""Second moments: keeping them, and reducing them to what the workers share."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.direction import load_line
from lightning_demo.compression.kernels.tiles import ABSENT, kind_of, load_tile, locate, store_tile
from lightning_demo.ops import shared_moment

_TINY, _SPREAD_FOR_DISTANCE = tl.constexpr(shared_moment.TINY), tl.constexpr(shared_moment.SPREAD_FOR_DISTANCE)
_FP32 = tl.constexpr(0b11)  # the kinds of tensor
_LINE = tl.constexpr(1024)


@triton.jit
def load_moment(
    matrices: tl.tensor, factored: tl.tensor, slot: tl.tensor, place: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    """A tile of ``SecondMoment.matrix``. ``factored`` has the address of each slot's marginals, or 0."""
    top, left, rows, cols = place
    of_cols = tl.load(factored + slot)
    if of_cols == 0:
        tile = load_tile(matrices, slot, place, spec.gradient_kinds, spec)
    else:
        of_rows = of_cols + 4 * cols
        mean = _mean(tl.where(rows < cols, of_rows, of_cols), tl.minimum(rows, cols))  # both sides have the same
        across = load_line(of_cols, left, cols, spec.block_width) / tl.maximum(mean, _TINY)
        down = load_line(of_rows, top, rows, spec.block_height)
        tile = tl.reshape(down[:, None] * across[None, :], (spec.block_size,))
    return tile


@triton.jit
def squares_kernel(
    owners: tl.tensor, slots: tl.tensor, gradients: tl.tensor, moments: tl.tensor, betas: tl.tensor, spec: tl.constexpr
) -> None:
    """``betas`` has a row of (beta, 1 - beta) for each slot."""
    slot, place = locate(owners, slots, spec)
    if kind_of(moments, slot) == ABSENT:
        return
    gradient = load_tile(gradients, slot, place, spec.gradient_kinds, spec)
    moment = load_tile(moments, slot, place, _FP32, spec)
    store_tile(
        moments, slot, place, moment + tl.load(betas + 2 * slot + 1) * (gradient * gradient - moment), _FP32, spec
    )


@triton.jit
def marginals_kernel(
    owners: tl.tensor,
    slots: tl.tensor,
    matrices: tl.tensor,
    factored: tl.tensor,
    outs: tl.tensor,
    factors: tl.tensor,
    squares: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """``out <- a out + b marginals``, of each matrix or of its ``squares``, for each slot's (a, b) in ``factors``.

    ``outs`` has addresses, or 0 for a slot that is left out. The tiles along a matrix's top and left edges do the work,
    each for its own columns or rows, so that the order of the sums is fixed.
    """
    slot, place = locate(owners, slots, spec)
    top, left, rows, cols = place
    out = tl.load(outs + slot)
    if out == 0:
        return
    shape: tl.constexpr = (spec.block_height, spec.block_width)
    if top == 0:
        total, row = tl.full((spec.block_size,), 0.0, tl.float32), top
        while row < rows:
            tile = load_moment(matrices, factored, slot, (row, left, rows, cols), spec)
            total += tile * tile if squares else tile
            row += spec.height
        _mix(out, left, cols, tl.sum(tl.reshape(total, shape), axis=0) / rows, factors + 2 * slot)
    if left == 0:
        total, col = tl.full((spec.block_size,), 0.0, tl.float32), left
        while col < cols:
            tile = load_moment(matrices, factored, slot, (top, col, rows, cols), spec)
            total += tile * tile if squares else tile
            col += spec.width
        _mix(out + 4 * cols, top, rows, tl.sum(tl.reshape(total, shape), axis=1) / cols, factors + 2 * slot)


@triton.jit(do_not_specialize=["step"])
def row_sizes_kernel(
    owners: tl.tensor, slots: tl.tensor, matrices: tl.tensor, outs: tl.tensor, step: int, spec: tl.constexpr
) -> None:
    """``shared_moment.signed_row_sizes``, to the addresses in ``outs``. The tiles along the left edge do the work."""
    slot, place = locate(owners, slots, spec)
    top, left, rows, cols = place
    if (left != 0) | (kind_of(matrices, slot) == ABSENT):
        return
    shape: tl.constexpr = (spec.block_height, spec.block_width)
    index = top + tl.arange(0, spec.block_height)
    squares, chosen, col = tl.full(shape, 0.0, tl.float32), tl.full(shape, 0.0, tl.float32), left
    while col < cols:
        tile = tl.reshape(load_tile(matrices, slot, (top, col, rows, cols), spec.gradient_kinds, spec), shape)
        squares += tile * tile
        chosen += tl.where(((index + step) % cols)[:, None] == (col + tl.arange(0, spec.block_width))[None, :], tile, 0)
        col += spec.width
    sizes, element = tl.sqrt(tl.sum(squares, axis=1) / cols), tl.sum(chosen, axis=1)
    signed = tl.where(element > 0, sizes, tl.where(element < 0, -sizes, 0))
    tl.store(tl.load(outs + slot).to(tl.pointer_type(tl.float32)) + index, signed, index < rows)


@triton.jit
def pack_kernel(packed: tl.tensor, own: tl.tensor, means: tl.tensor, sides: tl.tensor, most_lower: float) -> None:
    """``shared_moment.packed``, a slot a program. ``sides`` has a row of (start of the marginals, rows, columns)."""
    record = sides + 3 * tl.program_id(0)
    start, rows, cols = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    out, own, means = packed + start + 2 * tl.program_id(0), own + start, means + start
    divisor = tl.maximum(_mean(means.to(tl.int64), cols), _TINY)
    distances, first = tl.full((_LINE,), 0.0, tl.float32), tl.zeros_like(cols)
    while first < cols + rows:
        index = first + tl.arange(0, _LINE)
        inside, is_col = index < cols + rows, index < cols
        ours, mean = tl.load(own + index, inside, other=0.0), tl.load(means + index, inside, other=0.0)
        distances += tl.abs(ours - mean) / tl.maximum(ours + mean, _TINY) / tl.where(is_col, cols, rows)
        tl.store(out + 2 + index, mean / tl.where(is_col, divisor, 1.0), inside)
        first += _LINE
    spread = tl.exp(tl.sum(distances) * _SPREAD_FOR_DISTANCE)
    tl.store(out, 1 / tl.minimum(spread, most_lower))
    tl.store(out + 1, spread)


@triton.jit
def _mean(address: tl.tensor, length: tl.tensor) -> tl.tensor:
    total, first = tl.full((_LINE,), 0.0, tl.float32), tl.zeros_like(length)
    while first < length:
        total += load_line(address, first, length, _LINE)
        first += _LINE
    return tl.sum(total) / length


@triton.jit
def _mix(address: tl.tensor, first: tl.tensor, length: tl.tensor, means: tl.tensor, factors: tl.tensor) -> None:
    index = first + tl.arange(0, means.shape[0])
    pointers = address.to(tl.pointer_type(tl.float32)) + index
    old = tl.load(pointers, index < length)
    tl.store(pointers, tl.load(factors) * old + tl.load(factors + 1) * means, index < length)
