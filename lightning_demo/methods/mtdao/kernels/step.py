"""MT-DAO's local step: one pass over any number of tensors, a block of elements a program."""

import triton
import triton.language as tl

from lightning_demo.methods.mtdao.kernels.table import locate, pointers
from lightning_demo.ops.triton_floats import rounded

BLOCK = tl.constexpr(1024)
SQUARES_BLOCK = tl.constexpr(4096)
_FIRST_ADDRESS = tl.constexpr(3)


@triton.jit(do_not_specialize=["tensors"])
def local_square_kernel(out: tl.tensor, table: tl.tensor, tensors: tl.int32, dtype: tl.constexpr) -> None:
    """Each block's sum of squares. ``table`` has a row for each tensor: its first block, elements and address."""
    row, start, count = locate(table, tensors, 3, SQUARES_BLOCK)
    if (count >= SQUARES_BLOCK) & (tl.load(row + 2) % 16 == 0):
        total = _sum_of_squares(row + 2, start, None, dtype)
    else:
        total = _sum_of_squares(row + 2, start, tl.arange(0, SQUARES_BLOCK) < count, dtype)
    tl.store(out + tl.program_id(0), total)


@triton.jit(do_not_specialize=["tensors", "scale", "proceed"])
def local_step_kernel(
    table: tl.tensor,
    tensors: tl.int32,
    factors: tl.tensor,
    scale: tl.tensor,
    proceed: tl.tensor,
    dtype: tl.constexpr,
    base: tl.constexpr,
    momenta: tl.constexpr,
) -> None:
    """``table`` has a row for each tensor: its first block, its elements, where its ``factors`` start, and the
    addresses of the weights, the gradient, each momentum and any second moment.

    ``scale`` and ``proceed`` may be None.
    """
    if proceed is not None and tl.load(proceed) == 0:
        return
    columns: tl.constexpr = _FIRST_ADDRESS + 2 + momenta + (base != "sgdm")
    row, start, count = locate(table, tensors, columns, BLOCK)
    addresses, factors = row + _FIRST_ADDRESS, factors + tl.load(row + 2)
    low_bits = tl.load(addresses)
    for column in tl.static_range(1, columns - _FIRST_ADDRESS):
        low_bits |= tl.load(addresses + column)
    if (count >= BLOCK) & (low_bits % 16 == 0):
        _step(addresses, start, None, factors, scale, dtype, base, momenta)
    else:
        _step(addresses, start, tl.arange(0, BLOCK) < count, factors, scale, dtype, base, momenta)


@triton.jit
def _sum_of_squares(address: tl.tensor, start: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers(address, start, dtype, inside, SQUARES_BLOCK), inside).to(tl.float32)
    if inside is not None:
        values = tl.where(inside, values, 0.0)
    return tl.sum(values * values)


@triton.jit
def _step(
    addresses: tl.tensor,
    start: tl.tensor,
    inside: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    dtype: tl.constexpr,
    base: tl.constexpr,
    momenta: tl.constexpr,
) -> None:
    """``launch.py`` names the factors."""
    at_weights = pointers(addresses, start, dtype, inside, BLOCK)
    weights = tl.load(at_weights, inside).to(tl.float32)
    gradient = tl.load(pointers(addresses + 1, start, dtype, inside, BLOCK), inside).to(tl.float32) * tl.load(factors)
    if scale is not None:
        gradient *= tl.load(scale)
    gradient = tl.fma(tl.load(factors + 1), weights, gradient)

    if base != "sgdm":
        at_second = pointers(addresses + 2 + momenta, start, tl.float32, inside, BLOCK)
        old = tl.load(at_second, inside)
        second_moment = tl.fma(tl.load(factors + 7), old, tl.load(factors + 8) * gradient * gradient)
        if base == "adopt":
            limit = tl.load(factors + 5)
            gradient = tl.clamp(gradient / tl.maximum(tl.sqrt(old), tl.load(factors + 4)), -limit, limit)
    update = tl.load(factors + 6) * gradient
    for number in tl.static_range(momenta):
        at, own = pointers(addresses + 2 + number, start, tl.float32, inside, BLOCK), factors + 9 + 3 * number
        momentum = tl.fma(tl.load(own), tl.load(at, inside), tl.load(own + 1) * gradient)
        tl.store(at, momentum, inside)
        update = tl.fma(tl.load(own + 2), momentum, update)
    if base != "sgdm":
        tl.store(at_second, second_moment, inside)
    if base == "adam":
        update /= tl.sqrt(second_moment) + tl.load(factors + 4)
    tl.store(at_weights, rounded(tl.fma(-tl.load(factors + 3), update, tl.load(factors + 2) * weights), dtype), inside)
