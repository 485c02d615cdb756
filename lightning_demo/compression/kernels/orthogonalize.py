"""Newton-Schulz on one tile, on tensor cores. The factors are fp16, where Muon's own are bf16."""

import triton
import triton.language as tl

from lightning_demo.ops import muon

_A, _B, _C = tl.constexpr(muon.A), tl.constexpr(muon.B), tl.constexpr(muon.C)
_ROUNDS, _LEAST_SQUARE = tl.constexpr(muon.ROUNDS), tl.constexpr(muon.LEAST_SQUARE)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def orthogonalize(block: tl.tensor, has_gradient: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """With an RMS of 1 where it has a gradient, and zeros elsewhere."""
    block /= tl.maximum(tl.max(tl.abs(block)), _SMALLEST_NORMAL)
    block *= tl.rsqrt(tl.maximum(tl.sum(block * block), 1.0))
    wide = tl.reshape(block, (spec.block_height, spec.block_width))
    if spec.block_height > spec.block_width:
        wide = tl.trans(wide)
    for _ in tl.range(_ROUNDS, num_stages=1):
        factor = wide.to(tl.float16)
        gram = tl.dot(factor, tl.trans(factor))
        polynomial = _C * tl.dot(gram.to(tl.float16), gram.to(tl.float16), _B / _C * gram)
        wide = tl.dot(polynomial.to(tl.float16), factor, _A * wide)
    tile = tl.trans(wide) if spec.block_height > spec.block_width else wide
    block = tl.where(has_gradient, tl.reshape(tile, block.shape), 0.0)
    return block * tl.sqrt(tl.sum(has_gradient.to(tl.float32)) / tl.maximum(tl.sum(block * block), _LEAST_SQUARE))
