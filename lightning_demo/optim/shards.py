"""Parameters that FSDP2 has cut into rows: each rank works on the plain tensor that it holds."""

import sys
from typing import Any

import torch
from torch import Tensor

# The second is its name in torch 2.4. A program that has imported neither has no DTensor, and is spared the import.
_MODULES = ("torch.distributed.tensor", "torch.distributed._tensor")


def is_dtensor(tensor: Tensor) -> bool:
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return False
    return any(isinstance(tensor, getattr(sys.modules.get(name), "DTensor", ())) for name in _MODULES)


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this rank, which shares its storage and is outside autograd. Any other tensor as it is.

    >>> weight = torch.ones(3)
    >>> local(weight) is weight, first_row(weight)
    (True, 0)
    """
    if not is_dtensor(tensor):
        return tensor
    dtensor: Any = tensor
    with torch.no_grad():
        shard: Tensor = dtensor.to_local()
    return shard.detach() if shard.requires_grad else shard


def first_row(tensor: Tensor) -> int:
    """Where :func:`local` starts along the first dimension. An empty shard starts at the end."""
    if not is_dtensor(tensor):
        return 0
    dtensor: Any = tensor
    mesh, start, rows = dtensor.device_mesh, 0, tensor.shape[0] if tensor.ndim else 0
    for dim, placement in enumerate(dtensor.placements):
        if placement.is_shard(0):
            most = -(-rows // mesh.size(dim))  # as torch.chunk cuts
            skipped = min(most * mesh.get_local_rank(dim), rows)
            start, rows = start + skipped, min(most, rows - skipped)
    return start
