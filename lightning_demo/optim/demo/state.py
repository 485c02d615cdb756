"""A rank's momentum: one tensor a bucket for speed, seen through ``optimizer.state`` a parameter at a time.

Each member's entry has ``step``, the number of gradients that this worker has had for it, and this rank's buffers,
shaped (tiles, height, width). Where the worker's ranks share the parameter, ``cuts`` says which tiles those are.
"""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.optim.demo.layout import Bucket, Layout
from lightning_demo.optim.demo.members import Member
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.shares import Cuts, run_of
from lightning_demo.optim.engine import OptimizerState


def buffer_names(rule: Rule) -> tuple[str, ...]:
    return ("momentum", "second_moment") if rule.has_second_moment else ("momentum",)


class Buffers:
    """Gathers what ``state`` holds into flat tensors, and leaves views of them in its place."""

    def __init__(self, layout: Layout, rule: Rule, state: OptimizerState) -> None:
        self._flat: dict[tuple[Bucket, str], Tensor] = {}
        self._views: list[tuple[dict[str, Any], str, Tensor]] = []
        self.add(layout, rule, state)

    def add(self, layout: Layout, rule: Rule, state: OptimizerState) -> None:
        for bucket in layout.buckets:
            for name in buffer_names(rule):
                shape = (bucket.tiles, bucket.height, bucket.width)
                flat = self._flat[bucket, name] = torch.zeros(shape, dtype=torch.float32, device=layout.device)
                views = flat.split([slot.tiling.tiles for slot in bucket.slots])
                for slot, view in zip(bucket.slots, views, strict=True):
                    entry = state[slot.owner]
                    entry[name] = view.copy_(entry[name]) if name in entry else view
                    self._views.append((entry, name, view))
        self._entries = list(state.values())

    def of(self, bucket: Bucket, name: str) -> Tensor:
        return self._flat[bucket, name]

    def back(self, state: OptimizerState) -> bool:
        """False once something has replaced the views, as moving an optimizer between devices does."""
        # By position: looking up each parameter would take several times as long.
        same_entries = len(state) == len(self._entries) and all(map(is_, state.values(), self._entries))
        return same_entries and all(entry.get(name) is view for entry, name, view in self._views)


def redistribute(
    members: Sequence[Member], cuts: Mapping[int, Cuts], rule: Rule, state: OptimizerState, node: Communicator
) -> None:
    """Give each member an entry, and move tiles to the ranks that ``cuts`` names.

    The node's ranks take part only where the cuts have moved: after a change of roster, or a load.
    """
    for index, _, param in members:
        entry, wanted = state[param], cuts.get(index)
        held = entry.get("cuts")
        if entry and held != wanted:
            if held is not None and (wanted is None or len(held) != len(wanted)):
                raise RuntimeError(
                    f"DeMo's momentum is divided among {len(held) - 1} ranks a worker, and there are now {node.size}."
                    " Carry it over with consolidate_state_dict(), state_dict() and load_state_dict()."
                )
            assert wanted is not None
            tiling, run = Tiling.of(param.shape, rule.options.chunk), run_of(wanted, node.rank)
            for name in buffer_names(rule):
                tiles = entry.pop(name, None)
                if held is not None:
                    whole = param.new_zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32)
                    if tiles is not None:
                        whole[held[node.rank] : held[node.rank + 1]] = tiles
                    tiles = node.sum_(whole)
                if run:
                    entry[name] = tiles[run.start : run.stop].clone()
        entry.setdefault("step", 0)
        if wanted is not None:
            entry["cuts"] = wanted
