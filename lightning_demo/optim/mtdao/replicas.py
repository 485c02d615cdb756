"""Keeping equal what every worker must have in common."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.engine import Groups, OptimizerState
from lightning_demo.optim.mtdao.rules import WEIGHTS
from lightning_demo.optim.mtdao.stash import checksum_of
from lightning_demo.optim.mtdao.state import ANCHOR, OUTER_MOMENTUM, Slot


def copy_first_workers(slots: Sequence[Slot], topology: Topology) -> None:
    _from_first_worker(Communicator.broadcast, slots, topology, lambda slot: slot.weights)


def set_learning_rates(groups: Groups, lrs: Sequence[float]) -> None:
    for group, lr in zip(groups, lrs, strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            cast(dict[str, Any], group)["lr"] = lr


def checksum(slot: Slot, state: OptimizerState) -> int:
    return checksum_of(_last_agreed(slot, state))


def differ(checksums: Sequence[int], slot: Slot, topology: Topology) -> bool:
    """From every rank's :func:`checksum`."""
    places = topology.intra_node.size if slot.is_sharded else 1
    return any(value != checksums[rank % places] for rank, value in enumerate(checksums))


def repair_anchors(slots: Sequence[Slot], state: OptimizerState, topology: Topology) -> None:
    """Give every worker the first one's anchors. Weights that have moved since stay, and count as its change."""
    _from_first_worker(Communicator.broadcast_changed, slots, topology, lambda slot: _last_agreed(slot, state))
    for slot in slots:
        if state.get(slot.param):
            slot.entry(state)[ANCHOR].copy_(_last_agreed(slot, state))


def repair_outer_momentum(slots: Sequence[Slot], state: OptimizerState, topology: Topology) -> None:
    _from_first_worker(
        Communicator.broadcast_changed, slots, topology, lambda slot: slot.buffer(slot.entry(state), OUTER_MOMENTUM)
    )


def _from_first_worker(
    send: Callable[[Communicator, list[Tensor]], None],
    slots: Sequence[Slot],
    topology: Topology,
    tensor_of: Callable[[Slot], Tensor],
) -> None:
    for communicator, is_sharded in ((topology.world, False), (topology.replicate, True)):
        send(
            communicator, [tensor_of(slot) for slot in slots if slot.is_sharded == is_sharded and slot.weights.numel()]
        )


def _last_agreed(slot: Slot, state: OptimizerState) -> Tensor:
    """A worker that has not stepped the parameter since still holds these weights."""
    has_moved = WEIGHTS in state.get(slot.param, {}).get("unshared", ())
    return slot.entry(state)[ANCHOR] if has_moved else slot.weights
