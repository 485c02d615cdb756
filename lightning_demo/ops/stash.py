"""Setting a rank's own values aside, while its tensors hold those that all ranks share."""

from collections.abc import Collection, Hashable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_demo.ops.reductions import checksum

Key = TypeVar("Key", bound=Hashable)


class Stash(Generic[Key]):
    """What the script writes in the meantime stays. A checksum shows that, also if it went through ``.data``."""

    def __init__(self, own: Mapping[Key, Tensor] | None = None) -> None:
        self.own = dict(own or {})
        self.checksums: dict[Key, Tensor] = {}  # of the shared values

    def overwritten(self, tensors: Mapping[Key, Tensor]) -> set[Key]:
        """The host waits for the device once."""
        keys = [key for key in tensors if key in self.checksums]
        if not keys:
            return set()
        device = tensors[keys[0]].device
        before = torch.stack([self.checksums[key].to(device) for key in keys])
        now = torch.stack([checksum(tensors[key]).to(device) for key in keys])
        return {key for key, differs in zip(keys, (before != now).tolist(), strict=True) if differs}

    def put_back(self, tensors: Mapping[Key, Tensor], overwritten: Collection[Key]) -> None:
        for key, own in self.own.items():
            if key in tensors and key not in overwritten and tensors[key].shape == own.shape:
                tensors[key].copy_(own)
        self.own = {}
