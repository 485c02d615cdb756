"""From all workers' packets to new weights, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.codec import decode
from lightning_demo.compression.kernels.overwrites import sign
from lightning_demo.compression.kernels.ptx import prefetch, where_equal
from lightning_demo.compression.kernels.tiles import KINDS, kind_of, load_tile, locate, pointers_to, prefetch_tile
from lightning_demo.compression.kernels.transform import transform
from lightning_demo.ops.triton_floats import rounded


@triton.jit(do_not_specialize=["bodies", "stride", "workers", "rates"])
def update_kernel(
    bodies: tl.tensor,
    stride: tl.int64,
    workers: tl.int32,
    owners: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    rates: tl.tensor,
    signatures: tl.tensor,
    signs: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ruler: tl.tensor,
    phi: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """``X <- (1 - decay) X - step size * phi(sum)``, and the new weights' ``signatures`` unless that is None.

    The bases are None for the identity transform. ``ruler`` holds 0, 1, 2, ... in fp16.
    """
    records = bodies + tl.program_id(0).to(tl.int64) * spec.codec.tile_bytes
    thread = tl.arange(0, 32 * spec.warps)
    prefetch(records + tl.minimum(thread // 2, workers - 1) * stride + thread % 2 * (spec.codec.tile_bytes - 1))
    slot, place = locate(owners, slots, spec)
    step_size, decay = tl.load(rates + 2 * slot), tl.load(rates + 2 * slot + 1)
    if (step_size != 0) | (decay != 0):
        prefetch_tile(weights, slot, place, spec)
        direction = sum_packets(records, stride, workers, ruler, spec)
        if left is not None:
            direction = transform(direction, left, right, spec)
        if phi == "sign":
            direction = tl.where(direction > 0, 1.0, tl.where(direction < 0, -1.0, 0.0))
        _descend(weights, slot, place, direction, step_size, decay, spec)
    if signatures is not None:
        # Read back from the cache, as keeping them would take more registers than there are.
        tl.debug_barrier()  # a thread may read elements that another has written
        sign(signatures, load_tile(weights, slot, place, spec.weight_kinds, spec), signs, spec)


@triton.jit
def _descend(
    weights: tl.tensor,
    slot: tl.tensor,
    place: tl.tuple,
    direction: tl.tensor,
    step_size: tl.tensor,
    decay: tl.tensor,
    spec: tl.constexpr,
) -> None:
    actual = kind_of(weights, slot)
    for kind in tl.static_range(KINDS):
        if spec.weight_kinds >> kind & 1 == 1 and actual == kind:
            pointers, inside = pointers_to(weights, slot, place, kind, spec.weight_kinds, spec)
            # Rounded after each operation, as torch does, and with the one fused product named so that all kinds agree.
            decayed = rounded(tl.load(pointers, inside).to(tl.float32) * (1 - decay), pointers.dtype.element_ty)
            tl.store(pointers, rounded(tl.fma(-step_size, direction, decayed), pointers.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["body"])
def changes_kernel(
    places: tl.tensor,
    amounts: tl.tensor,
    body: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    factor: float,
    spec: tl.constexpr,
) -> None:
    """One packet's coefficients, with their places in the slot's matrix."""
    codec: tl.constexpr = spec.codec
    tile, index = tl.program_id(0).to(tl.int64), tl.arange(0, spec.block_k)
    _, place = locate(owners, slots, spec)
    top, left, rows, cols = place
    records = body + tile * codec.tile_bytes + tl.zeros_like(index)
    positions, values = decode(records, tl.minimum(index, codec.k - 1), codec)
    positions = tl.where(values != 0, positions, 0)
    row, col = top + positions // spec.width, left + positions % spec.width
    inside = (row < rows) & (col < cols)
    tl.store(places + tile * codec.k + index, tl.where(inside, row * cols + col, 0), index < codec.k)
    tl.store(amounts + tile * codec.k + index, tl.where(inside, factor * values, 0.0), index < codec.k)


@triton.jit
def sum_packets(
    records: tl.tensor, stride: tl.tensor, workers: tl.tensor, ruler: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Add up the workers' coefficients, in rank order.

    Scattering values to (row, column) is the product of two matrices with a one-hot line for each value. Tensor cores
    do that in a fixed order, where atomics would not.
    """
    total = tl.full((spec.block_height, spec.block_width), 0.0, tl.float32)
    first, count = tl.full((), 0, tl.int32), workers * spec.codec.k * spec.terms_per_value
    while first < count:
        positions, values = _terms(records, stride, workers, first, spec)
        down, across = _marks(ruler, spec.block_height, spec), _marks(ruler, spec.block_width, spec)
        rows = _one_hot(down, positions // spec.width, tl.full(values.shape, 1.0, tl.float32))
        columns = _one_hot(across, positions % spec.width, values)
        total = tl.dot(tl.trans(rows), columns, total)
        first += spec.terms_at_once
    return tl.reshape(total, (spec.block_size,))


@triton.jit
def _terms(records: tl.tensor, stride: tl.tensor, workers: tl.tensor, first: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """The positions and bf16 values of some terms of the sum, from the term ``first`` on."""
    codec: tl.constexpr = spec.codec
    term = first + tl.arange(0, spec.terms_at_once)
    number = term // spec.terms_per_value
    worker = number // codec.k
    positions, values = decode(records + tl.minimum(worker, workers - 1) * stride, number % codec.k, codec)
    values = tl.where(worker < workers, values, 0.0)
    if codec.value_bits != 1:
        for part in tl.static_range(2):
            values = tl.where(term % 3 > part, values - rounded(values, tl.bfloat16), values)
        values = rounded(values, tl.bfloat16)
    return positions, values


@triton.jit
def _marks(ruler: tl.tensor, length: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """Lines of 0, 1, 2, ...

    The compiler lays out the one-hot lines like the latest load. After this one a thread has eight neighbours, and
    writes them to shared memory at once; after ``arange``, or a load before the loop, it writes them one by one.
    """
    lines: tl.constexpr = 8 * spec.terms_at_once // length
    line = ruler + tl.arange(0, length)[None, None, :]
    return tl.load(tl.broadcast_to(line, (1, lines, length)), eviction_policy="evict_last")


@triton.jit
def _one_hot(marks: tl.tensor, index: tl.tensor, values: tl.tensor) -> tl.tensor:
    """A line for each value, with zeros but at its index."""
    shape: tl.constexpr = (index.shape[0] // marks.shape[1], marks.shape[1], 1)
    lines = where_equal(marks, tl.reshape(index.to(tl.float16), shape), tl.reshape(values, shape))
    return tl.reshape(lines, (index.shape[0], marks.shape[2]))
