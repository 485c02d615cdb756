"""The start of a packet: what keeps the workers in step, at no extra round trip."""

import struct
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

# The checksum and the finite flag come first: the device writes them, without waiting for the host.
_FIXED = "<q??II"
_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Header:
    fingerprint: int  # of the settings and the layout
    step: int
    overflowed: bool  # a loss scaler withheld this worker's gradients
    rates: list[tuple[float, float]]  # (step size, decay) of each group
    has_gradient: list[bool]  # of each parameter in the layout
    checksum: int = 0  # of one parameter; they take turns
    finite: bool = True

    @staticmethod
    def size(groups: int, slots: int) -> int:
        return struct.calcsize(_format(groups, slots))

    def write(self, packet: Tensor) -> None:
        groups, slots = len(self.rates), len(self.has_gradient)
        bitmap = sum(1 << at for at, present in enumerate(self.has_gradient) if present)
        data = struct.pack(
            _format(groups, slots),
            *(self.checksum, self.finite, self.overflowed, self.fingerprint, self.step % 2**32),
            *chain.from_iterable(self.rates),
            bitmap.to_bytes(-(-slots // 8), "little"),
        )
        packet[: len(data)].copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8), non_blocking=True)

    @staticmethod
    def stamp_checksum(packet: Tensor, checksum: Tensor) -> None:
        packet[:_CHECKSUM_BYTES] = checksum.view(1).view(torch.uint8)

    @staticmethod
    def stamp_finite(packet: Tensor, finite: Tensor) -> None:
        packet[_CHECKSUM_BYTES] = finite

    @classmethod
    def read_all(cls, packets: Tensor, groups: int, slots: int) -> list["Header"]:
        data = packets[:, : cls.size(groups, slots)].cpu().numpy().tobytes()
        headers = []
        for checksum, finite, overflowed, fingerprint, step, *rates, bitmap in struct.iter_unpack(
            _format(groups, slots), data
        ):
            bits = int.from_bytes(bitmap, "little")
            has_gradient = [bool(bits >> at & 1) for at in range(slots)]
            pairs = list(zip(rates[::2], rates[1::2], strict=True))
            headers.append(cls(fingerprint, step, overflowed, pairs, has_gradient, checksum, finite))
        return headers


def _format(groups: int, slots: int) -> str:
    return f"{_FIXED}{2 * groups}f{-(-slots // 8)}s"
