"""Under ``overlap``: the packets that have been sent but not applied, and their place in a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator, Pending
from lightning_demo.optim.demo.checkpoint import add_runs_, held_tiles
from lightning_demo.optim.demo.overflow import Overflow
from lightning_demo.optim.demo.plan import Bodies, Plan
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.engine import OptimizerState

_DECODED_WITH = ("topk", "value_bits", "preset", "update")  # of the options that may change on a load

Saved = dict[str, Any]


@dataclass(frozen=True)
class Flight:
    packets: Pending  # of this rank's lane
    step: int
    scaled: bool


def save(flight: Flight, plan: Plan, node: Communicator) -> Saved:
    """What this rank's lane has sent, by parameter and tile. It waits for the exchange, and starts none."""
    packets, tiles = flight.packets().cpu(), {}
    for layout, start in ((plan.share, plan.format.size), (plan.own, plan.own_at)):
        for slot, span in layout.spans.items():
            first = held_tiles(slot.owner, plan.shares.cuts.get(slot.index), plan.rule.options.chunk, node).start
            data = packets[:, start:][:, span].unflatten(1, (slot.tiling.tiles, -1))
            tiles[slot.index] = {first: data.transpose(0, 1).clone(memory_format=torch.contiguous_format)}
    rates = plan.format.rates_to_apply(flight.packets(), flight.packets()[0]).tolist()
    return {
        "step": flight.step,
        "num_workers": len(packets),
        "settings": {name: plan.rule.settings()[name] for name in _DECODED_WITH},
        "skipped": Overflow().after(plan.format.read(packets), late=True).everywhere,
        "rates": {index: pair for (index, _, _), pair in zip(plan.roster.members, rates, strict=True)},
        "tiles": tiles,
    }


def load(saved: Saved, params: Sequence[Tensor], state: OptimizerState, chunk: int, node: Communicator) -> Saved:
    """Keep the tiles whose momentum this rank has loaded, so that a worker's ranks have each tile once."""
    kept = {}
    for index, runs in saved["tiles"].items():
        tiles = held_tiles(params[index], state[params[index]].get("cuts"), chunk, node)
        if own := [run for first, run in runs.items() if max(first, tiles.start) < min(first + len(run), tiles.stop)]:
            shape = (len(tiles), *own[0].shape[1:])
            kept[index] = {tiles.start: add_runs_(torch.zeros(shape, dtype=torch.uint8, device="cpu"), tiles, runs)}
    return {**saved, "tiles": kept}


def rule_for(saved: Saved, rule: Rule) -> Rule:
    if all(rule.settings()[name] == value for name, value in saved["settings"].items()):
        return rule
    return replace(rule, options=replace(rule.options, **saved["settings"]))


def unpack(saved: Saved, plan: Plan, node: Communicator) -> tuple[Bodies, Tensor]:
    """The bodies and the rates to apply, from what each of the node's ranks has loaded. Collective."""
    bodies, runs_of = [], saved["tiles"]
    for layout in (plan.shared, plan.own):
        body = torch.zeros(saved["num_workers"], layout.body_bytes, dtype=torch.uint8, device=plan.device)
        for slot, span in layout.spans.items():
            by_tile = body[:, span].unflatten(1, (slot.tiling.tiles, -1)).transpose(0, 1)
            add_runs_(by_tile, held_tiles(slot.owner, None, plan.rule.options.chunk, node), runs_of.get(slot.index, {}))
        bodies.append(body)
    shared, own = bodies
    saved_rates: Mapping[int, list[float]] = saved["rates"]
    pairs = [saved_rates.get(index, [0.0, 0.0]) for index, _, _ in plan.roster.members]
    rates = torch.tensor(pairs, dtype=torch.float32, device=plan.device).view(-1, 2)
    node.broadcast([rates])
    return Bodies(node.sum_(shared) if shared.numel() else shared, own), rates
