"""Buffers, such as BatchNorm's statistics, which each rank updates from its own batches."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.ops.reductions import checksum


class SharedBuffers:
    """DDP sends rank 0's buffers before every forward pass. Here that happens when the model is evaluated or saved.

    Each rank gets its own back for training, since some, like spectral norm's, steer it.
    """

    def __init__(self) -> None:
        self.own: dict[str, Tensor] = {}  # set aside, on the CPU
        self._swapped_in: dict[str, Tensor] = {}  # checksums

    @torch.no_grad()
    def swap_in_rank_0s(self, buffers: Mapping[str, Tensor], communicator: Communicator) -> None:
        """Collective. It costs a checksum for each buffer that is already the same."""
        sums = {name: int(checksum(buffer)) for name, buffer in buffers.items()}
        first, *others = communicator.all_gather_object(
            {name: (sums[name], list(buffers[name].shape)) for name in buffers}
        )
        for name, (first_sum, shape) in first.items():
            # A cache that a model grows on demand is no statistic.
            if any(name not in other or other[name][1] != shape for other in others):
                continue
            if any(other[name][0] != first_sum for other in others):
                if sums[name] != first_sum:
                    self.own.setdefault(name, buffers[name].to("cpu", copy=True))
                communicator.broadcast([buffers[name].data])
                self._swapped_in[name] = checksum(buffers[name]).cpu()

    @torch.no_grad()
    def restore_local(self, buffers: Mapping[str, Tensor]) -> None:
        for name, own in self.own.items():
            if name in buffers and buffers[name].shape == own.shape:
                was_replaced = name in self._swapped_in and checksum(buffers[name]).cpu() != self._swapped_in[name]
                if not was_replaced:
                    buffers[name].data.copy_(own)
        self.load({})

    def load(self, own: Mapping[str, Tensor]) -> None:
        """Set aside the buffers from a checkpoint."""
        self.own, self._swapped_in = dict(own), {}
