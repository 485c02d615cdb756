"""What a kernel is compiled for."""

from dataclasses import dataclass
from functools import cached_property

from lightning_demo.compression.codec import TileCodec

_SHORTEST_DOT = 16


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True, repr=False)
class TileSpec:
    """A shape of tile and its bytes on the wire. In registers a tile is padded with zeros to a flat *block*."""

    height: int
    width: int
    codec: TileCodec

    def __repr__(self) -> str:
        # Triton puts this in the names of compiled functions, and in the key of its cache.
        return f"tile_{self.height}x{self.width}_top{self.codec.k}_{self.codec.value_bits}bit"

    @cached_property
    def block_height(self) -> int:
        return max(_power_of_two_from(self.height), _SHORTEST_DOT)

    @cached_property
    def block_width(self) -> int:
        return max(_power_of_two_from(self.width), _SHORTEST_DOT)

    @cached_property
    def block_size(self) -> int:
        return self.block_height * self.block_width

    @cached_property
    def block_k(self) -> int:
        return _power_of_two_from(self.codec.k)

    @cached_property
    def block_bytes(self) -> int:
        return _power_of_two_from(self.codec.bit_bytes)

    @cached_property
    def block_unary_bytes(self) -> int:
        return _power_of_two_from(-(-self.codec.unary_bits // 8))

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
