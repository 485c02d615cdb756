"""Carrying on from the state of torch's Adam, SGD or Muon, as a run under DDP leaves it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_demo.optim import shards
from lightning_demo.optim.mtdao.rules import SECOND_MOMENT, Rule
from lightning_demo.optim.mtdao.state import Entry, Slot, new_buffer


def adopt(rule: Rule, slot: Slot, foreign: Mapping[str, Any]) -> Entry | None:
    """The moments and their count, or ``None`` if the state is of no use to this rule."""
    if rule.base == "sgdm" or (rule.base == "muon" and "momentum_buffer" in foreign):
        return _from_buffer(rule, slot, foreign)
    first, second = _read(slot, foreign, "exp_avg"), _read(slot, foreign, "exp_avg_sq")
    if first is None or second is None or not (count := int(foreign.get("step", 0))):
        return None
    beta1, beta2 = map(float, slot.group.get("betas", (0.9, 0.999)))
    first /= 1 - beta1**count
    second /= 1 - beta2**count
    if rule.base == "adopt":
        first /= second.sqrt().clamp_(min=rule.eps(slot.group))
    entry = {"step": count, **_momenta(rule, slot, first, beta1, count)}
    return {**entry, SECOND_MOMENT: second} if rule.has_second_moment else entry


def _from_buffer(rule: Rule, slot: Slot, foreign: Mapping[str, Any]) -> Entry | None:
    if (buffer := _read(slot, foreign, "momentum_buffer")) is None:
        return None
    if rule.follows_sgd:
        return {"step": 1, rule.momenta[0]: buffer}
    beta = float(slot.group.get("momentum", 0.9))
    count = round(1 / max(1 - beta, 1e-3))  # these keep none, so take the length of their memory
    average = buffer if rule.family == "muon" else buffer * (1 - beta)  # SGD's is a sum
    return {"step": count, **_momenta(rule, slot, average, beta, count)}


def _momenta(rule: Rule, slot: Slot, average: Tensor, beta: float, count: int) -> dict[str, Tensor]:
    """A short average is only the latest part of a long one. At full weight, its noise would last as long."""
    return {
        name: average * min((1 - rule.decay(name, slot.group, count + 1)) / max(1 - beta, 1e-12), 1)
        for name in rule.momenta
    }


def _read(slot: Slot, foreign: Mapping[str, Any], name: str) -> Tensor | None:
    value = foreign.get(name)
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape != slot.param.shape:
        return None
    if slot.is_sharded and not shards.is_dtensor(value):
        value = torch.narrow(value, 0, shards.first_row(slot.param), len(slot.weights))
    return new_buffer(slot.weights, name).copy_(shards.local(value))
