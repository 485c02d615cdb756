"""Top-k and pulses, by bisection instead of sorting.

At a given *level*, each coefficient gets a count: with one-bit values its size times the level, rounded; otherwise
one if it passes a threshold. Counts only grow with the level, and at the level where they add up to k they are what
``largest`` and ``to_pulses`` choose.
"""

import triton
import triton.language as tl

from lightning_demo.ops.triton_floats import bits_of, from_bits

# Adding 2^23 to a small float leaves the nearest integer in its low bits.
_ROUNDER = tl.constexpr(2.0**23)
_ROUNDER_BITS = tl.constexpr(0x4B000000)


@triton.jit
def choose(sizes: tl.tensor, largest: tl.tensor, inside: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """How many of the k places in the packet each coefficient takes. Of those that tie, the first ones win."""
    if codec.value_bits == 1:
        low, high = bits_of(0.49 / largest), bits_of((codec.k + 1.0) / largest)
    else:
        sizes = tl.where(inside, sizes, -1.0)
        low, high = -bits_of(largest) - 1, tl.full((), 0, tl.int32)

    total_at_low = tl.full((), 0, tl.int32)
    while (total_at_low != codec.k) & (high - low > 1):
        middle = low + (high - low) // 2
        total = tl.sum(_counts(sizes, middle, codec))
        fits = total <= codec.k
        low, high = tl.where(fits, middle, low), tl.where(fits, high, middle)
        total_at_low = tl.where(fits, total, total_at_low)

    counts = _counts(sizes, low, codec)
    if total_at_low != codec.k:
        tied = _counts(sizes, high, codec) - counts
        counts += tl.maximum(tl.minimum(codec.k - total_at_low - tl.cumsum(tied) + tied, tied), 0)
    return counts


@triton.jit
def _counts(sizes: tl.tensor, level: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Levels are the bits of floats, which order as the floats do: halving a range of them ends in 31 rounds."""
    if codec.value_bits == 1:
        counts = bits_of(tl.fma(sizes, from_bits(level), _ROUNDER)) - _ROUNDER_BITS
    else:
        counts = (bits_of(sizes) >= -level).to(tl.int32)
    return counts
