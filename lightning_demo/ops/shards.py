"""Parameters that FSDP2 has cut into rows: each rank works on the plain tensor that it holds."""

from typing import Any

from torch import Tensor

from lightning_demo.torch_patches import is_dtensor, shard_of


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this rank, which shares its storage and is outside autograd. Any other tensor as it is.

    >>> import torch
    >>> weight = torch.ones(3)
    >>> local(weight) is weight, first_row(weight)
    (True, 0)
    """
    if not is_dtensor(tensor):
        return tensor
    shard = shard_of(tensor)
    return shard.detach() if shard.requires_grad else shard


def first_row(tensor: Tensor) -> int:
    """Where :func:`local` starts along the first dimension. An empty shard starts at the end."""
    return sum(shape[0] for shape in shard_shapes(tensor)[: shard_number(tensor)])


def own_rows(whole: Tensor, param: Tensor) -> Tensor:
    """The part of a tensor with the parameter's shape, sharded or not, that matches this rank's shard of it."""
    if is_dtensor(param) and not is_dtensor(whole):
        return whole.narrow(0, first_row(param), len(local(param)))
    return local(whole)


def shard_shapes(tensor: Tensor) -> list[tuple[int, ...]]:
    """The shape of each rank's shard. A tensor that is not sharded has one."""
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
