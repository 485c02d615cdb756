"""Checksums and copies of any number of tensors, whose elements are read as integers of the same size."""

import triton
import triton.language as tl

from lightning_demo.methods.mtdao.kernels.table import locate, pointers

BITS_BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["tensors"])
def checksum_kernel(sums: tl.tensor, table: tl.tensor, tensors: tl.int32, dtype: tl.constexpr) -> None:
    """``table`` has a row for each tensor: its first block, its elements, its place in ``sums``, and its address.

    ``sums`` start as zeros. They are integers, so the order in which the programs add to them is moot.
    """
    row, start, count = locate(table, tensors, 4, BITS_BLOCK)
    if (count >= BITS_BLOCK) & (tl.load(row + 3) % 16 == 0):
        words = tl.load(pointers(row + 3, start, dtype, None, BITS_BLOCK))
    else:
        inside = tl.arange(0, BITS_BLOCK) < count
        words = tl.load(pointers(row + 3, start, dtype, inside, BITS_BLOCK), inside, other=0)
    tl.atomic_add(sums + tl.load(row + 2), tl.sum(words.to(tl.int64)), sem="relaxed")


@triton.jit(do_not_specialize=["tensors"])
def copy_where_kernel(flags: tl.tensor, table: tl.tensor, tensors: tl.int32, dtype: tl.constexpr) -> None:
    """``table`` has a row for each pair: its first block, its elements, its place in ``flags``, and the addresses of
    the target and the source.
    """
    row, start, count = locate(table, tensors, 5, BITS_BLOCK)
    if tl.load(flags + tl.load(row + 2)) != 0:
        if (count >= BITS_BLOCK) & ((tl.load(row + 3) | tl.load(row + 4)) % 16 == 0):
            _copy(row + 3, start, None, dtype)
        else:
            _copy(row + 3, start, tl.arange(0, BITS_BLOCK) < count, dtype)


@triton.jit
def _copy(addresses: tl.tensor, start: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> None:
    words = tl.load(pointers(addresses + 1, start, dtype, inside, BITS_BLOCK), inside)
    tl.store(pointers(addresses, start, dtype, inside, BITS_BLOCK), words, inside)
