"""A parameter and its entry in ``optimizer.state``.

An entry appears with the first gradient on any worker. Its tensors are shaped like this rank's shard:

- ``anchor``: the weights after the last averaging, the same on every worker;
- ``momentum_<j>`` and ``second_moment``;
- ``outer_momentum`` and ``error``, for the Nesterov outer step and the compressed wire;
- ``sent_<name>``: a quantity as it was when its averaging began, while that runs in the background.

``step`` counts this worker's gradients. ``unshared`` names the quantities that they changed since each was last
averaged. ``sending`` and ``sent_step`` are the same two, as of the start of a background averaging.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import shards
from lightning_demo.optim.engine import Groups, OptimizerState
from lightning_demo.optim.mtdao.rules import WEIGHTS, Group, Rule

ANCHOR, OUTER_MOMENTUM, ERROR, SENT = "anchor", "outer_momentum", "error", "sent_"

Entry = dict[str, Any]


@dataclass(eq=False)
class Slot:
    index: int  # among all of the optimizer's parameters, as in its state_dict
    param: Tensor
    group: Group
    weights: Tensor  # this rank's shard of the parameter

    @property
    def is_sharded(self) -> bool:
        return shards.is_dtensor(self.param)

    def entry(self, state: OptimizerState) -> Entry:
        """Made if there is none, and brought along if the parameter has been moved or cast."""
        entry: Entry = state[self.param]
        if ANCHOR not in entry:
            entry.update({"step": 0, "unshared": (), **entry, ANCHOR: self.weights.clone()})
            self._bring_along(entry)
        elif (entry[ANCHOR].device, entry[ANCHOR].dtype) != (self.weights.device, self.weights.dtype):
            self._bring_along(entry)
        return entry

    def buffer(self, entry: Entry, name: str) -> Tensor:
        """The weights, or a tensor of the entry that starts from zero."""
        if name == WEIGHTS:
            return self.weights
        if name not in entry:
            entry[name] = new_buffer(self.weights, name)
        return entry[name]

    def _bring_along(self, entry: Entry) -> None:
        for name, value in entry.items():
            if isinstance(value, Tensor):
                entry[name] = value.to(self.weights.device, _dtype_of(self.weights, name))


def slots_of(groups: Groups) -> list[Slot]:
    slots: dict[int, Slot] = {}
    flat = [(group, param) for group in groups for param in group["params"]]
    for index, (group, param) in enumerate(flat):
        weights = shards.local(param)
        is_quantized_or_offloaded = weights.is_meta or type(weights) not in (Tensor, torch.nn.Parameter)
        if param.requires_grad or not is_quantized_or_offloaded:
            slots.setdefault(id(param), Slot(index, param, group, weights.detach()))  # it may be listed twice
    return list(slots.values())


def check_shards(slots: Sequence[Slot], rule: Rule, topology: Topology) -> None:
    for slot in slots:
        shards.check_sharding(slot.param, f"MT-DAO's parameter {slot.index}", topology)
        if rule.base == "muon" and len(shards.shard_shapes(slot.param)) > 1:
            raise ValueError(
                f"MT-DAO's base='muon' orthogonalises whole matrices, but parameter {slot.index} is sharded. Use AdamW"
                " or base='adam', or do not shard the model."
            )


def shard_holders(slots: Sequence[Slot], topology: Topology) -> Communicator | None:
    """The ranks that hold the other shards, if there are any."""
    sharded: Any = next((slot.param for slot in slots if slot.is_sharded), None)
    if sharded is None:
        return None
    return topology.intra_node if topology.intra_node.size > 1 else Communicator(sharded.device_mesh.get_group())


def new_buffer(weights: Tensor, name: str) -> Tensor:
    return torch.zeros_like(weights, dtype=_dtype_of(weights, name))


def _dtype_of(weights: Tensor, name: str) -> torch.dtype:
    return weights.dtype if name in (ANCHOR, SENT + WEIGHTS) else working_dtype(weights)


def working_dtype(weights: Tensor) -> torch.dtype:
    return torch.promote_types(weights.dtype, torch.float32)


def row_runs(weights: Tensor, size: int) -> list[slice]:
    """Runs of rows with at most ``size`` elements, or with one row.

    >>> row_runs(torch.ones(5, 10), 30)
    [slice(0, 3, None), slice(3, 6, None)]
    """
    if (elements := weights.numel()) <= size:
        return [slice(None)] if elements else []
    rows = max(size * len(weights) // elements, 1)
    return [slice(start, start + rows) for start in range(0, len(weights), rows)]


def device_of(trainable: Sequence[Slot]) -> torch.device:
    """Their one device, or an error if they cannot be trained."""
    device = trainable[0].weights.device if trainable else torch.device("cpu")
    for slot in trainable:
        if not slot.weights.is_floating_point():
            raise TypeError(
                f"MT-DAO trains real floating-point parameters, but parameter {slot.index} is {slot.weights.dtype}."
                " Store a complex weight with torch.view_as_real."
            )
        if slot.weights.device != device:
            raise ValueError(
                f"MT-DAO needs an optimizer's parameters on one device, but found {device} and {slot.weights.device}."
                " Move the model to one device, or use one optimizer for each."
            )
    return device
