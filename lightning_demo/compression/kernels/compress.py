"""From gradients to the coefficients that are sent, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.codec import to_picks
from lightning_demo.compression.kernels.orthogonalize import orthogonalize
from lightning_demo.compression.kernels.selection import choose
from lightning_demo.compression.kernels.tiles import ABSENT, kind_of, load_tile, locate, positions_in_tile
from lightning_demo.compression.kernels.transform import transform
from lightning_demo.ops import damping
from lightning_demo.ops.triton_floats import bits_of, from_bits, rounded

_SMALLEST_SENT = tl.constexpr(1e-35)  # below it, the level that gives k pulses overflows
_INFINITY = tl.constexpr(float("inf"))
_DAMPING, _LEAST_SQUARE = tl.constexpr(damping.SHARE), tl.constexpr(damping.LEAST_SQUARE)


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
    moments: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    gradients: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    proceed: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    beta: float,
    alpha: float,
    spec: tl.constexpr,
) -> None:
    """Update the state, and leave what ``encode_kernel`` needs in ``picks``, which starts as zeros, and ``floats``.

    ``factors`` has a row for each slot: the gradient's sign, L2, beta2, 1 - beta2, the floor under the second moment
    and the scale. ``moments``, ``weights`` and the bases are None where the rule has no use for them.
    """
    codec: tl.constexpr = spec.codec
    tile = tl.program_id(0).to(tl.int64)
    slot, place = locate(owners, slots, spec)
    if (kind_of(gradients, slot) == ABSENT) | (tl.load(proceed) == 0):
        return
    positions, inside = positions_in_tile(spec)
    in_state = tile * codec.size + positions
    factors += 6 * slot

    gradient = load_tile(gradients, slot, place, spec.gradient_kinds, spec) * tl.load(factors)
    if weights is not None:
        gradient += tl.load(factors + 1) * load_tile(weights, slot, place, spec.weight_kinds, spec)
    if spec.is_orthogonalized:
        first_moment = tl.load(factors + 2) * tl.load(moments + in_state, inside, other=0.0)
        first_moment += tl.load(factors + 3) * gradient
        tl.store(moments + in_state, first_moment, inside)
        gradient = orthogonalize(first_moment, gradient != 0, spec) * tl.load(factors + 5)
    elif moments is not None:
        second_moment = tl.load(factors + 2) * tl.load(moments + in_state, inside, other=0.0)
        second_moment += tl.load(factors + 3) * gradient * gradient
        tl.store(moments + in_state, second_moment, inside)
        gradient *= tl.rsqrt(second_moment + tl.load(factors + 4))
        if spec.height > 1:
            gradient = _damp_top_direction(gradient, spec)
        gradient *= tl.load(factors + 5)
    if left is not None:
        gradient = transform(gradient, left, right, spec)
    momentum = beta * tl.load(momenta + in_state, inside, other=0.0) + gradient

    sizes = tl.abs(momentum)
    largest = from_bits(tl.max(bits_of(sizes)))  # which, unlike a maximum of floats, does not skip a NaN
    if (largest > _SMALLEST_SENT) & (largest < _INFINITY):
        counts = choose(sizes, largest, inside, codec)
        _scatter(picks + tile * codec.k, to_picks(positions, momentum), counts)
        pulses = counts.to(tl.float32)
        if codec.value_bits == 1:
            height = rounded(tl.sum(pulses * sizes) / tl.sum(pulses * pulses), tl.bfloat16)
            tl.store(floats + tile, height)
            momentum -= pulses * tl.where(momentum < 0, -alpha * height, alpha * height)
        else:
            _scatter(floats + tile * codec.k, momentum, counts)
            momentum -= pulses * alpha * momentum
    tl.store(momenta + in_state, momentum, inside)


@triton.jit
def _damp_top_direction(block: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """As ``damp_top_direction_`` does."""
    tile = tl.reshape(block, (spec.block_height, spec.block_width))
    left = tl.sum(tile * tl.sum(tile, axis=0)[None, :], axis=1)
    left *= tl.rsqrt(tl.maximum(tl.sum(left * left), _LEAST_SQUARE))
    top = left[:, None] * tl.sum(tile * left[:, None], axis=0)[None, :]
    damped = tl.reshape(tl.where(tile != 0, tile - _DAMPING * top, 0.0), block.shape)
    return damped * tl.sqrt(tl.sum(block * block) / tl.maximum(tl.sum(damped * damped), _LEAST_SQUARE))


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
