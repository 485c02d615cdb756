"""An optimizer's parameters, and those that no method can train."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.ops import shards
from lightning_demo.torch_patches import is_dtensor

Group = Mapping[str, Any]
Entry = dict[str, Any]
State = MutableMapping[Tensor, Entry]

ENGINE_ATTRIBUTE = "_demo_engine"  # of an optimizer. The frameworks' proxies pass it on

# For each optimizer, by id: the parameters that are outside the wrapped models, and so belong to this rank.
RANK_OWNED: "WeakKeyDictionary[Any, dict[int, Tensor]]" = WeakKeyDictionary()


@dataclass(eq=False)
class Param:
    tensor: Tensor
    index: int  # among all of the optimizer's parameters, as in its state_dict
    group: Group
    group_index: int = 0

    @cached_property
    def weights(self) -> Tensor:
        """This rank's shard, outside autograd. It does not follow a later change of ``tensor.data``."""
        return shards.local(self.tensor).detach()

    @cached_property
    def fan_in(self) -> int:
        return max(prod(self.tensor.shape[1:]), 1)

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.tensor.dtype, torch.float32)

    @property
    def is_sharded(self) -> bool:
        return is_dtensor(self.tensor)

    @property
    def is_plain(self) -> bool:
        """Neither quantized nor offloaded, so that its bits can be compared and copied."""
        return not self.tensor.is_meta and type(shards.local(self.tensor)) in (Tensor, torch.nn.Parameter)

    def dense_gradient(self) -> Tensor | None:
        gradient = self.tensor.grad
        if gradient is None or (type(gradient) is Tensor and not gradient.is_sparse):
            return gradient
        dense = gradient.to_dense() if gradient.is_sparse else shards.local(gradient)
        if dense.shape != shards.local(self.tensor).shape:
            raise ValueError(
                f"The gradient of parameter {self.index} is not sharded like the parameter. Shard the model with"
                " fully_shard, or redistribute the gradient to Shard(0) before the step."
            )
        return dense


class ParamSet:
    """The parameters at one moment, each once. Every rank has the same, whatever part of each it holds.

    A frozen one that has ``state`` counts as ``trainable``, so that toggling ``requires_grad`` changes nothing.
    Those that belong to one rank are left out.
    """

    def __init__(self, groups: Sequence[Group], state: State | None = None, keep_empty: bool = True) -> None:
        self.groups = groups
        found: dict[int, Param] = {}  # a tied weight may be listed twice
        left_out = rank_owned(groups)
        flat = ((number, group, tensor) for number, group in enumerate(groups) for tensor in group["params"])
        for index, (number, group, tensor) in enumerate(flat):
            if (keep_empty or tensor.numel()) and id(tensor) not in left_out:
                found.setdefault(id(tensor), Param(tensor, index, group, number))
        self.all = list(found.values())
        self.trainable: list[Param] = []
        self.frozen: list[Param] = []
        for param in self.all:
            trains = param.tensor.requires_grad or param.tensor.grad is not None or (state and state.get(param.tensor))
            (self.trainable if trains else self.frozen).append(param)

    @property
    def device(self) -> torch.device:
        return self.trainable[0].tensor.device if self.trainable else torch.device("cpu")

    def signature(self) -> list[Any]:
        """It changes unless the same tensors, on the same devices, are trainable and frozen in the same groups."""
        params = [
            (p.index, p.group_index, id(p.tensor), p.tensor.shape, p.tensor.dtype, p.tensor.device)
            for p in self.trainable + self.frozen
        ]
        return [len(self.groups), len(self.trainable), params]

    def check_supported(self, title: str, topology: Topology) -> None:
        for param in self.all:
            check_sharding(param.tensor, f"{title}'s parameter {param.index}", topology)
        self.check_trainable(title)

    def check_trainable(self, title: str) -> None:
        device = self.device
        for param in self.trainable:
            tensor = param.tensor
            if not tensor.is_floating_point():
                raise TypeError(
                    f"{title} trains real floating-point parameters, but parameter {param.index} is {tensor.dtype}."
                    " Store a complex weight with torch.view_as_real."
                )
            if tensor.device != device:
                raise ValueError(
                    f"{title} needs an optimizer's parameters on one device, but found {device} and {tensor.device}."
                    " Move the model to one device, or use one optimizer for each."
                )


def tensors_of(groups: Iterable[Group]) -> list[Tensor]:
    """In the order of their indices in a state dict."""
    return [tensor for group in groups for tensor in group["params"]]


def rank_owned(groups: Sequence[Group]) -> Mapping[int, Tensor]:
    """Of the optimizer that has these groups."""
    return next((own for optimizer, own in RANK_OWNED.items() if optimizer.param_groups is groups), {})


def describe(params: Iterable[Param], topology: Topology, label: str = "parameter") -> dict[str, str]:
    """What must be the same on every rank."""
    description = {}
    for param in params:
        tensor = param.tensor
        text = f"{list(tensor.shape)} {tensor.dtype} in group {param.group_index}"
        if param.is_sharded:
            # Where each rank is a worker, all must hold the same shard.
            which = f"shard {shards.shard_number(tensor)}" if topology.intra_node.size == 1 else "one"
            text += f", {which} of {len(shards.shard_shapes(tensor))} shards"
        description[f"{label} {param.index}"] = text
    return description


def refuse_muon_on_shards(matrices: Iterable[Param], title: str, option: str) -> None:
    for param in matrices:
        if len(shards.shard_shapes(param.tensor)) > 1:
            raise ValueError(
                f"{title}'s {option}='muon' orthogonalises whole matrices, but parameter {param.index} is sharded."
                f" Use AdamW or {option}='adam', or do not shard the model."
            )


def check_sharding(tensor: Tensor, name: str, topology: Topology) -> None:
    """Refuse a tensor unless it is whole, or cut into rows among the ranks of one worker."""
    fix = "Use FSDP2 with a mesh of one node's ranks, as in fully_shard(model, mesh=mesh['shard'])"
    if type(tensor).__name__ == "FlatParameter":
        raise TypeError(f"{name} is a FlatParameter of FSDP1, which hides the weights' shapes. {fix}.")
    if not is_dtensor(tensor):
        return
    placements, ranks = cast(Any, tensor).placements, cast(Any, tensor).device_mesh.mesh.flatten().tolist()
    if [(type(placement).__name__, placement.is_shard(0)) for placement in placements] != [("Shard", True)]:
        raise TypeError(
            f"{name} has the placements {placements}, and only (Shard(dim=0),) is supported. {fix}, without tensor"
            " parallelism, a replicate dimension or shard_placement_fn."
        )
    if len(set(ranks) & set(topology.replicate.global_ranks)) > 1:
        raise ValueError(
            f"{name} is sharded over ranks {ranks}, which belong to different workers. {fix}, and make each node one"
            " worker: a plain optimizer needs process_group=mesh['replicate'].get_group()."
        )
    worker = topology.intra_node.global_ranks
    if worker and ranks != worker:
        raise ValueError(f"{name} is sharded over ranks {ranks}, but its worker is ranks {worker}. {fix}.")
