"""From gradients to the coefficients that are sent, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.codec import to_picks
from lightning_demo.compression.kernels.direction import (
    FACTORS,
    LEAD,
    LEAD_LIMIT,
    SCALE,
    SHARED_PARTS,
    direction_of,
    load_input,
    take_in,
)
from lightning_demo.compression.kernels.selection import choose
from lightning_demo.compression.kernels.tiles import ABSENT, kind_of, load_tile, locate, positions_in_tile
from lightning_demo.compression.kernels.transform import transform
from lightning_demo.ops.triton_floats import bits_of, from_bits, rounded

_SMALLEST_SENT = tl.constexpr(1e-35)  # below it, the level that gives k pulses overflows
_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["out"])
def square_kernel(
    out: tl.tensor, owners: tl.tensor, slots: tl.tensor, gradients: tl.tensor, spec: tl.constexpr
) -> None:
    """Each tile's sum of squares."""
    slot, place = locate(owners, slots, spec)
    gradient = load_tile(gradients, slot, place, spec.gradient_kinds, spec)
    tl.store(out + tl.program_id(0), tl.sum(gradient * gradient))


@triton.jit(do_not_specialize=["proceed"])
def compress_kernel(
    picks: tl.tensor,
    floats: tl.tensor,
    momenta: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    gradients: tl.tensor,
    weights: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    shared: tl.tensor,
    factors: tl.tensor,
    proceed: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    beta: float,
    alpha: float,
    spec: tl.constexpr,
) -> None:
    """Update the state, and leave what ``encode_kernel`` needs in ``picks``, which starts as zeros, and ``floats``.

    ``weights``, the three tables of the moments and the bases are None where the rule has no use for them.
    """
    codec: tl.constexpr = spec.codec
    tile = tl.program_id(0).to(tl.int64)
    slot, place = locate(owners, slots, spec)
    if (kind_of(gradients, slot) == ABSENT) | (tl.load(proceed) == 0):
        return
    positions, inside = positions_in_tile(spec)
    in_state = tile * codec.size + positions
    factors += FACTORS * slot

    direction = load_input(gradients, weights, factors, slot, place, spec)
    if firsts is not None:
        moments = take_in(direction, firsts, seconds, factors, slot, place, spec)
        direction = direction_of(direction, moments, shared + SHARED_PARTS * slot, factors, place, spec)
    if left is not None:
        direction = transform(direction, left, right, spec)
    momentum = beta * tl.load(momenta + in_state, inside, other=0.0) + tl.load(factors + SCALE) * direction

    lead, limit = tl.load(factors + LEAD) * direction, tl.load(factors + LEAD_LIMIT)
    if limit < _INFINITY:
        limit *= tl.sqrt(tl.sum(momentum * momentum) / codec.size)
        lead = tl.minimum(tl.maximum(lead, -limit), limit)
    momentum = send(picks, floats, tile, momentum, momentum + lead, alpha, spec)
    tl.store(momenta + in_state, momentum, inside)


@triton.jit
def send(
    picks: tl.tensor,
    floats: tl.tensor,
    row: tl.tensor,
    momentum: tl.tensor,
    wanted: tl.tensor,
    alpha: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Fill a row of ``picks`` and ``floats`` with the largest of ``wanted``. Returns the momentum without them."""
    codec: tl.constexpr = spec.codec
    positions, inside = positions_in_tile(spec)
    sizes = tl.abs(wanted)
    largest = from_bits(tl.max(bits_of(sizes)))  # which, unlike a maximum of floats, does not skip a NaN
    if (largest > _SMALLEST_SENT) & (largest < _INFINITY):
        counts = choose(sizes, largest, inside, codec)
        pulses = counts.to(tl.float32)
        if codec.value_bits == 1:
            height = rounded(tl.sum(pulses * sizes) / tl.sum(pulses * pulses), tl.bfloat16)
            tl.store(floats + row, height)
            momentum -= pulses * tl.where(wanted < 0, -alpha * height, alpha * height)
        else:
            _scatter(floats + row * codec.k, wanted, counts)
            momentum -= pulses * alpha * wanted
        _scatter(picks + row * codec.k, to_picks(positions, wanted), counts)  # last, when few blocks are in registers
    return momentum


@triton.jit
def _scatter(out: tl.tensor, values: tl.tensor, counts: tl.tensor) -> None:
    """Store each value that has a count, at the sum of the counts before it."""
    # A thread holds four neighbours. Taking them one by one keeps them in its registers.
    values, counts = _fours(values), _fours(counts)
    totals = counts[0] + counts[1] + counts[2] + counts[3]
    at = tl.cumsum(totals) - totals
    for neighbour in tl.static_range(4):
        tl.store(out + at, values[neighbour], counts[neighbour] > 0)
        at += counts[neighbour]


@triton.jit
def _fours(block: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(block, (block.shape[0] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth
