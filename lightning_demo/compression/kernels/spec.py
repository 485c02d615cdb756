"""What a kernel is compiled for."""

from dataclasses import dataclass
from functools import cached_property

import torch
from triton import next_power_of_2

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.inputs import moment_dtype
from lightning_demo.compression.kernels.tables import ALL_CONTIGUOUS, STRIDED_KINDS

_SHORTEST_DOT = 16
_REGISTERS = 1 << 16  # of a multiprocessor


@dataclass(frozen=True, repr=False)
class TileSpec:
    """A shape of tile and its bytes on the wire. In registers a tile is padded with zeros to a flat *block*."""

    height: int
    width: int
    codec: TileCodec
    dtypes: frozenset[torch.dtype]  # of the weights
    is_orthogonalized: bool = False
    input_dtypes: frozenset[torch.dtype] = frozenset()  # beside the weights' and fp32

    def __repr__(self) -> str:
        # Triton puts this in the names of compiled functions, and in the key of its cache.
        kind = "orthogonal" if self.is_orthogonalized else "tile"
        kinds = f"{self.weight_kinds}_{self.gradient_kinds}"
        return f"{kind}_{self.height}x{self.width}_top{self.codec.k}_{self.codec.value_bits}bit_{kinds}"

    @cached_property
    def weight_kinds(self) -> int:
        """A bit for each kind of tensor that the kernel has code for: see ``TensorTable``."""
        return self._kinds(self.dtypes)

    @cached_property
    def gradient_kinds(self) -> int:
        return self._kinds(self.dtypes | self.input_dtypes | {torch.float32})

    @cached_property
    def moment_kinds(self) -> int:
        return self._kinds(frozenset(map(moment_dtype, self.dtypes))) | ALL_CONTIGUOUS

    @cached_property
    def block_height(self) -> int:
        return max(next_power_of_2(self.height), _SHORTEST_DOT)

    @cached_property
    def block_width(self) -> int:
        return max(next_power_of_2(self.width), _SHORTEST_DOT)

    @cached_property
    def block_size(self) -> int:
        return self.block_height * self.block_width

    @cached_property
    def block_k(self) -> int:
        return next_power_of_2(self.codec.k)

    @cached_property
    def block_k_bits(self) -> int:
        return self.block_k.bit_length() - 1

    @cached_property
    def block_bytes(self) -> int:
        return next_power_of_2(self.codec.bit_bytes)

    @cached_property
    def block_unary_bytes(self) -> int:
        return next_power_of_2(-(-self.codec.unary_bits // 8))

    @cached_property
    def terms_per_value(self) -> int:
        """A pulse is a bf16 number, and an fp32 value is the sum of three."""
        return 1 if self.codec.value_bits == 1 else 3

    @cached_property
    def terms_at_once(self) -> int:
        """One for each thread, as far as their one-hot lines fit in any GPU's shared memory."""
        return 32 * min(self.warps, 4)

    @cached_property
    def warps(self) -> int:
        return max(self.block_size // 1024, 1)

    def registers(self, programs: int) -> int | None:
        """For a full tile, the most that a thread may have if that many programs are to share a multiprocessor.

        Left alone, the compiler makes room for strided tensors' addresses, and only two programs fit.
        """
        return _REGISTERS // (128 * programs) // 8 * 8 if self.warps == 4 else None

    def _kinds(self, dtypes: frozenset[torch.dtype]) -> int:
        strided_or_aligned = 0b11 if self.width % 4 == 0 else 0b01
        return sum(strided_or_aligned << STRIDED_KINDS[dtype] for dtype in dtypes)
