"""Floats and their bits."""

import triton
import triton.language as tl

# The interpreter stores bf16 as integers: it cannot multiply them, and it truncates where a GPU rounds.
INTERPRETED = tl.constexpr(not isinstance(tl.zeros, triton.JITFunction))


@triton.jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest numbers that ``dtype`` holds, in fp32."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = bits_of(values)
        values = from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000)
    return values.to(dtype).to(tl.float32)
