"""The bytes of one tile on the wire."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

# Multiplying by this moves the lowest bit of each of a word's eight bytes into its top byte.
_GATHER_BITS = 0x0102040810204080


@dataclass(frozen=True)
class TileCodec:
    """Writes ``k`` of a tile's ``size`` coefficients in a fixed number of bytes.

    Ascending positions, which may repeat, take Elias-Fano form. From the lowest bit of the first byte on:

    1. The positions without their low ``floor(log2(size / k))`` bits, in unary: the i-th sets bit ``high + i``.
    2. A field for each position: its low bits and, above them with one-bit values, its sign.
    3. From the next whole byte, one bf16 scale or ``k`` fp32 values.

    >>> [TileCodec(size=4096, k=k, value_bits=1).tile_bytes for k in (8, 32, 64)]
    [14, 42, 74]
    """

    size: int
    k: int
    value_bits: int

    @cached_property
    def low_bits(self) -> int:
        return (self.size // self.k).bit_length() - 1

    @cached_property
    def unary_bits(self) -> int:
        return self.k + ((self.size - 1) >> self.low_bits)

    @cached_property
    def field_bits(self) -> int:
        return self.low_bits + (self.value_bits == 1)

    @cached_property
    def field_span(self) -> int:
        """The most bytes that a field touches."""
        return (self.field_bits + 14) // 8

    @cached_property
    def bit_bytes(self) -> int:
        """The bytes before the scale or the values."""
        return -(-(self.unary_bits + self.k * self.field_bits) // 8)

    @cached_property
    def tile_bytes(self) -> int:
        return self.bit_bytes + (2 if self.value_bits == 1 else 4 * self.k)

    def encode(self, positions: Tensor, values: Tensor, out: Tensor) -> None:
        """Fill ``out``, a row of bytes a tile. One-bit values must already be pulses: see ``to_pulses``."""
        tiles, device = len(positions), positions.device
        bits = torch.zeros(tiles, 8 * self.bit_bytes, dtype=torch.uint8, device=device)
        bits.scatter_(1, (positions >> self.low_bits) + torch.arange(self.k, device=device), 1)
        fields = bits.narrow(1, self.unary_bits, self.k * self.field_bits).unflatten(1, (self.k, self.field_bits))
        shifts = torch.arange(self.low_bits, dtype=torch.int32, device=device).unsqueeze(1)
        fields[:, :, : self.low_bits] = ((positions.int().unsqueeze(1) >> shifts) & 1).mT
        floats = values
        if self.value_bits == 1:
            fields[:, :, -1] = values.signbit()
            floats = values[:, 0].abs().bfloat16().unsqueeze(1)
        out[:, : self.bit_bytes] = (bits.view(torch.int64) * _GATHER_BITS) >> 56
        out[:, self.bit_bytes :] = floats.view(torch.uint8)

    def decode(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Positions and values from rows of bytes. A row of zeros decodes to zeros at position 0."""
        fields = self._fields(data)
        positions = self._high_parts(data) << self.low_bits | fields & (1 << self.low_bits) - 1
        floats = data[:, self.bit_bytes :].flatten().clone()  # a fresh copy is aligned
        if self.value_bits == 1:
            signs = 1 - 2 * (fields >> self.low_bits & 1)
            return positions, floats.view(torch.bfloat16).float().unsqueeze(1) * signs
        return positions, floats.view(torch.float32).view(len(data), self.k)

    def _high_parts(self, data: Tensor) -> Tensor:
        at, byte, bit = _bit_places(0, 1, self.unary_bits, data.device)
        unary = data.gather(1, byte.expand(len(data), -1)) >> bit & 1
        # The i-th one bit goes to slot i and says how many zeros came before it; zero bits go to slot 0.
        ones = unary.cumsum(dim=1)
        return ones.new_zeros(len(data), self.k + 1).scatter_(1, ones * unary, at + 1 - ones)[:, 1:]

    def _fields(self, data: Tensor) -> Tensor:
        """Each field in the low bits of an integer, with whatever follows it above them."""
        _, byte, bit = _bit_places(self.unary_bits, self.field_bits, self.k, data.device)
        byte = byte.expand(len(data), -1)
        words = data.gather(1, byte).int()
        for later in range(1, self.field_span):
            words |= data[:, later:].gather(1, byte).int() << 8 * later
        return words >> bit


@lru_cache(maxsize=256)
def _bit_places(first: int, stride: int, count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spaced bits of a row: their numbers, the byte that each is in, and its place in that byte."""
    at = first + stride * torch.arange(count, device=device)
    return at, at // 8, (at % 8).to(torch.uint8)
