"""Noticing what a script writes to the weights, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.compressor import ROUNDING
from lightning_demo.compression.kernels.tiles import load_tile, locate, positions_in_tile

_LEAST_CHANGE, _INFINITY = tl.constexpr(ROUNDING**2), tl.constexpr(float("inf"))


@triton.jit
def signature_kernel(
    out: tl.tensor, owners: tl.tensor, slots: tl.tensor, weights: tl.tensor, signs: tl.tensor, spec: tl.constexpr
) -> None:
    slot, place = locate(owners, slots, spec)
    sign(out, load_tile(weights, slot, place, spec.weight_kinds, spec), signs, spec)


@triton.jit
def sign(out: tl.tensor, block: tl.tensor, signs: tl.tensor, spec: tl.constexpr) -> None:
    """Store this program's signature. Two kernels must agree on it, and in fp64 the order of the sums hardly shows."""
    row, col = tl.arange(0, spec.block_height), tl.arange(0, spec.block_width)
    tile = tl.reshape(block, (spec.block_height, spec.block_width)).to(tl.float64)
    sums = tl.sum(tile * tl.load(signs + col, col < spec.width, other=0.0).to(tl.float64)[None, :], axis=1)
    tl.store(out + tl.program_id(0).to(tl.int64) * spec.height + row, sums.to(tl.float32), row < spec.height)


@triton.jit(do_not_specialize=["step", "since"])
def writes_kernel(
    changes: tl.tensor,
    are_first: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    written_at: tl.tensor,
    step: tl.int64,
    since: tl.int64,
    spec: tl.constexpr,
) -> None:
    tile, row = tl.program_id(0).to(tl.int64), tl.arange(0, spec.block_height)
    then = tl.load(before + tile * spec.height + row, row < spec.height, other=0.0)
    now = tl.load(after + tile * spec.height + row, row < spec.height, other=0.0)
    change = tl.sum((now - then) * (now - then))
    change = tl.where(change < _INFINITY, change, _INFINITY)
    change = tl.where(change < tl.sum(now * now) * _LEAST_CHANGE, 0.0, change)
    tl.store(changes + tile, change)
    tl.store(are_first + tile, (change > 0) & (tl.load(written_at + tile) <= since))
    tl.store(written_at + tile, step, change > 0)


@triton.jit
def drop_kernel(
    dropped: tl.tensor, momenta: tl.tensor, changes: tl.tensor, always: tl.tensor, spec: tl.constexpr
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    change = tl.load(changes + tile)
    is_dropped = change > 0
    if is_dropped:
        positions, inside = positions_in_tile(spec)
        pointers = momenta + tile * spec.codec.size + positions
        momentum = tl.load(pointers, inside, other=0.0)
        is_dropped = (tl.load(always + tile) != 0) | (change > tl.sum(momentum * momentum))
        if is_dropped:
            tl.store(pointers, 0.0, inside)
    tl.store(dropped + tile, is_dropped)
