"""Instructions that Triton's language lacks, each with a plain twin for the interpreter."""

import triton
import triton.language as tl

from lightning_demo.ops.triton_floats import INTERPRETED

PREFETCH_STRIDE = tl.constexpr(16)  # elements


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start moving these addresses into the L2 cache. Unlike an early load, it holds no registers."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def count_ones(words: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        ones = tl.sum(words[:, None] >> tl.arange(0, 32).to(tl.uint32)[None, :] & 1, axis=1).to(tl.int32)
    else:
        ones = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)
    return ones


@triton.jit
def where_equal(first: tl.tensor, second: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The bf16 ``values`` where two fp16 tensors are equal, and zero elsewhere. It takes two at a time."""
    if INTERPRETED:
        chosen = tl.where(first == second, values, 0.0)
    else:
        code: tl.constexpr = "{ .reg .b32 mask; set.eq.u32.f16x2 mask, $1, $2; and.b32 $0, mask, $3; }"
        chosen = tl.inline_asm_elementwise(
            code, "=r,r,r,r", [first, second, values.to(tl.bfloat16)], tl.bfloat16, True, 2
        )
    return chosen
