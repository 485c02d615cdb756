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


@torch.no_grad()
def swap_in_rank_0s(buffers: Mapping[str, Tensor], stash: Stash[str], communicator: Communicator) -> None:
    """Collective. It costs a checksum for each buffer that is already the same."""
    sums = {name: int(checksum(buffer)) for name, buffer in buffers.items()}
    first, *others = communicator.all_gather_object({name: (sums[name], list(buffers[name].shape)) for name in buffers})
    for name, (first_sum, shape) in first.items():
        # A cache that a model grows on demand is no statistic.
        if any(name not in other or other[name][1] != shape for other in others):
            continue
        if any(other[name][0] != first_sum for other in others):
            if sums[name] != first_sum:
                stash.own.setdefault(name, buffers[name].to("cpu", copy=True))
            communicator.broadcast([buffers[name].data])
            stash.checksums[name] = checksum(buffers[name]).cpu()


@torch.no_grad()
def restore_local(buffers: Mapping[str, Tensor], stash: Stash[str]) -> None:
    held = {name: buffers[name].data for name in stash.own if name in buffers}
    stash.put_back(held, stash.overwritten(held))
    stash.checksums = {}
