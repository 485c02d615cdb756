"""The start of a packet: what keeps the ranks in step, at no extra round trip."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

# The device writes the checksum and the finite flag, without waiting for the host.
_FIXED = "<qII??xx"
_CHECKSUM, _POSITION, _FINITE, _RATES = slice(0, 8), slice(8, 16), 16, 20


@dataclass(frozen=True)
class Header:
    fingerprint: int  # of the settings and the layout
    step: int
    scaled: bool  # a loss scaler is in use, so an overflow now and then is no surprise
    rates: list[tuple[float, float]]  # (step size, decay) of each group
    has_gradient: list[bool]  # of each parameter that has a place in the packets
    checksum: int = 0  # of one parameter; they take turns
    finite: bool = False  # otherwise the worker sits this step out, and its body is zeros


class HeaderFormat:
    """Headers for a number of parameter groups, and for slots that belong to the given groups."""

    def __init__(self, groups: int, group_of_slot: Sequence[int], device: torch.device) -> None:
        self._slots, self._bitmap_at = len(group_of_slot), _RATES + 8 * groups
        self._bitmap_bytes = 4 * -(-self._slots // 32)  # whole words, which keeps the body aligned
        self._struct = struct.Struct(f"{_FIXED}{2 * groups}f{self._bitmap_bytes}s")
        self.size = self._struct.size
        slots = torch.arange(self._slots, device=device)
        self._group_of_slot = torch.tensor(group_of_slot, dtype=torch.int64, device=device)
        self._byte_of_slot, self._bit_of_slot = self._bitmap_at + slots // 8, (2 ** (slots % 8)).to(torch.uint8)

    def write(self, header: Header, packet: Tensor) -> None:
        bitmap = np.packbits(np.array(header.has_gradient, dtype=bool), bitorder="little")
        data = self._struct.pack(
            *(header.checksum, header.fingerprint, header.step % 2**32, header.finite, header.scaled),
            *chain.from_iterable(header.rates),
            bitmap.tobytes(),
        )
        on_host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        packet[: self.size].copy_(on_host.pin_memory() if packet.is_cuda else on_host, non_blocking=True)

    @staticmethod
    def stamp_checksum(packet: Tensor, checksum: Tensor) -> None:
        packet[_CHECKSUM] = checksum.view(1).view(torch.uint8)

    @staticmethod
    def stamp_finite(packet: Tensor, finite: Tensor) -> None:
        packet[_FINITE] = finite

    def read(self, packets: Tensor) -> list[Header]:
        data = packets[:, : self.size].cpu().numpy().tobytes()
        rows = [data[start : start + self.size] for start in range(0, len(data), self.size)]
        parsed = {row: self._parse(row) for row in set(rows)}  # most ranks' are the same
        return [parsed[row] for row in rows]

    def _parse(self, row: bytes) -> Header:
        checksum, fingerprint, step, finite, scaled, *rates, bitmap = self._struct.unpack(row)
        bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=self._slots, bitorder="little")
        pairs = list(zip(rates[::2], rates[1::2], strict=True))
        return Header(fingerprint, step, scaled, pairs, bits.view(bool).tolist(), checksum, finite)

    def rates_to_apply(self, packets: Tensor, first: Tensor) -> Tensor:
        """Each slot's (step size, decay), from the packet ``first``, worked out on the device.

        They are zero where no worker had a finite gradient, and everywhere if the workers are out of step.
        """
        present = (packets.index_select(1, self._byte_of_slot) & self._bit_of_slot) * packets[:, _FINITE, None]
        in_step = (packets[:, _POSITION] == first[_POSITION]).all()
        rates = first[_RATES : self._bitmap_at].clone().view(torch.float32).view(-1, 2)  # a fresh copy is aligned
        return rates.index_select(0, self._group_of_slot) * (present.any(dim=0) * in_step).unsqueeze(1)
