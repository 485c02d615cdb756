"""The small message that opens an averaging, and keeps the workers in step."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lightning_demo.distributed.communicator import Communicator


@dataclass(frozen=True)
class Header:
    fingerprint: int  # of the settings and the parameters' shapes
    step: int
    checksum: int  # of one parameter; they take turns
    lrs: Sequence[float]  # of each group
    changed: np.ndarray  # booleans: for each quantity and parameter, whether this rank has something to average

    def exchange(self, link: Communicator) -> tuple[list["Header"], int]:
        """Every rank's header, and the size of one. All must have as many groups and booleans."""
        bitmap = np.packbits(self.changed).tobytes()
        layout = struct.Struct(f"<Iqq{len(self.lrs)}d{len(bitmap)}s")
        own = layout.pack(self.fingerprint, self.step, self.checksum, *self.lrs, bitmap)
        data = link.all_gather(torch.frombuffer(bytearray(own), dtype=torch.uint8)).numpy().tobytes()
        headers = []
        for fingerprint, step, checksum, *lrs, bitmap in layout.iter_unpack(data):
            bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=self.changed.size)
            headers.append(Header(fingerprint, step, checksum, lrs, bits.reshape(self.changed.shape).astype(bool)))
        return headers, layout.size
