"""Reading and writing scattered places of the weights. A slot's places are a matrix of one row, which is tiled."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.tiles import KINDS, kind_of, locate
from lightning_demo.ops.triton_floats import rounded

# The places in a slot's row of ``lists``. All but the last two are addresses.
PLACES, AMOUNTS, BEFORE, AFTER, ROWS, COLS, FIELDS = map(tl.constexpr, range(7))


@triton.jit
def scattered_kernel(
    owners: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    lists: tl.tensor,
    action: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """Each action is a launch of its own, since a place that repeats may do so in two programs."""
    slot, place = locate(owners, slots, spec)
    _, first, _, count = place
    record, index = lists + FIELDS * slot, first + tl.arange(0, spec.width)
    rows, cols = tl.load(record + ROWS), tl.load(record + COLS)
    places = tl.load(_list(record + PLACES, tl.int64) + index, index < count, other=0)
    inside = (index < count) & (places < rows * cols)  # the script may have made the parameter smaller
    offsets, strided = places, tl.load(weights + 3 * slot + 2).to(tl.pointer_type(tl.int64))
    if strided.to(tl.int64) != 0:
        offsets = tl.load(strided + places // cols, inside) + tl.load(strided + rows + places % cols, inside)
    for kind in tl.static_range(0, KINDS, 2):
        if spec.weight_kinds >> kind & 1 == 1 and kind_of(weights, slot) // 2 * 2 == kind:
            _act(weights + 3 * slot, offsets, places, record, index, inside, count, action, kind)


@triton.jit
def _act(
    address: tl.tensor,
    offsets: tl.tensor,
    places: tl.tensor,
    record: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    count: tl.tensor,
    action: tl.constexpr,
    kind: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.float32 if kind < 2 else tl.bfloat16 if kind < 4 else tl.float16
    pointers = _list(address, dtype) + offsets
    now = tl.load(pointers, inside, other=0.0).to(tl.float32)
    before, after = _list(record + BEFORE, tl.float32) + index, _list(record + AFTER, tl.float32) + index
    if action == "read_before":
        tl.store(before, now, inside)
    elif action == "read_after":
        tl.store(after, now, inside)
    elif action == "restore":
        is_unchanged = inside & (now == rounded(tl.load(after, inside, other=0.0), dtype))
        tl.store(pointers, rounded(tl.load(before, inside, other=0.0), dtype), is_unchanged)
    else:
        # The first of a place's repeats subtracts them all, one by one.
        amounts = _amounts_at(places, record, index, inside)
        is_first = (amounts != 0) & (_amounts_at(places, record, index - 1, inside & (index > 0)) == 0)
        amounts = tl.where(is_first, amounts, 0.0)
        while tl.max((amounts != 0).to(tl.int32)) != 0:
            now = rounded(now - rounded(amounts, dtype), dtype)
            index += 1
            amounts = _amounts_at(places, record, index, (amounts != 0) & (index < count))
        tl.store(pointers, now, is_first)


@triton.jit
def _amounts_at(places: tl.tensor, record: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Those of the entries at ``index`` that are for these places, and otherwise zeros."""
    is_same = tl.load(_list(record + PLACES, tl.int64) + index, mask, other=-1) == places
    return tl.load(_list(record + AMOUNTS, tl.float32) + index, is_same, other=0.0)


@triton.jit
def _list(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(dtype))
