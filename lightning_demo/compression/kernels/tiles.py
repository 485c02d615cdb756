"""Reading and writing a tile of the tensors that the tables describe."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels import tables
from lightning_demo.compression.kernels.ptx import PREFETCH_STRIDE, prefetch
from lightning_demo.ops.triton_floats import rounded

ABSENT = tl.constexpr(tables.ABSENT)
ALL_CONTIGUOUS = tl.constexpr(tables.ALL_CONTIGUOUS)
KINDS = tl.constexpr(2 * len(tables.STRIDED_KINDS))


@triton.jit
def locate(owners: tl.tensor, slots: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This program's slot, and its tile's place: (top, left, the matrix's rows, its columns)."""
    record = slots + 4 * tl.load(owners + tl.program_id(0))
    tile = tl.program_id(0) - tl.load(record + 1).to(tl.int32)
    rows, cols = tl.load(record + 2), tl.load(record + 3)
    tiles_per_band = tl.cdiv(cols, spec.width).to(tl.int32)
    top = (tile // tiles_per_band).to(tl.int64) * spec.height
    left = (tile % tiles_per_band).to(tl.int64) * spec.width
    return tl.load(record), (top, left, rows, cols)


@triton.jit
def positions_in_tile(spec: tl.constexpr) -> tl.tuple:
    """Each element of a block's position in its tile, and whether it has one."""
    index = tl.arange(0, spec.block_size)
    row, col = index // spec.block_width, index % spec.block_width
    positions = index if spec.width == spec.block_width else row * spec.width + col
    return positions, (row < spec.height) & (col < spec.width)


@triton.jit
def kind_of(table: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.load(table + 3 * slot + 1).to(tl.int32)


@triton.jit
def pointers_to(
    table: tl.tensor, slot: tl.tensor, place: tl.tuple, kind: tl.constexpr, kinds: tl.constexpr, spec: tl.constexpr
) -> tl.tuple:
    """A block of pointers into a tensor of the given kind, and the mask of those inside it."""
    dtype: tl.constexpr = tl.float32 if kind < 2 else tl.bfloat16 if kind < 4 else tl.float16
    top, left, rows, cols = place
    start = tl.load(table + 3 * slot).to(tl.pointer_type(dtype))
    height = tl.minimum(rows - top, spec.height).to(tl.int32)
    width = tl.minimum(cols - left, spec.width).to(tl.int32)
    index = tl.arange(0, spec.block_size)
    row, col = index // spec.block_width, index % spec.block_width
    if kind % 2 == 1:
        # Said so that the compiler moves four elements at a time.
        start = tl.multiple_of(start + top * cols + left, dtype.primitive_bitwidth // 2)
        offsets, width = row * (cols // 4 * 4) + col, width // 4 * 4
    elif ALL_CONTIGUOUS & kinds != 0:  # in 32 bits, which ``check_layout`` has found to be enough
        start, offsets = start + top * cols + left, row * cols.to(tl.int32) + col
    else:
        address = tl.load(table + 3 * slot + 2)
        offsets = _offsets(address, top, height, 0, cols, spec.block_height)[:, None]
        offsets += _offsets(address, left, width, rows, 1, spec.block_width)[None, :]
        offsets = tl.reshape(offsets, index.shape)
    return start + offsets, (row < height) & (col < width)


@triton.jit
def _offsets(
    address: tl.tensor, first: tl.tensor, count: tl.tensor, skip: tl.tensor, stride: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """The offsets of some rows or columns: from the list at ``address``, or evenly spaced if there is none."""
    index = tl.arange(0, block)
    listed = address.to(tl.pointer_type(tl.int64)) + skip + first + index
    return tl.load(listed, index < tl.where(address != 0, count, 0), other=(first + index) * stride)


@triton.jit
def prefetch_tile(table: tl.tensor, slot: tl.tensor, place: tl.tuple, spec: tl.constexpr) -> None:
    kind = kind_of(table, slot)
    if kind % 2 == 1:
        top, left, rows, cols = place
        index = PREFETCH_STRIDE * tl.arange(0, spec.block_size // PREFETCH_STRIDE)
        row = tl.minimum(top + index // spec.block_width, rows - 1)
        col = tl.minimum(left + index % spec.block_width, cols - 1)
        prefetch(tl.load(table + 3 * slot) + (row * cols + col) * tl.where(kind < 2, 4, 2))


@triton.jit
def load_tile(table: tl.tensor, slot: tl.tensor, place: tl.tuple, kinds: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """A block in fp32, with zeros outside the tensor."""
    actual = kind_of(table, slot)
    block = tl.full((spec.block_size,), 0.0, tl.float32)
    for kind in tl.static_range(KINDS):
        if kinds >> kind & 1 == 1 and actual == kind:
            pointers, inside = pointers_to(table, slot, place, kind, kinds, spec)
            block = tl.load(pointers, inside, other=0.0).to(tl.float32)
    return block


@triton.jit
def store_tile(
    table: tl.tensor, slot: tl.tensor, place: tl.tuple, block: tl.tensor, kinds: tl.constexpr, spec: tl.constexpr
) -> None:
    actual = kind_of(table, slot)
    for kind in tl.static_range(KINDS):
        if kinds >> kind & 1 == 1 and actual == kind:
            pointers, inside = pointers_to(table, slot, place, kind, kinds, spec)
            tl.store(pointers, rounded(block, pointers.dtype.element_ty), inside)
