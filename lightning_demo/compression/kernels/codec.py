"""``TileCodec``'s format on the device. A tile's bytes may start at any address."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.ptx import count_ones
from lightning_demo.ops.triton_floats import bits_of, from_bits


@triton.jit
def to_picks(positions: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A position and a sign in one positive integer, which grows with the position."""
    return 2 * (positions + 1) + (values < 0)


@triton.jit(do_not_specialize=["body", "picks", "floats"])
def encode_kernel(body: tl.tensor, picks: tl.tensor, floats: tl.tensor, spec: tl.constexpr) -> None:
    """Pack a tile's k picks, where a zero repeats the one before, and its scale or values."""
    codec: tl.constexpr = spec.codec
    tile, index = tl.program_id(0).to(tl.int64), tl.arange(0, spec.block_k)
    if tl.load(picks + tile * codec.k) == 0:
        return
    picked = tl.associative_scan(tl.load(picks + tile * codec.k + index, index < codec.k, other=0), 0, _larger)
    positions = (picked >> 1) - 1

    unary = _unary_bytes((positions >> codec.low_bits) + index, index < codec.k, spec)

    byte = tl.arange(0, spec.block_bytes)
    data = tl.where(byte < spec.block_unary_bytes, tl.gather(unary, byte % spec.block_unary_bytes, 0), 0)
    if codec.field_bits > 0:
        fields = positions & (1 << codec.low_bits) - 1 | (picked & 1) << codec.low_bits
        for bit in tl.static_range(8):
            at = 8 * byte + bit - codec.unary_bits
            in_field = (at >= 0) & (at < codec.k * codec.field_bits)
            at = tl.where(in_field, at, 0)
            field = tl.gather(fields, at // codec.field_bits, 0)
            data |= tl.where(in_field, field >> at % codec.field_bits & 1, 0) << bit
    record = body + tile * codec.tile_bytes
    tl.store(record + byte, data.to(tl.uint8), byte < codec.bit_bytes)

    if codec.value_bits == 1:
        _store_bytes(record + codec.bit_bytes, bits_of(tl.load(floats + tile)) >> 16, 2, None)
    else:
        values = tl.load(floats + tile * codec.k + index, index < codec.k)
        _store_bytes(record + codec.bit_bytes + 4 * index, bits_of(values), 4, index < codec.k)


@triton.jit
def _unary_bytes(ones: tl.tensor, is_set: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Bytes with these bits set. The bits ascend, so each byte is the sum of a run of them, which bisection finds."""
    byte = tl.arange(0, spec.block_unary_bytes)
    last = tl.zeros_like(byte)  # of the bits that lie in this byte or before it, if any does
    levels: tl.constexpr = spec.block_k_bits
    for level in tl.static_range(levels):
        later = last + (spec.block_k // 2 >> level)
        last = tl.where(tl.gather(ones, later, 0) >> 3 <= byte, later, last)
    sums = tl.cumsum(tl.where(is_set, 1 << (ones & 7), 0))
    so_far = tl.where(tl.gather(ones, last, 0) >> 3 <= byte, tl.gather(sums, last, 0), 0)
    return so_far - tl.where(byte > 0, tl.gather(so_far, tl.maximum(byte - 1, 0), 0), 0)


@triton.jit
def decode(records: tl.tensor, index: tl.tensor, codec: tl.constexpr) -> tl.tuple:
    """The position and value of the ``index``-th coefficient in each record. A record of zeros gives zeros."""
    # Find the aligned word that holds the index-th one bit, and how many come before it in that word.
    lead = records.to(tl.int64).to(tl.int32) & 3
    words = (records - lead).to(tl.pointer_type(tl.uint32))
    word, skip, start = tl.load(words) & (-1 << 8 * lead).to(tl.uint32), index, tl.zeros_like(index)
    for number in tl.static_range(1, (24 + codec.unary_bits + 31) // 32):
        ones = count_ones(word)
        is_later = skip >= ones
        word = tl.where(is_later, tl.load(words + number, 4 * number - lead < codec.tile_bytes, other=0), word)
        skip, start = tl.where(is_later, skip - ones, skip), tl.where(is_later, 32 * number, start)
    high = start - 8 * lead + _place_of_one(word, skip) - index

    at = codec.unary_bits + index * codec.field_bits
    field = _load_bytes(records + (at >> 3), codec.field_span).to(tl.int32) >> (at & 7)
    positions = high << codec.low_bits | field & (1 << codec.low_bits) - 1
    if codec.value_bits == 1:
        bits = _load_bytes(records + codec.bit_bytes, 2).to(tl.int32) << 16 | field >> codec.low_bits << 31
    else:
        bits = _load_bytes(records + codec.bit_bytes + 4 * index, 4)
    return positions, from_bits(bits)


@triton.jit
def _place_of_one(word: tl.tensor, skip: tl.tensor) -> tl.tensor:
    """Where the lowest one bit is, after ``skip`` of them."""
    place = tl.zeros_like(skip)
    for level in tl.static_range(5):
        ones = count_ones(word >> place.to(tl.uint32) & (1 << (16 >> level)) - 1)
        is_above = skip >= ones
        skip, place = tl.where(is_above, skip - ones, skip), tl.where(is_above, place + (16 >> level), place)
    return place


@triton.jit
def _load_bytes(pointers: tl.tensor, count: tl.constexpr) -> tl.tensor:
    word = tl.load(pointers).to(tl.uint32)
    for byte in tl.static_range(1, count):
        word |= tl.load(pointers + byte).to(tl.uint32) << 8 * byte
    return word


@triton.jit
def _store_bytes(pointers: tl.tensor, words: tl.tensor, count: tl.constexpr, mask: tl.tensor) -> None:
    for byte in tl.static_range(count):
        tl.store(pointers + byte, (words >> 8 * byte).to(tl.uint8), mask)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)
