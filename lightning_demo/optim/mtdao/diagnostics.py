"""The paper's diagnostics, measured while the parameters are averaged. docs/mtdao.md defines them."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.engine import OptimizerState
from lightning_demo.optim.mtdao.buckets import Piece
from lightning_demo.optim.mtdao.rules import Rule, half_life
from lightning_demo.optim.mtdao.state import Entry, Slot

_SUMS = ("own", "mean", "momentum", "own_mean", "own_momentum", "drift", "information", "elements")


class Diagnostics:
    """They concern the slowest momentum, and cost one copy of it."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._slowest = max(zip(rule.betas, rule.momenta, strict=True), default=(0, ""))[1]
        self._before: dict[int, tuple[int, Tensor]] = {}  # by parameter, its count and momentum a period ago
        self._sums: dict[tuple[bool, str], Tensor] = {}

    def observe_momenta(self, slots: Sequence[Slot], state: OptimizerState) -> None:
        """Before an averaging. The momentum is ``kept + added``: what is left from a period ago, and the rest."""
        for slot, entry in self._with_momentum(slots, state):
            count, before = self._before.get(slot.index, (entry["step"], slot.weights))
            if numbers := range(count + 1, entry["step"] + 1):
                survival = prod(self._rule.decay(self._slowest, slot.group, number) for number in numbers)
                kept = before.to(slot.weights.device) * survival
                added = (entry[self._slowest] - kept).square().sum()
                ratio = torch.where(added > 0, kept.square().sum() / added, 0)
                elements = ratio.new_full((), kept.numel())
                self._add(slot, information=0.5 * ratio.log1p() * elements, elements=elements)

    def observe_change(self, piece: Piece, entry: Entry, own: Tensor, mean: Tensor) -> None:
        self._add(piece.slot, own=_dot(own, own), mean=_dot(mean, mean), own_mean=_dot(own, mean))
        self._add(piece.slot, drift=(own - mean).square().sum())
        if self._slowest in entry:
            momentum = piece.of(entry[self._slowest])  # it points against the change
            self._add(piece.slot, momentum=_dot(momentum, momentum), own_momentum=-_dot(own, momentum))

    def report(self, slots: Sequence[Slot], state: OptimizerState, topology: Topology) -> dict[str, float]:
        """After an averaging: the means over the workers. Collective."""
        sums = torch.zeros(len(_SUMS), dtype=torch.float64, device="cpu")
        for (is_sharded, name), value in self._sums.items():
            sums[_SUMS.index(name)] += value.item() / (1 if is_sharded else topology.intra_node.size)
        self._sums = {}
        own, mean, momentum, own_mean, own_momentum, drift, information, elements = topology.intra_node.sum_(sums)
        ratios = [own_mean / (own * mean).sqrt(), own_momentum / (own * momentum).sqrt(), information / elements]
        means = topology.replicate.sum_(torch.stack([*ratios, drift]).nan_to_num(0)) / topology.workers

        found = self._with_momentum(slots, state)
        self._before = {slot.index: (entry["step"], entry[self._slowest].clone()) for slot, entry in found}
        beta = max((self._rule.decay(self._slowest, slot.group, max(e["step"], 1)) for slot, e in found), default=0.0)
        return {
            "mtdao/half_life": half_life(beta),
            "mtdao/momentum_survival": beta**self._rule.weights_every,
            "mtdao/mutual_information": means[2].item(),
            "mtdao/drift": means[3].sqrt().item(),
            "mtdao/cosine_mean_change": means[0].item(),
            "mtdao/cosine_momentum": means[1].item(),
        }

    def _with_momentum(self, slots: Sequence[Slot], state: OptimizerState) -> list[tuple[Slot, Entry]]:
        return [(slot, state[slot.param]) for slot in slots if self._slowest in state.get(slot.param, ())]

    def _add(self, slot: Slot, **terms: Tensor) -> None:
        for name, term in terms.items():
            key = (slot.is_sharded, name)
            self._sums[key] = self._sums.get(key, 0) + term.double()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum()
