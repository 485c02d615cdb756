"""The bytes of one tile on the wire."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class TileCodec:
    """Writes ``k`` of a tile's ``size`` coefficients in a fixed number of bytes.

    Ascending positions take Elias-Fano form: the low ``floor(log2(size / k))`` bits of each as they are, and
    the rest in unary. They may repeat. Values are either fp32, or a sign each and one bf16 scale.

    >>> [TileCodec(size=4096, k=k, value_bits=1).tile_bytes for k in (8, 32, 64)]
    [14, 42, 74]
    """

    size: int
    k: int
    value_bits: int

    @cached_property
    def _low_bits(self) -> int:
        return (self.size // self.k).bit_length() - 1

    @cached_property
    def _sections(self) -> list[int]:
        """The bits of: low parts, high parts, signs, padding."""
        unary = self.k + ((self.size - 1) >> self._low_bits)
        used = [self.k * self._low_bits, unary, self.k if self.value_bits == 1 else 0]
        return [*used, -sum(used) % 8]

    @cached_property
    def _bit_bytes(self) -> int:
        return sum(self._sections) // 8

    @cached_property
    def tile_bytes(self) -> int:
        return self._bit_bytes + (2 if self.value_bits == 1 else 4 * self.k)

    def encode(self, positions: Tensor, values: Tensor, out: Tensor) -> None:
        """Fill ``out``, a row of bytes a tile. One-bit values must already be pulses: see ``to_pulses``."""
        tiles, device = len(positions), positions.device
        bits = torch.zeros(tiles, 8 * self._bit_bytes, dtype=torch.uint8, device=device)
        low, high, signs, _ = bits.split(self._sections, dim=1)
        planes = (positions.int().unsqueeze(1) >> _bit_numbers(self._low_bits, torch.int32, device)) & 1
        low.copy_(planes.flatten(1))
        high.scatter_(1, (positions >> self._low_bits) + torch.arange(self.k, device=device), 1)
        floats = values
        if self.value_bits == 1:
            signs.copy_(values.signbit())
            floats = values[:, 0].abs().bfloat16().unsqueeze(1)
        # Bit j of every byte comes from the j-th eighth of the row, which keeps the sum vectorised.
        shifted = bits.view(tiles, 8, -1) << _bit_numbers(8, torch.uint8, device)
        out[:, : self._bit_bytes] = shifted.sum(dim=1, dtype=torch.uint8)
        out[:, self._bit_bytes :] = floats.view(torch.uint8)

    def decode(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """Positions and values from rows of bytes. A row of zeros decodes to zeros at position 0."""
        tiles, device = len(data), data.device
        bits = (data[:, None, : self._bit_bytes] >> _bit_numbers(8, torch.uint8, device)) & 1
        low, high, signs, _ = bits.flatten(1).split(self._sections, dim=1)

        # The i-th one bit goes to slot i and says how many zeros came before it; zero bits go to slot 0.
        ones = high.cumsum(dim=1)
        zeros_before = torch.arange(1, high.shape[1] + 1, device=device) - ones
        slots = torch.zeros(tiles, self.k + 1, dtype=torch.int64, device=device)
        positions = slots.scatter_(1, ones * high, zeros_before)[:, 1:] << self._low_bits
        planes = low.unflatten(1, (self._low_bits, self.k)).int()
        planes <<= _bit_numbers(self._low_bits, torch.int32, device)
        positions += planes.sum(dim=1, dtype=torch.int32)

        floats = data[:, self._bit_bytes :].flatten().clone()  # a fresh copy is aligned
        if self.value_bits == 1:
            return positions, floats.view(torch.bfloat16).float().unsqueeze(1) * (1 - 2 * signs.float())
        return positions, floats.view(torch.float32).view(tiles, self.k)


def _bit_numbers(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=dtype, device=device).unsqueeze(1)
