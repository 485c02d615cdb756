"""DeMo's momentum in a checkpoint, by worker, parameter and tile. docs/checkpoints.md describes the format."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.shares import Cuts, run_of
from lightning_demo.optim.demo.state import buffer_names
from lightning_demo.optim.engine import OptimizerState
from lightning_demo.optim.shards import is_dtensor, local, shard_number, shard_shapes


def held_tiles(param: Tensor, cuts: Cuts | None, chunk: int, node: Communicator) -> range:
    """This rank's tiles, as a checkpoint numbers them. Each shard is tiled alone, and follows the one before."""
    if cuts is not None:
        return run_of(cuts, node.rank)
    counts = [0 if 0 in shape else Tiling.of(shape, chunk).tiles for shape in shard_shapes(param)]
    return run_of(tuple(accumulate(counts, initial=0)), shard_number(param))


def save(rule: Rule, topology: Topology, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
    entries = {index: state[param] for index, param in enumerate(params) if state.get(param)}
    own = {}
    for index, entry in entries.items():
        tiles = held_tiles(params[index], entry.get("cuts"), rule.options.chunk, topology.intra_node)
        runs = {tiles.start: {name: entry[name] for name in buffer_names(rule)}} if tiles else {}
        own[index] = {"step": entry["step"], "tiles": runs}
    return {
        "shapes": {index: list(params[index].shape) for index in entries},
        "cuts": {index: list(entry["cuts"]) for index, entry in entries.items() if "cuts" in entry},
        "shards": {index: len(shard_shapes(params[index])) for index in entries if is_dtensor(params[index])},
        "workers": {topology.worker: own},
    }


def load(
    saved: Mapping[str, Any],
    sources: Sequence[Mapping[int, Any]],
    rule: Rule,
    node: Communicator,
    params: Sequence[Tensor],
) -> tuple[dict[Tensor, Any], bool]:
    """The mean of the sources' state for this rank's tiles, and whether every source had all of them."""
    state, is_whole, chunk = {}, True, rule.options.chunk
    for index in saved["shapes"]:
        param = params[index]
        cuts = _cuts_to_load(saved, index, param, chunk, node)
        tiles = held_tiles(param, cuts, chunk, node)
        entries = [source[index] for source in sources if index in source]
        covering = [entry for entry in entries if _covers(entry["tiles"], tiles)]
        if len(covering) < len(entries) and not (saved.get("cuts") or saved.get("shards")):
            raise ValueError(
                f"The DeMo checkpoint is incomplete: it lacks some tiles of parameter {index}. Resume from another"
                " checkpoint."
            )
        is_whole &= len(covering) == len(sources)
        state[param] = own = {"step": max((entry["step"] for entry in covering), default=0)}
        if cuts is not None:
            own["cuts"] = cuts
        for name in buffer_names(rule) if tiles else ():
            tiling = Tiling.of(local(param).shape, chunk)
            # On the CPU: the next step copies it into buffers on the parameters' device.
            total = torch.zeros(len(tiles), tiling.height, tiling.width, dtype=torch.float32, device="cpu")
            for entry in covering:
                add_runs_(total, tiles, {first: run[name] for first, run in entry["tiles"].items()})
            own[name] = total.div_(max(len(covering), 1))
    return state, is_whole


def add_runs_(total: Tensor, tiles: range, runs: Mapping[int, Tensor]) -> Tensor:
    """Add to ``total``, which stands for ``tiles``, what the runs have of them. Runs are keyed by first tile."""
    for first, run in runs.items():
        start, stop = max(first, tiles.start), min(first + len(run), tiles.stop)
        if start < stop:
            total[start - tiles.start : stop - tiles.start] += run[start - first : stop - first].to(total.device)
    return total


def _covers(runs: Mapping[int, Mapping[str, Tensor]], tiles: range) -> bool:
    reached = tiles.start
    for first in sorted(runs):
        if first <= reached:
            reached = max(reached, first + len(runs[first]["momentum"]))
    return reached >= tiles.stop


def _cuts_to_load(saved: Mapping[str, Any], index: int, param: Tensor, chunk: int, node: Communicator) -> Cuts | None:
    """The saved cuts if they fit, so that a rank's own entry is enough. Any others do until the next step."""
    if node.size == 1 or is_dtensor(param):
        return None
    if len(cuts := saved.get("cuts", {}).get(index, ())) == node.size + 1:
        return tuple(cuts)
    tiles = Tiling.of(param.shape, chunk).tiles
    return tuple(tiles * place // node.size for place in range(node.size + 1))


def check_compatible(saved: Mapping[str, Any], rule: Rule, params: Sequence[Tensor]) -> None:
    then, now = saved["settings"], rule.settings()
    changed = [name for name in ("chunk", "transform") if then[name] != now[name]]
    if (then["update"] == "adam") != rule.has_second_moment:
        changed.append("update")
    if changed:
        needed, given = (", ".join(f"{name}={side[name]!r}" for name in changed) for side in (then, now))
        raise ValueError(
            f"The DeMo checkpoint's momentum only makes sense with {needed}, but this run has {given}."
            " Use the checkpoint's settings, or load its weights alone."
        )
    for index in saved["shapes"]:
        if (before := saved.get("shards", {}).get(index, 1)) != (after := len(shard_shapes(params[index]))):
            raise ValueError(
                f"The DeMo checkpoint has parameter {index} in {before} shard(s), and this run in {after}. Tiles follow"
                " the shards, so the momentum does not carry over. Shard the model as it was (the number of nodes may"
                " change), or load its weights alone."
            )
