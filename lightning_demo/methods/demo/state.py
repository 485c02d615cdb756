"""A rank's buffer: one tensor a bucket for speed, seen through the engine's ``state`` a parameter at a time.

Each parameter's entry has ``step``, the number of gradients that this worker has had for it, and this rank's part of
the buffer as ``momentum``, shaped (tiles, height, width). Where the worker's ranks share the parameter, ``cuts`` says
which tiles those are. A rule may keep further tensors there, which follow the shape of this rank's weights.
"""

from operator import is_

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.demo.moments import add_aliases
from lightning_demo.methods.demo.plan import PacketLayout
from lightning_demo.sync.params import Entry, State

IN_PARTS = "in_parts"  # names a tensor of the entry that is the sum of what the worker's ranks have under that name


class FlatState:
    """Gathers what ``state`` holds into the compressor's ``buffers``, and leaves views of them in its place."""

    def __init__(self, plan: PacketLayout, state: State, node: Communicator) -> None:
        _redistribute(plan, state, node)
        add_aliases(state, plan.rule, node)
        self.entries = [state[param.tensor] for param in plan.params.trainable]
        self.buffers = plan.own.new_buffers() | plan.share.new_buffers()
        self._views: list[tuple[Entry, str, Tensor]] = []
        for (bucket, name), flat in self.buffers.items():
            for slot, view in zip(bucket.slots, flat.split([slot.tiling.tiles for slot in bucket.slots]), strict=True):
                entry = state[plan.by_index[slot.index].tensor]
                entry[name] = view.copy_(entry[name]) if name in entry else view
                self._views.append((entry, name, view))
        self._all_entries = list(state.values())

    def backs(self, state: State) -> bool:
        """False once something has replaced the views, as moving an optimizer between devices does."""
        # By position: looking up each parameter would take several times as long.
        same_entries = len(state) == len(self._all_entries) and all(map(is_, state.values(), self._all_entries))
        return same_entries and all(entry.get(name) is view for entry, name, view in self._views)


def _redistribute(plan: PacketLayout, state: State, node: Communicator) -> None:
    """Give each parameter an entry. The node's ranks exchange tiles only where the cuts have moved."""
    for param in plan.params.trainable:
        entry, wanted = state.setdefault(param.tensor, {}), plan.cuts.get(param.index)
        for name, value in entry.items():
            if isinstance(value, Tensor) and name != "momentum":
                entry[name] = value.to(plan.device)
        if IN_PARTS in entry:
            node.sum_(entry[entry.pop(IN_PARTS)])
        held = entry.get("cuts")
        if entry.keys() & {"momentum", "cuts"} and held != wanted:
            if wanted is None or (held is not None and len(held) != len(wanted)):
                raise RuntimeError(
                    f"DeMo's momentum is divided among {len(entry['cuts']) - 1} ranks a worker, and there are now"
                    f" {node.size}. Carry it over with consolidate_state_dict(), state_dict() and load_state_dict()."
                )
            tiling, tiles = Tiling.of(param.tensor.shape, plan.rule.options.chunk), entry.pop("momentum", None)
            if held is not None:
                whole = param.tensor.new_zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32)
                if tiles is not None:
                    whole[held[node.rank] : held[node.rank + 1]] = tiles
                tiles = node.sum_(whole)
            own = tiles[wanted[node.rank] : wanted[node.rank + 1]]
            if len(own):
                entry["momentum"] = own.clone()
        entry.setdefault("step", 0)
        if wanted is not None:
            entry["cuts"] = wanted
