"""Buffers, such as BatchNorm's statistics, which each rank updates from its own batches.

DDP sends rank 0's buffers before every forward pass. Here that happens when the model is evaluated or saved. Each rank
gets its own back for training, since some, like spectral norm's, steer it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.stash import Stash


class SharedBuffers:
    def __init__(self, own: Mapping[str, Tensor] | None = None) -> None:
        self._stash: Stash[str] = Stash()
        self._stash.own = dict(own or {})

    @property
    def own(self) -> dict[str, Tensor]:
        """What is set aside, on the CPU."""
        return self._stash.own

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
                self._stash.forget_shared([name])
                self._stash.note_shared({name: buffers[name]})

    @torch.no_grad()
    def restore_local(self, buffers: Mapping[str, Tensor]) -> None:
        """What the script has written in the meantime stays."""
        held = {name: buffers[name].data for name in self.own if name in buffers}
        if held:
            self._stash.note_shared(held)  # after a load, whatever they hold counts as shared
            self._stash.put_back(held, self._stash.are_written(held))
        self._stash = Stash()
