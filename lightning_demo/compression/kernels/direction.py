"""From a tile of an input to the direction of its step. ``compression/inputs.py`` has the same in torch."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.orthogonalize import orthogonalize
from lightning_demo.compression.kernels.tiles import ABSENT, kind_of, load_tile, locate, store_tile
from lightning_demo.ops.shared_moment import SharedMoment

# The places in a slot's row of ``factors``.
SIGN, L2, NEW_IN_FIRST, BETA2, NEW_IN_SECOND, BIAS, EPS, SCALE, LEAD, LEAD_LIMIT, FACTORS = map(tl.constexpr, range(11))
SHARED_PARTS = tl.constexpr(len(SharedMoment._fields))


@triton.jit
def load_input(
    gradients: tl.tensor, weights: tl.tensor, factors: tl.tensor, slot: tl.tensor, place: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    gradient = load_tile(gradients, slot, place, spec.gradient_kinds, spec) * tl.load(factors + SIGN)
    if weights is not None:
        gradient += tl.load(factors + L2) * load_tile(weights, slot, place, spec.weight_kinds, spec)
    return gradient


@triton.jit
def take_in(
    gradient: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    factors: tl.tensor,
    slot: tl.tensor,
    place: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """Update and return both moments. An orthogonalised slot has only the first, which is returned twice."""
    first = load_tile(firsts, slot, place, spec.moment_kinds, spec)
    first += tl.load(factors + NEW_IN_FIRST) * (gradient - first)
    store_tile(firsts, slot, place, first, spec.moment_kinds, spec)
    second = first
    if not spec.is_orthogonalized:
        second = tl.load(factors + BETA2) * load_tile(seconds, slot, place, spec.moment_kinds, spec)
        second += tl.load(factors + NEW_IN_SECOND) * gradient * gradient
        store_tile(seconds, slot, place, second, spec.moment_kinds, spec)
    return first, second


@triton.jit
def direction_of(
    gradient: tl.tensor,
    moments: tl.tuple,
    shared: tl.tensor,
    factors: tl.tensor,
    place: tl.tuple,
    spec: tl.constexpr,
) -> tl.tensor:
    """``shared`` points to the addresses of the parts of a ``SharedMoment``, which are 0 if there is none."""
    first, second = moments
    if spec.is_orthogonalized:
        direction = orthogonalize(first, gradient != 0, spec)
    else:
        if tl.load(shared) != 0:
            second = in_place_of(second, shared, tl.load(factors + BIAS), place, spec)
        direction = first / (tl.sqrt(second) + tl.load(factors + EPS))
    return direction


@triton.jit
def in_place_of(own: tl.tensor, shared: tl.tensor, bias: tl.tensor, place: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """A tile of ``SharedMoment.in_place_of``."""
    top, left, rows, cols = place
    limits = tl.load(shared).to(tl.pointer_type(tl.float32))
    across = load_line(tl.load(shared + 1), left, cols, spec.block_width)
    down = load_line(tl.load(shared + 2), top, rows, spec.block_height) * bias
    common = tl.reshape(down[:, None] * across[None, :], own.shape)
    common = tl.minimum(tl.maximum(common, own * tl.load(limits)), own * tl.load(limits + 1))
    if tl.load(shared + 3) != 0:
        row_factors = load_line(tl.load(shared + 3), top, rows, spec.block_height)
        common *= tl.reshape(tl.broadcast_to(row_factors[:, None], spec.block_height, spec.block_width), own.shape)
    return common


@triton.jit
def load_line(address: tl.tensor, first: tl.tensor, length: tl.tensor, block: tl.constexpr) -> tl.tensor:
    index = first + tl.arange(0, block)
    return tl.load(address.to(tl.pointer_type(tl.float32)) + index, index < length, other=0.0)


@triton.jit(do_not_specialize=["proceed"])
def take_in_kernel(
    owners: tl.tensor,
    slots: tl.tensor,
    gradients: tl.tensor,
    weights: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    factors: tl.tensor,
    proceed: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Update the moments alone."""
    slot, place = locate(owners, slots, spec)
    if (kind_of(gradients, slot) == ABSENT) | (tl.load(proceed) == 0):
        return
    factors += FACTORS * slot
    take_in(load_input(gradients, weights, factors, slot, place, spec), firsts, seconds, factors, slot, place, spec)
