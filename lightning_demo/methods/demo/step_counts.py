"""The step counts in the state of an Adam that runs as itself. A fused one keeps them on the device."""

from collections.abc import Collection, Mapping
from operator import is_

import torch
from torch import Tensor

from lightning_demo.ops.transfers import HostCopy


class StepCounts:
    """By the parameter's index. The host takes the device's counts of a step ago and adds one, and so does not wait.

    Should the script or a loss scaler have it count otherwise, the next step is right again.
    """

    def __init__(self) -> None:
        self.latest: dict[int, int] = {}
        self._on_device: dict[int, Tensor] = {}
        self._copy: HostCopy | None = None

    def follow(self, counts: Mapping[int, Tensor | int], stepped: Collection[int]) -> None:
        """After each step of the optimizer. The host waits only for tensors that it has not seen before."""
        on_device = {index: each for index, each in counts.items() if isinstance(each, Tensor) and not each.is_cpu}
        are_known = list(on_device) == list(self._on_device) and all(
            map(is_, on_device.values(), self._on_device.values())
        )
        earlier = self._read() if are_known else {}
        self._on_device = on_device
        self._copy = HostCopy(torch.cat([each.view(1) for each in on_device.values()])) if on_device else None
        self.latest = {index: int(each) for index, each in counts.items() if index not in on_device}
        if are_known:
            self.latest |= {index: count + (index in stepped) for index, count in earlier.items()}
        else:
            self.wait()

    def wait(self) -> None:
        """Make ``latest`` exact."""
        self.latest |= self._read()

    def _read(self) -> dict[int, int]:
        if self._copy is None:
            return {}
        return dict(zip(self._on_device, map(int, self._copy.wait().tolist()), strict=True))
