"""Which of an optimizer's parameters DeMo trains, and which it refuses."""

from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import shards
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.engine import Groups, OptimizerState

Member = tuple[int, int, Tensor]  # index, group, parameter


class Roster:
    """An optimizer's parameters at one moment. Every rank has the same, whatever part of each it works on.

    ``members`` have a place in the packets. One that has trained keeps its place when frozen, so that toggling
    ``requires_grad`` costs nothing. The others are ``frozen``.
    """

    def __init__(self, groups: Groups, state: OptimizerState) -> None:
        flat = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
        # A tied weight may be listed twice.
        found = {id(param): (index, number, param) for index, (number, param) in enumerate(flat) if param.numel()}
        self.groups = len(groups)
        self.members: list[Member] = []
        self.frozen: list[Member] = []
        for member in found.values():
            param = member[2]
            trains = param.requires_grad or param.grad is not None or state.get(param)
            (self.members if trains else self.frozen).append(member)
        self._marks = _marks(groups)
        self.signature = (
            self.groups,
            len(self.members),
            [(index, group, id(p), p.shape, p.dtype, p.device) for index, group, p in self.members + self.frozen],
        )

    def is_current(self, groups: Groups, state: OptimizerState) -> bool:
        """True only if a new roster would be the same, at a fraction of the cost of making one."""
        return _marks(groups) == self._marks and not any(p.grad is not None or state.get(p) for _, _, p in self.frozen)

    def watched(self) -> list[Member]:
        """The parameters that take turns to be compared between ranks: all but offloaded and quantised ones."""
        devices = {param.device for _, _, param in self.members}
        return self.members + [
            (index, group, param)
            for index, group, param in self.frozen
            if param.device in devices and type(shards.local(param)) in (Tensor, torch.nn.Parameter)
        ]

    def describe(self, topology: Topology) -> dict[str, Any]:
        """What must be the same on every rank."""
        description: dict[str, Any] = {"the number of parameter groups": self.groups}
        for at, (index, group, param) in enumerate(self.watched()):
            text = f"{list(param.shape)} {param.dtype} in group {group}"
            if shards.is_dtensor(param):
                # A lone rank's peers all hold the same shard.
                which = f"shard {shards.shard_number(param)}" if topology.intra_node.size == 1 else "one"
                text += f", {which} of {len(shards.shard_shapes(param))} shards"
            description[f"{'trainable' if at < len(self.members) else 'frozen'} parameter {index}"] = text
        return description

    def check_supported(self, rule: Rule, topology: Topology) -> None:
        for index, _, param in self.members + self.frozen:
            shards.check_sharding(param, f"DeMo's parameter {index}", topology)
        for index, _, param in self.members:
            if not param.is_floating_point():
                raise TypeError(
                    f"DeMo trains real floating-point parameters, but parameter {index} is {param.dtype}."
                    " Store a complex weight with torch.view_as_real."
                )
            if param.device != (device := self.members[0][2].device):
                raise ValueError(
                    f"DeMo needs an optimizer's parameters on one device, but found {device} and {param.device}."
                    " Move the model to one device, or use one optimizer for each."
                )
            is_cut = len(shards.shard_shapes(param)) > 1
            if is_cut and rule.update == "muon" and not Tiling.of(param.shape, rule.options.chunk).is_vector:
                raise ValueError(
                    f"DeMo's update='muon' orthogonalises whole matrices, but parameter {index} is sharded. Use"
                    " AdamW or update='adam', or do not shard the model."
                )


def _marks(groups: Groups) -> list[Any]:
    return [[(id(p), p.requires_grad, p.shape, p.dtype, p.device) for p in group["params"]] for group in groups]
