"""Parameters that FSDP2 has cut into rows: each rank works on the plain tensor that it holds."""

import sys
from typing import Any

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology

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
    shard: Tensor = dtensor._local_tensor  # to_local() takes many times as long, for each parameter of each step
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


def shard_shapes(tensor: Tensor) -> list[tuple[int, ...]]:
    """The shape on each rank of a DTensor that passes :func:`check_sharding`. Any other tensor's own shape."""
    if not is_dtensor(tensor):
        return [tuple(tensor.shape)]
    dtensor: Any = tensor
    (rows, *rest), count = tensor.shape, dtensor.device_mesh.size()
    most = -(-rows // count)
    return [(min(max(rows - most * place, 0), most), *rest) for place in range(count)]


def shard_number(tensor: Tensor) -> int:
    """This rank's place in :func:`shard_shapes`."""
    dtensor: Any = tensor
    return int(dtensor.device_mesh.get_local_rank()) if is_dtensor(tensor) else 0


def check_sharding(tensor: Tensor, name: str, topology: Topology) -> None:
    """Refuse a tensor unless it is whole, or cut into rows among the ranks of one worker."""
    fix = "Use FSDP2 with a mesh of one node's ranks, as in fully_shard(model, mesh=mesh['shard'])"
    if type(tensor).__name__ == "FlatParameter":
        raise TypeError(f"{name} is a FlatParameter of FSDP1, which hides the weights' shapes. {fix}.")
    if not is_dtensor(tensor):
        return
    dtensor: Any = tensor
    placements, ranks = dtensor.placements, dtensor.device_mesh.mesh.flatten().tolist()
    if [(type(placement).__name__, placement.is_shard(0)) for placement in placements] != [("Shard", True)]:
        raise TypeError(
            f"{name} has the placements {placements}, and only (Shard(dim=0),) is supported. {fix}, without tensor"
            " parallelism, a replicate dimension or shard_placement_fn."
        )
    if len(set(ranks) & set(_ranks_of(topology.replicate))) > 1:
        raise ValueError(
            f"{name} is sharded over ranks {ranks}, which belong to different workers. {fix}, and make each node one"
            " worker: a plain optimizer needs process_group=mesh['replicate'].get_group()."
        )
    if topology.intra_node.size > 1 and ranks != _ranks_of(topology.intra_node):
        raise ValueError(
            f"{name} is sharded over ranks {ranks}, but its worker is ranks {_ranks_of(topology.intra_node)}. {fix}."
        )


def _ranks_of(communicator: Communicator) -> list[int]:
    if communicator.size == 1:
        return []
    return (
        list(range(communicator.size))
        if communicator.group is None
        else torch.distributed.get_process_group_ranks(communicator.group)
    )
