"""The paper's diagnostics, measured while the parameters are averaged. docs/reference.md defines them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.mtdao.rules import MTDAORule, half_life
from lightning_demo.sync.params import Entry, Param, State
from lightning_demo.sync.wires import Segment

_SUMS = ("own", "mean", "momentum", "own_mean", "own_momentum", "drift", "information", "elements")


class Diagnostics:
    """They concern the slowest momentum, and cost one copy of it."""

    def __init__(self, rule: MTDAORule) -> None:
        self._rule = rule
        self._slowest = max(zip(rule.betas, rule.momenta, strict=True), default=(0, ""))[1]
        self._before: dict[int, tuple[int, Tensor]] = {}  # by parameter, its count and momentum a period ago
        self._sums: dict[tuple[bool, str], Tensor] = {}

    def observe_momenta(self, params: Sequence[Param], state: State) -> None:
        """Before an averaging. The momentum is ``kept + added``: what is left from a period ago, and the rest."""
        for param, entry in self._with_momentum(params, state):
            count, before = self._before.get(param.index, (entry["step"], param.weights))
            if count < entry["step"]:
                survival = self._rule.survival(self._slowest, param.group, count, entry["step"])
                kept = before.to(param.weights.device) * survival
                added = (entry[self._slowest] - kept).square().sum()
                ratio = torch.where(added > 0, kept.square().sum() / added, 0)
                elements = ratio.new_full((), kept.numel())
                self._add(param, information=0.5 * ratio.log1p() * elements, elements=elements)

    def observe_change(self, segment: Segment, entry: Entry, own: Tensor, mean: Tensor) -> None:
        self._add(segment.param, own=_dot(own, own), mean=_dot(mean, mean), own_mean=_dot(own, mean))
        self._add(segment.param, drift=(own - mean).square().sum())
        if self._slowest in entry:
            momentum = segment.of(entry[self._slowest])  # it points against the change
            self._add(segment.param, momentum=_dot(momentum, momentum), own_momentum=-_dot(own, momentum))

    def report(self, params: Sequence[Param], state: State, topology: Topology, period: int) -> dict[str, float]:
        """After an averaging: the means over the workers. Collective."""
        sums = torch.zeros(len(_SUMS), dtype=torch.float64, device="cpu")
        for (is_sharded, name), value in self._sums.items():
            sums[_SUMS.index(name)] += value.item() / (1 if is_sharded else topology.intra_node.size)
        self._sums = {}
        own, mean, momentum, own_mean, own_momentum, drift, information, elements = topology.intra_node.sum_(sums)
        ratios = [own_mean / (own * mean).sqrt(), own_momentum / (own * momentum).sqrt(), information / elements]
        means = topology.replicate.sum_(torch.stack([*ratios, drift]).nan_to_num(0)) / topology.workers

        found = self._with_momentum(params, state)
        self._before = {param.index: (entry["step"], entry[self._slowest].clone()) for param, entry in found}
        beta = max((self._rule.decay(self._slowest, param.group, max(e["step"], 1)) for param, e in found), default=0.0)
        return {
            "mtdao/half_life": half_life(beta),
            "mtdao/momentum_survival": beta**period,
            "mtdao/mutual_information": means[2].item(),
            "mtdao/drift": means[3].sqrt().item(),
            "mtdao/cosine_mean_change": means[0].item(),
            "mtdao/cosine_momentum": means[1].item(),
        }

    def _with_momentum(self, params: Sequence[Param], state: State) -> list[tuple[Param, Entry]]:
        return [(param, state[param.tensor]) for param in params if self._slowest in state.get(param.tensor, ())]

    def _add(self, param: Param, **terms: Tensor) -> None:
        for name, term in terms.items():
            key = (param.is_sharded, name)
            self._sums[key] = self._sums.get(key, 0) + term.double()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum()
