"""Reading the table by which one launch covers many tensors. A row starts with a tensor's first block and its size."""

import triton
import triton.language as tl


@triton.jit
def locate(table: tl.tensor, rows: tl.tensor, columns: tl.constexpr, block: tl.constexpr) -> tl.tuple:
    """This program's row of the table, its first element, and how many the tensor has from there on."""
    low, high = tl.full((), 0, tl.int32), rows
    while high - low > 1:
        middle = (low + high) // 2
        is_past = tl.load(table + columns * middle) <= tl.program_id(0)
        low, high = tl.where(is_past, middle, low), tl.where(is_past, high, middle)
    row = table + columns * low
    start = (tl.program_id(0) - tl.load(row)) * block
    return row, start, tl.load(row + 1) - start


@triton.jit
def pointers(
    address: tl.tensor, start: tl.tensor, dtype: tl.constexpr, inside: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """With no mask ``inside``, the block is whole and aligned."""
    first = tl.load(address).to(tl.pointer_type(dtype)) + start
    if inside is None:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, block)
