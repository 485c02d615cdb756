"""A rank's momentum: one tensor a bucket for speed, seen through the engine's ``state`` a parameter at a time.

Each parameter's entry has ``step``, the number of gradients that this worker has had for it, and this rank's buffers,
shaped (tiles, height, width). Where the worker's ranks share the parameter, ``cuts`` says which tiles those are.
"""

import warnings
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.demo.moments import add_aliases, to_tiles
from lightning_demo.methods.demo.plan import PacketLayout
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.ops.shards import local, own_rows
from lightning_demo.sync.params import Entry, Param, State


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
                if name == "moment" and not bucket.is_orthogonalized:
                    view.abs_()  # it may have been a first moment, before the optimizer got more parameters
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
        if entry.keys() - {"step"} and (held := entry.get("cuts")) != wanted:
            if wanted is None or (held is not None and len(held) != len(wanted)):
                raise RuntimeError(
                    f"DeMo's momentum is divided among {len(entry['cuts']) - 1} ranks a worker, and there are now"
                    f" {node.size}. Carry it over with consolidate_state_dict(), state_dict() and load_state_dict()."
                )
            tiling = Tiling.of(param.tensor.shape, plan.rule.options.chunk)
            for name in plan.rule.compression.buffer_names:
                tiles = entry.pop(name, None)
                if held is not None:
                    whole = param.tensor.new_zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32)
                    if tiles is not None:
                        whole[held[node.rank] : held[node.rank + 1]] = tiles
                    tiles = node.sum_(whole)
                if len(own := tiles[wanted[node.rank] : wanted[node.rank + 1]]):
                    entry[name] = own.clone()
        entry.setdefault("step", 0)
        if wanted is not None:
            entry["cuts"] = wanted


def adopt(foreign: Mapping[Tensor, Mapping[str, Any]], rule: DeMoRule, params: Sequence[Param]) -> State:
    """Adam's second moment becomes ours. Its momentum does not: ours is only what is yet to be sent."""
    orthogonalized = rule.orthogonalized(params)
    normalized = [each.tensor for each in params if rule.compression.normalizes and each.index not in orthogonalized]
    state = {
        param: _from_adam(param, foreign[param], rule)
        for param in normalized
        if param.requires_grad and {"exp_avg_sq", "step"} <= foreign.get(param, {}).keys()
    }
    if state:
        warnings.warn(
            f"DeMo carries on from Adam's state at step {max(entry['step'] for entry in state.values())}: it keeps the"
            f" second moment of {len(state)} parameter(s), and its momentum starts from zero.",
            stacklevel=2,
        )
    elif any(foreign.values()):
        warnings.warn("This optimizer state was not saved by DeMo, whose momentum starts from zero.", stacklevel=2)
    return state


def _from_adam(param: Tensor, entry: Mapping[str, Any], rule: DeMoRule) -> Entry:
    squares, shard, step = entry["exp_avg_sq"], local(param), int(entry["step"])
    if squares.shape != param.shape:
        raise ValueError(
            f"The optimizer state has a second moment of {list(squares.shape)} for a parameter of {list(param.shape)}."
            " Build the same model, and give the optimizer its parameters in the same order."
        )
    if not shard.numel():
        return {"step": step}
    # On the CPU: the next step copies this rank's tiles into buffers on the parameters' device.
    tiles = to_tiles(own_rows(squares, param).detach().cpu(), rule.options.chunk)
    return {"step": step, "momentum": torch.zeros_like(tiles), rule.compression.moment: tiles}
