"""Keeping equal what every worker must have in common."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from lightning_demo.comm.team import Team
from lightning_demo.optim import shards
from lightning_demo.optim.engine import Groups, OptimizerState
from lightning_demo.optim.mtdao.rules import WEIGHTS
from lightning_demo.optim.mtdao.stash import checksum_of
from lightning_demo.optim.mtdao.state import ANCHOR, Slot


def check_shards(slots: Sequence[Slot], team: Team) -> None:
    """Collective, once the ranks are known to have the same parameters."""
    if cuts := [(shards.first_row(slot.param), list(slot.weights.shape)) for slot in slots if slot.is_sharded]:
        everyones = team.everyone.all_gather_object(cuts)
        if any(theirs != everyones[rank % team.node.size] for rank, theirs in enumerate(everyones)):
            raise ValueError(
                "MT-DAO needs a whole model in each worker, but this one is sharded across workers. Shard it over"
                " the ranks of one worker only."
            )


def copy_first_workers(slots: Sequence[Slot], team: Team) -> None:
    team.everyone.broadcast(slot.weights for slot in slots if not slot.is_sharded)
    team.lane.broadcast(slot.weights for slot in slots if slot.is_sharded)


def set_learning_rates(groups: Groups, lrs: Sequence[float]) -> None:
    for group, lr in zip(groups, lrs, strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)
        else:
            cast(dict[str, Any], group)["lr"] = lr


def checksum(slot: Slot, state: OptimizerState) -> int:
    return checksum_of(_common(slot, state))


def differ(checksums: Sequence[int], slot: Slot, team: Team) -> bool:
    """From every rank's :func:`checksum`."""
    places = team.node.size if slot.is_sharded else 1
    return any(value != checksums[rank % places] for rank, value in enumerate(checksums))


def repair(slots: Sequence[Slot], state: OptimizerState, team: Team) -> None:
    """Give every worker the first one's anchors. Its own weights stay, and count as its change. Collective."""
    slots = [slot for slot in slots if slot.weights.numel()]
    team.everyone.broadcast_changed(_common(slot, state) for slot in slots if not slot.is_sharded)
    team.lane.broadcast_changed(_common(slot, state) for slot in slots if slot.is_sharded)
    for slot in slots:
        if state.get(slot.param):
            slot.entry(state)[ANCHOR].copy_(_common(slot, state))


def _common(slot: Slot, state: OptimizerState) -> Tensor:
    """The last agreed weights. A worker that has not stepped since still holds them."""
    has_moved = WEIGHTS in state.get(slot.param, {}).get("unshared", ())
    return slot.entry(state)[ANCHOR] if has_moved else slot.weights
