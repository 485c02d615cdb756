"""A worker's own weights, kept on the CPU while the model holds others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import checksum
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.optim.mtdao.buckets import fill_buckets
from lightning_demo.optim.mtdao.route import Route
from lightning_demo.optim.mtdao.rules import WEIGHTS
from lightning_demo.optim.mtdao.state import Slot, working_dtype
from lightning_demo.optim.mtdao.wires import DenseWire


class Stashed(NamedTuple):
    own: Tensor
    stand_ins: frozenset[int]  # checksums. A parameter with any other has been overwritten on purpose

    def is_replaced_by(self, weights: Tensor) -> bool:
        return checksum_of(weights) in self.stand_ins


Stash = dict[int, Stashed]  # by parameter


def checksum_of(weights: Tensor) -> int:
    return int(checksum(weights)) if weights.numel() else 0


def swap_in_mean(slots: Sequence[Slot], topology: Topology, traffic: Traffic) -> Stash:
    """Collective. The weights themselves are summed, in full precision, so the result depends on no other state."""
    own = [slot.weights.to("cpu", copy=True) for slot in slots]
    wanted = [(WEIGHTS, slot) for slot in slots]
    for (dtype, is_sharded), pieces in fill_buckets(wanted, lambda _, s: (working_dtype(s.weights), s.is_sharded)):
        parts = [piece.of(piece.slot.weights) for piece in pieces]
        sums = DenseWire(dtype).start(Route(topology, traffic, is_sharded), parts, parts)
        for part, result in zip(parts, sums.results(), strict=True):
            part.copy_(result.total.div_(topology.workers))
    return {
        slot.index: Stashed(weights, frozenset([checksum_of(slot.weights)]))
        for slot, weights in zip(slots, own, strict=True)
    }


@torch.no_grad()
def swap_back(stash: Stash, slots: Sequence[Slot]) -> None:
    for slot in slots:
        if (stashed := stash.get(slot.index)) and stashed.is_replaced_by(slot.weights):
            slot.weights.copy_(stashed.own)
