"""The DCT of a block, on tensor cores but as precise as fp32.

Each factor is split into two fp16 numbers, which together hold 22 bits, and a product takes three multiplications.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_demo.compression.transforms import Basis
from lightning_demo.ops.triton_floats import bits_of, from_bits

# Together these fill fp16's range: a block starts below 2^7, and a side of 256 may raise it 2^4 times.
_BASIS_GAIN = tl.constexpr(16.0)
_BLOCK_EXPONENT = tl.constexpr(6)
_LONGEST_DOT = tl.constexpr(64)
_SLICE = tl.constexpr(32)


@lru_cache(maxsize=256)
def split_dct(size: int, block: int, transposed: bool, device: torch.device) -> Tensor:
    """The DCT's matrix, padded to ``block`` a side: its fp16 high half, then its low half."""
    matrix = Basis.of("dct", size, size, 0, torch.device("cpu")).left
    padded = torch.zeros(block, block, dtype=torch.float32, device="cpu")
    padded[:size, :size] = 1.0 if matrix is None else matrix.T if transposed else matrix
    padded *= _BASIS_GAIN.value
    return torch.stack([padded.half(), (padded - padded.half()).half()]).to(device)


@triton.jit
def transform(block: tl.tensor, left: tl.tensor, right: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """``left @ block @ right.T``, for matrices from ``split_dct``."""
    exponent = tl.maximum(bits_of(tl.max(tl.abs(block))) >> 23, 16) - _BLOCK_EXPONENT
    tile = tl.reshape(block * from_bits((254 - exponent) << 23), (spec.block_height, spec.block_width))
    if spec.block_height > _LONGEST_DOT:
        tile = tl.trans(_times_in_slices(tl.trans(tile), left))
    else:
        halves = _halves(left, 0, spec.block_height, spec.block_height)
        tile = _dot(halves, _split(tile), tl.zeros_like(tile))
    if spec.block_width > _LONGEST_DOT:
        tile = _times_in_slices(tile, right)
    else:
        if spec.width != spec.height:
            halves = _halves(right, 0, spec.block_width, spec.block_width)
        tile = _dot(_split(tile), _transposed(halves), tl.zeros_like(tile))
    return tl.reshape(tile, block.shape) * (from_bits(exponent << 23) * (1 / (_BASIS_GAIN * _BASIS_GAIN)))


@triton.jit
def _times_in_slices(tile: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """``tile @ matrix.T`` for a thin tile, whose long side's matrix would not fit in shared memory."""
    side: tl.constexpr = tile.shape[1]
    slices = tl.reshape(tile, (tile.shape[0], side // _SLICE, _SLICE))
    total = tl.zeros_like(tile)
    for number in tl.range(side // _SLICE, num_stages=1):
        part = tl.sum(tl.where(tl.arange(0, side // _SLICE)[None, :, None] == number, slices, 0.0), axis=1)
        total = _dot(_split(part), _transposed(_halves(matrix, number * _SLICE, _SLICE, side)), total)
    return total


@triton.jit
def _halves(matrix: tl.tensor, first: tl.tensor, count: tl.constexpr, side: tl.constexpr) -> tl.tuple:
    """Some columns of a matrix from ``split_dct``."""
    high = matrix + side * tl.arange(0, side)[:, None] + first + tl.arange(0, count)[None, :]
    return tl.load(high, eviction_policy="evict_last"), tl.load(high + side * side, eviction_policy="evict_last")


@triton.jit
def _transposed(halves: tl.tuple) -> tl.tuple:
    return tl.trans(halves[0]), tl.trans(halves[1])


@triton.jit
def _split(block: tl.tensor) -> tl.tuple:
    high = block.to(tl.float16)
    return high, (block - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _dot(first: tl.tuple, second: tl.tuple, total: tl.tensor) -> tl.tensor:
    total = tl.dot(first[1], second[0], total)
    total = tl.dot(first[0], second[1], total)
    return tl.dot(first[0], second[0], total)
