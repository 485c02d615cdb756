"""From all workers' packets to new weights, a tile a program."""

import triton
import triton.language as tl

from lightning_demo.kernels.codec import decode
from lightning_demo.kernels.floats import INTERPRETED, rounded
from lightning_demo.kernels.tiles import KINDS, kind_of, locate, pointers_to
from lightning_demo.kernels.transform import transform

_OPERAND = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)


@triton.jit(do_not_specialize=["bodies", "stride", "workers", "rates"])
def update_kernel(
    bodies: tl.tensor,
    stride: tl.int64,
    workers: tl.int32,
    owners: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    rates: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    identity: tl.tensor,
    takes_sign: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """``X <- (1 - decay) X - step size * phi(sum)``. The bases are None for the identity transform."""
    slot, place = locate(owners, slots, spec)
    step_size, decay = tl.load(rates + 2 * slot), tl.load(rates + 2 * slot + 1)
    if (step_size == 0) & (decay == 0):
        return
    direction = _sum(bodies + tl.program_id(0).to(tl.int64) * spec.codec.tile_bytes, stride, workers, identity, spec)
    if left is not None:
        direction = transform(direction, left, right, spec)
    if takes_sign:
        direction = tl.where(direction > 0, 1.0, tl.where(direction < 0, -1.0, 0.0))

    actual = kind_of(weights, slot)
    for kind in tl.static_range(KINDS):
        if actual == kind:
            pointers, inside = pointers_to(weights, slot, place, kind, spec)
            # Rounded after each operation, as torch does.
            decayed = rounded(tl.load(pointers, inside).to(tl.float32) * (1 - decay), pointers.dtype.element_ty)
            tl.store(pointers, rounded(decayed - step_size * direction, pointers.dtype.element_ty), inside)


@triton.jit
def _sum(
    records: tl.tensor, stride: tl.tensor, workers: tl.tensor, identity: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Add up the workers' coefficients, in rank order.

    Scattering values to (row, column) is the product of two matrices with a one-hot line for each value. Tensor cores
    do that in a fixed order, where atomics would not.
    """
    total = tl.full((spec.block_height, spec.block_width), 0.0, tl.float32)
    first, count = tl.full((), 0, tl.int32), workers * spec.codec.k * spec.terms_per_value
    while first < count:
        rows, columns = _factors(records, stride, workers, first, identity, spec)
        total = tl.dot(tl.trans(rows), columns, total)
        first += rows.shape[0]
    return tl.reshape(total, (spec.block_size,))


@triton.jit
def _factors(
    records: tl.tensor, stride: tl.tensor, workers: tl.tensor, first: tl.tensor, identity: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The one-hot rows and columns of a term for each thread, from the term ``first`` on."""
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
    rows = _one_hot(identity, positions // spec.width, spec.block_height)
    return rows, _one_hot(identity, positions % spec.width, spec.block_width) * values.to(_OPERAND)[:, None]


@triton.jit
def _one_hot(identity: tl.tensor, index: tl.tensor, length: tl.constexpr) -> tl.tensor:
    at = (index & length - 1)[:, None] * 256 + tl.arange(0, length)[None, :]
    return tl.load(identity + at, eviction_policy="evict_last").to(_OPERAND)
