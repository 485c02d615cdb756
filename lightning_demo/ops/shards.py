"""Parameters that FSDP2 has cut into rows: each rank works on the plain tensor that it holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_demo.torch_patches import is_dtensor, shard_of

_SHARD = "dtensor_shard"


def local(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this rank, which shares its storage and is outside autograd. Any other tensor as it is.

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
    return int(dtensor.device_mesh.get_coordinate()[0]) if is_dtensor(tensor) else 0


def replicated_like(value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """A value that all ranks share, as a DTensor if any of these is one."""
    like: Any = next(filter(is_dtensor, tensors), None)
    return value if like is None else type(like.data).from_local(value, like.device_mesh, _placements([None]))


def with_plain_tensors(value: Any) -> Any:
    """A copy of nested dicts and lists that ``weights_only`` can load: each DTensor is its shard and its layout."""
    if isinstance(value, Tensor) and is_dtensor(value):
        dtensor: Any = value
        dims = [each.dim if each.is_shard() else None for each in dtensor.placements]
        if any(each.is_partial() for each in dtensor.placements):
            return with_plain_tensors(dtensor.redistribute(placements=_placements(dims)))
        return {_SHARD: local(value), "dims": dims, "shape": list(value.shape), "stride": list(value.stride())}
    if isinstance(value, dict):
        return {name: with_plain_tensors(each) for name, each in value.items()}
    return list(map(with_plain_tensors, value)) if isinstance(value, list) else value


def with_dtensors(value: Any, params: Sequence[Tensor]) -> Any:
    """The inverse of :func:`with_plain_tensors`, on the mesh of these parameters."""
    if isinstance(value, dict) and _SHARD in value:
        like: Any = next(filter(is_dtensor, params), None)
        if like is None:
            raise ValueError("The optimizer's state was saved in shards. Shard the model, or load its weights alone.")
        layout = {"shape": torch.Size(value["shape"]), "stride": tuple(value["stride"])}
        return type(like.data).from_local(value[_SHARD], like.device_mesh, _placements(value["dims"]), **layout)
    if isinstance(value, dict):
        return {name: with_dtensors(each, params) for name, each in value.items()}
    return [with_dtensors(each, params) for each in value] if isinstance(value, list) else value


def _placements(dims: Sequence[int | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard  # it loads slowly, and only programs with shards come here

    return [Replicate() if dim is None else Shard(dim) for dim in dims]
