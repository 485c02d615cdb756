"""Around the step of the script's optimizer, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.direction import SHARED_PARTS, in_place_of
from lightning_demo.compression.kernels.tiles import kind_of, load_tile, locate, store_tile
from lightning_demo.methods.demo.kernels.moments import load_moment
from lightning_demo.ops.triton_floats import rounded

# The places in a slot's row of ``factors``.
HAS_STEP, KEPT, ROUNDS, BIAS, EPS, FACTORS = map(tl.constexpr, range(6))


@triton.jit(do_not_specialize=["proceed"])
def zero_kernel(
    owners: tl.tensor, slots: tl.tensor, gradients: tl.tensor, proceed: tl.tensor, spec: tl.constexpr
) -> None:
    if tl.load(proceed) == 0:
        slot, place = locate(owners, slots, spec)
        store_tile(gradients, slot, place, tl.full((spec.block_size,), 0.0, tl.float32), spec.gradient_kinds, spec)


@triton.jit
def undo_kernel(
    owners: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    copies: tl.tensor,
    matrices: tl.tensor,
    factored: tl.tensor,
    shared: tl.tensor,
    factors: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Launch it without fused products, as the decay must be rounded before the weights are subtracted."""
    slot, place = locate(owners, slots, spec)
    factors += FACTORS * slot
    before = load_tile(copies, slot, place, spec.weight_kinds, spec)
    decayed = before * tl.load(factors + KEPT)
    if tl.load(factors + ROUNDS) != 0:
        decayed = rounded_like(decayed, kind_of(weights, slot))
    step = decayed - load_tile(weights, slot, place, spec.weight_kinds, spec)
    tl.debug_barrier()  # a thread may write elements that another has read
    store_tile(weights, slot, place, before, spec.weight_kinds, spec)
    if tl.load(shared + SHARED_PARTS * slot) != 0:
        own, eps = load_moment(matrices, factored, slot, place, spec), tl.load(factors + EPS)
        common = in_place_of(own, shared + SHARED_PARTS * slot, tl.load(factors + BIAS), place, spec)
        step *= (tl.sqrt(own) + eps) / (tl.sqrt(common) + eps)
    if tl.load(factors + HAS_STEP) != 0:
        store_tile(copies, slot, place, step, spec.weight_kinds, spec)


@triton.jit
def masters_kernel(
    owners: tl.tensor, slots: tl.tensor, weights: tl.tensor, masters: tl.tensor, spec: tl.constexpr
) -> None:
    slot, place = locate(owners, slots, spec)
    weight = load_tile(weights, slot, place, spec.weight_kinds, spec)
    master = load_tile(masters, slot, place, spec.gradient_kinds, spec)
    is_written = rounded_like(master, kind_of(weights, slot)) != weight
    if tl.max(is_written.to(tl.int32)) != 0:
        store_tile(masters, slot, place, tl.where(is_written, weight, master), spec.gradient_kinds, spec)


@triton.jit
def rounded_like(values: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """To the dtype of a tensor of this kind."""
    if kind >= 4:
        values = rounded(values, tl.float16)
    elif kind >= 2:
        values = rounded(values, tl.bfloat16)
    return values
