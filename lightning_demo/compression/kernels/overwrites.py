"""Noticing what a script writes to the weights, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.tiles import load_tile, locate, positions_in_tile


@triton.jit
def signature_kernel(
    out: tl.tensor, owners: tl.tensor, slots: tl.tensor, weights: tl.tensor, signs: tl.tensor, spec: tl.constexpr
) -> None:
    slot, place = locate(owners, slots, spec)
    tile = tl.reshape(load_tile(weights, slot, place, spec.weight_kinds, spec), (spec.block_height, spec.block_width))
    row, col = tl.arange(0, spec.block_height), tl.arange(0, spec.block_width)
    sums = tl.sum(tile * tl.load(signs + col, col < spec.width, other=0.0)[None, :], axis=1)
    tl.store(out + tl.program_id(0).to(tl.int64) * spec.height + row, sums, row < spec.height)


@triton.jit
def drop_kernel(
    dropped: tl.tensor, momenta: tl.tensor, changes: tl.tensor, always: tl.tensor, spec: tl.constexpr
) -> None:
    """``dropped`` starts as zeros."""
    tile = tl.program_id(0).to(tl.int64)
    change = tl.load(changes + tile)
    if change > 0:
        positions, inside = positions_in_tile(spec)
        pointers = momenta + tile * spec.codec.size + positions
        momentum = tl.load(pointers, inside, other=0.0)
        if (tl.load(always + tile) != 0) | (change > tl.sum(momentum * momentum)):
            tl.store(pointers, 0.0, inside)
            tl.store(dropped + tile, 1)
