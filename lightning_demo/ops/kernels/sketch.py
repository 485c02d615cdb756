"""Folding any number of tensors into a few signed sums, in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_demo.ops.transfers import upload
from lightning_demo.ops.triton_support import on_device

_BLOCK, _BLOCKS_A_PROGRAM = 4096, 32
_KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PROGRAMS, _FIRST_PROGRAM, _ADDRESS, _KIND, _LENGTH, _COLUMN, _SIGNS, _FIELDS = map(tl.constexpr, range(8))

# A contiguous tensor, the first and the number of its elements, the first one's column, and the address of the signs.
Run = tuple[Tensor, int, int, int, int]


def fold(runs: Sequence[Run], width: int, device: torch.device) -> Tensor:
    """Each run is laid out in rows of ``width``, and each row is added with its sign."""
    block_width = triton.next_power_of_2(width)
    block_height = max(_BLOCK // block_width, 1)
    table: list[int] = []
    programs, height = 0, block_height * _BLOCKS_A_PROGRAM
    for tensor, first, length, column, signs in runs:
        count = -(-(column + length) // (height * width))
        address = tensor.data_ptr() + first * tensor.element_size()
        table += (count, programs, address, _KINDS[tensor.dtype], length, column, signs)
        programs += count
    sums = torch.empty(programs, width, dtype=torch.float32, device=device)
    with on_device(device):
        records = upload(table, torch.int64, device).view(len(runs), -1)
        owners = torch.repeat_interleave(records[:, _PROGRAMS.value], output_size=programs)
        fold_kernel[(programs,)](sums, owners, records, width, height, block_width, block_height)
    return sums.sum(dim=0)


@triton.jit
def fold_kernel(
    sums: tl.tensor,
    owners: tl.tensor,
    records: tl.tensor,
    width: tl.constexpr,
    height: tl.constexpr,
    block_width: tl.constexpr,
    block_height: tl.constexpr,
) -> None:
    """Each program adds up ``height`` rows of one run."""
    program = tl.program_id(0).to(tl.int64)
    record = records + _FIELDS * tl.load(owners + program)
    address, kind = tl.load(record + _ADDRESS), tl.load(record + _KIND)
    length, column = tl.load(record + _LENGTH), tl.load(record + _COLUMN)
    signs = tl.load(record + _SIGNS).to(tl.pointer_type(tl.float32))
    top = (program - tl.load(record + _FIRST_PROGRAM)) * height
    bottom = tl.minimum(top + height, tl.cdiv(column + length, width))
    col, total = tl.arange(0, block_width), tl.full((block_height, block_width), 0.0, tl.float32)
    while top < bottom:
        row = top + tl.arange(0, block_height)
        at = row[:, None] * width + col[None, :] - column
        inside = (col[None, :] < width) & (at >= 0) & (at < length)
        if kind == 0:
            values = tl.load(address.to(tl.pointer_type(tl.float32)) + at, inside, other=0.0)
        elif kind == 1:
            values = tl.load(address.to(tl.pointer_type(tl.bfloat16)) + at, inside, other=0.0).to(tl.float32)
        else:
            values = tl.load(address.to(tl.pointer_type(tl.float16)) + at, inside, other=0.0).to(tl.float32)
        total += values * tl.load(signs + row, row < bottom, other=0.0)[:, None]
        top += block_height
    tl.store(sums + program * width + col, tl.sum(total, axis=0), col < width)
