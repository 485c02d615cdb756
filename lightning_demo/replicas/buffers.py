"""Buffers, such as BatchNorm's statistics, which each rank updates from its own batches.

DDP sends rank 0's buffers before every forward pass. Here that happens when the model is evaluated or saved. Each rank
gets its own back for training, since some, like spectral norm's, steer it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.ops.reductions import checksum


class SharedBuffers:
    def __init__(self, own: Mapping[str, Tensor] | None = None) -> None:
        self.own = dict(own or {})  # set aside, on the CPU
        self._checksums: dict[str, Tensor] = {}  # of what was swapped in

    @torch.no_grad()
    def swap_in_rank_0s(self, buffers: Mapping[str, Tensor], communicator: Communicator) -> None:
        """Collective. It costs a checksum for each buffer that is already the same."""
        sums = {name: int(checksum(buffer)) for name, buffer in buffers.items()}
        summary = {name: (sums[name], list(buffers[name].shape)) for name in buffers}
        first, *others = communicator.all_gather_object(summary)
        for name, (first_sum, shape) in first.items():
            # A cache that a model grows on demand is no statistic.
            if any(name not in other or other[name][1] != shape for other in others):
                continue
            if any(other[name][0] != first_sum for other in others):
                if sums[name] != first_sum:
                    self.own.setdefault(name, buffers[name].to("cpu", copy=True))
                communicator.broadcast([buffers[name].data])
                self._checksums[name] = checksum(buffers[name]).cpu()

    @torch.no_grad()
    def restore_local(self, buffers: Mapping[str, Tensor]) -> None:
        """What the script has written in the meantime stays."""
        for name, own in self.own.items():
            if name in buffers and buffers[name].shape == own.shape:
                was_written = name in self._checksums and checksum(buffers[name]).cpu() != self._checksums[name]
                if not was_written:
                    buffers[name].data.copy_(own)
        self.own, self._checksums = {}, {}
