"""The bytes of one tile on the wire."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor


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
        device, fields, floats = positions.device, positions & (1 << self.low_bits) - 1, values
        if self.value_bits == 1:
            fields.add_(values.signbit(), alpha=1 << self.low_bits)
            floats = values[:, 0].abs().bfloat16().unsqueeze(1)
        # Words of 32 bits, each with room above it for the end of a field that belongs to the next.
        words = positions.new_zeros(len(positions), self.bit_bytes // 4 + 1)
        ones = (positions >> self.low_bits) + _bit_places(0, 1, self.k, device)[0]
        words.scatter_add_(1, ones >> 5, 1 << (ones & 31))
        at = _bit_places(self.unary_bits, self.field_bits, self.k, device)[0]
        words.scatter_add_(1, (at >> 5).expand_as(fields), fields << (at & 31))
        words[:, 1:] |= words[:, :-1] >> 32
        out[:, : self.bit_bytes] = words.int().view(torch.uint8)[:, : self.bit_bytes]
        out[:, self.bit_bytes :] = floats.view(torch.uint8)

    def decode(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Positions and values from rows of bytes. A row of zeros decodes to zeros at position 0."""
        fields = self._fields(data)
        high = self._high_parts_in_numpy(data) if data.is_cpu else self._high_parts(data)
        positions = (high.int() << self.low_bits | fields & (1 << self.low_bits) - 1).long()
        floats = data[:, self.bit_bytes :].flatten().clone()  # a fresh copy is aligned
        if self.value_bits == 1:
            scales = floats.view(torch.bfloat16).float().view(torch.int32).unsqueeze(1)
            return positions, (scales ^ fields >> self.low_bits << 31).view(torch.float32)
        return positions, floats.view(torch.float32).view(len(data), self.k)

    def _high_parts(self, data: Tensor) -> Tensor:
        at, byte, bit = _bit_places(0, 1, self.unary_bits, data.device)
        unary = data.gather(1, byte.expand(len(data), -1)) >> bit & 1
        # The i-th one bit goes to slot i and says how many zeros came before it; zero bits go to slot 0.
        ones = unary.cumsum(dim=1)
        return ones.new_zeros(len(data), self.k + 1).scatter_(1, ones * unary, at + 1 - ones)[:, 1:]

    def _high_parts_in_numpy(self, data: Tensor) -> Tensor:
        """Several times as fast. A GPU's host would have to wait for the number of one bits."""
        unary = np.unpackbits(data.numpy(), axis=1, count=self.unary_bits, bitorder="little").view(bool)
        if np.count_nonzero(unary) != len(unary) * self.k:
            unary[np.count_nonzero(unary, axis=1) != self.k] = np.arange(self.unary_bits) < self.k
        ones = np.flatnonzero(unary).reshape(-1, self.k)
        ones -= np.arange(0, unary.size, self.unary_bits)[:, None]
        ones -= np.arange(self.k)
        return torch.from_numpy(ones)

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
