"""DeMo's momentum and pending packets in a checkpoint, by worker, parameter and tile. See docs/contributing.md."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo.masters import MASTER
from lightning_demo.methods.demo.plan import Bodies, Plan
from lightning_demo.methods.demo.rules import SENDS_STEPS, DeMoRule
from lightning_demo.methods.demo.state import IN_PARTS
from lightning_demo.ops.shards import local, shard_number, shard_shapes
from lightning_demo.sync.checkpoint import require_same_settings
from lightning_demo.sync.params import State
from lightning_demo.sync.reducers import PendingExchange, Reducer
from lightning_demo.torch_patches import is_dtensor

Cuts = tuple[int, ...]  # the rank in place p of a worker has a parameter's tiles from cuts[p] up to cuts[p + 1]
SavedPackets = dict[str, Any]
Runs = dict[int, dict[int, Tensor]]  # by parameter and first tile
Errors = Runs  # a run has every W-th tile from its first, which are those of one owner

_DECODED_WITH = ("topk", "value_bits", "preset", "update")  # of the options that may change on a load


def held_tiles(param: Tensor, cuts: Cuts | None, chunk: int, node: Communicator) -> range:
    """This rank's tiles, as a checkpoint numbers them. Each shard is tiled alone, and follows the one before."""
    if cuts is not None:
        return range(cuts[node.rank], cuts[node.rank + 1])
    counts = [0 if 0 in shape else Tiling.of(shape, chunk).tiles for shape in shard_shapes(param)]
    place = shard_number(param)
    return range(sum(counts[:place]), sum(counts[: place + 1]))


def save(
    rule: DeMoRule, topology: Topology, params: Sequence[Tensor], state: State, masters: Mapping[Tensor, Tensor]
) -> dict[str, Any]:
    entries = {index: state[param] for index, param in enumerate(params) if state.get(param)}
    own = {}
    for index, entry in entries.items():
        tiles = held_tiles(params[index], entry.get("cuts"), rule.options.chunk, topology.intra_node)
        runs = {tiles.start: {"momentum": entry["momentum"]}} if tiles and "momentum" in entry else {}
        rest = {name: value for name, value in entry.items() if name not in ("step", "momentum", "cuts")}
        if params[index] in masters:
            rest[MASTER] = masters[params[index]]
        place = topology.intra_node.rank if IN_PARTS in entry else shard_number(params[index])
        own[index] = {"step": int(entry.get("step", 0)), "tiles": runs, "shards": {place: rest}}
    return {
        "shapes": {index: list(params[index].shape) for index in entries},
        "cuts": {index: list(entry["cuts"]) for index, entry in entries.items() if "cuts" in entry},
        "shards": {index: len(shard_shapes(params[index])) for index in entries if is_dtensor(params[index])},
        "workers": {topology.worker: own},
    }


def load(
    saved: Mapping[str, Any],
    sources: Sequence[Mapping[int, Any]],
    rule: DeMoRule,
    topology: Topology,
    params: Sequence[Tensor],
) -> tuple[State, bool]:
    """The mean of the sources' state for this rank's tiles, and whether every source had all of them."""
    state: State = {}
    is_whole, chunk, node = True, rule.options.chunk, topology.intra_node
    for index in saved["shapes"]:
        param = params[index]
        cuts = cuts_to_load(saved, index, param, chunk, node)
        tiles = held_tiles(param, cuts, chunk, node)
        entries = [source[index] for source in sources if index in source]
        covering = [entry for entry in entries if _covers(entry["tiles"], tiles)]
        if (
            any(entry["tiles"] for entry in entries)
            and len(covering) < len(entries)
            and not (saved.get("cuts") or saved.get("shards"))
        ):
            raise ValueError(
                f"The DeMo checkpoint is incomplete: it lacks some tiles of parameter {index}. Resume from another"
                " checkpoint."
            )
        is_whole &= len(covering) == len(sources)
        state[param] = own = {"step": max((entry["step"] for entry in entries), default=0)}
        if cuts is not None:
            own["cuts"] = cuts
        if tiles:
            own["momentum"] = mean_of_tiles(covering, "momentum", tiles, Tiling.of(local(param).shape, chunk))
        own |= _mean_of_shards([entry["shards"] for entry in entries], shard_number(param), node.rank)
    for index, runs in orphaned_errors(saved, rule, topology.workers).items():
        param = params[index]
        entry = state.get(param, {})
        if "momentum" in entry:
            tiles, tiling = held_tiles(param, entry.get("cuts"), chunk, node), Tiling.of(local(param).shape, chunk)
            entry["momentum"] += spread_errors(runs, saved["num_workers"], tiles, tiling)
    return state, is_whole


def mean_of_tiles(entries: Sequence[Mapping[str, Any]], name: str, tiles: range, tiling: Tiling) -> Tensor:
    """On the CPU: the next step moves it to the parameters' device."""
    total = torch.zeros(len(tiles), tiling.height, tiling.width, dtype=torch.float32, device="cpu")
    for entry in entries:
        _add_runs_(total, tiles, {first: run[name] for first, run in entry["tiles"].items()})
    return total.div_(max(len(entries), 1))


def _mean_of_shards(by_worker: Sequence[Mapping[int, Mapping[str, Any]]], shard: int, place: int) -> dict[str, Any]:
    """The rest of an entry, in new tensors. Each rank has its own part of one that is saved in parts."""
    is_in_parts = any(IN_PARTS in rest for shards in by_worker for rest in shards.values())
    key = place if is_in_parts else shard
    found = [shards[key] for shards in by_worker if key in shards]
    result = {}
    for name in dict.fromkeys(name for rest in found for name in rest):
        values = [rest[name] for rest in found if name in rest]
        result[name] = _mean(values) if isinstance(values[0], Tensor) else max(values)
    return result


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    total = tensors[0].to("cpu", torch.float32, copy=True)
    for tensor in tensors[1:]:
        total += tensor.cpu()
    return total.div_(len(tensors)).to(tensors[0].dtype)


def spread_errors(runs: Mapping[int, Tensor], workers: int, tiles: range, tiling: Tiling) -> Tensor:
    """A parameter's errors for these tiles, with zeros where the runs have none."""
    spread = torch.zeros(len(tiles), tiling.height, tiling.width, dtype=torch.float32, device="cpu")
    for first, run in runs.items():
        places = first - tiles.start + workers * torch.arange(len(run), device="cpu")
        is_held = (places >= 0) & (places < len(tiles))
        spread[places[is_held]] = run.cpu()[is_held]
    return spread


def orphaned_errors(saved: Mapping[str, Any], rule: DeMoRule, workers: int) -> Errors:
    """The owners' errors, unless the same owners go on with them. Every worker adds them to its momentum instead."""
    keeps_owners = saved["num_workers"] == workers and rule.takes_two_hops(workers)
    return {} if keeps_owners else saved.get("reducer", {}).get("errors", {})


def _add_runs_(total: Tensor, tiles: range, runs: Mapping[int, Tensor]) -> Tensor:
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


def cuts_to_load(saved: Mapping[str, Any], index: int, param: Tensor, chunk: int, node: Communicator) -> Cuts | None:
    """The saved cuts if they fit, so that a rank's own entry is enough. Any others do until the next step."""
    if node.size == 1 or is_dtensor(param):
        return None
    cuts = saved.get("cuts", {}).get(index, ())
    if len(cuts) == node.size + 1:
        return tuple(cuts)
    tiles = Tiling.of(param.shape, chunk).tiles
    return tuple(tiles * place // node.size for place in range(node.size + 1))


def check_compatible(saved: Mapping[str, Any], rule: DeMoRule, params: Sequence[Tensor]) -> None:
    then, now = saved["settings"], rule.settings()
    updates = then["update"], now["update"]
    # From "own" to "adam", the moments come from the optimizer's own state.
    is_other_state = len(set(updates)) > 1 and updates != ("own", "adam") and not SENDS_STEPS.isdisjoint(updates)
    names = ("chunk", "update" if is_other_state else "transform")
    require_same_settings("DeMo", {name: then[name] for name in names}, now)
    for index in saved["shapes"]:
        before = saved.get("shards", {}).get(index, 1)
        after = len(shard_shapes(params[index]))
        if before != after:
            raise ValueError(
                f"The DeMo checkpoint has parameter {index} in {before} shard(s), and this run in {after}. Tiles follow"
                " the shards, so the momentum does not carry over. Shard the model as it was (the number of nodes may"
                " change), or load its weights alone."
            )


def save_packets(
    exchange: PendingExchange, reducer: Reducer, step: int, plan: Plan, topology: Topology
) -> SavedPackets:
    """What this rank has received from the workers under ``overlap``, and not yet applied.

    ``num_workers`` is the number of packets. ``rates`` has a (step size, decay) by parameter, and ``tiles`` has bytes
    shaped (tiles, packets, bytes a tile), by parameter and first tile.
    """

    def by_tile(rows: Tensor) -> Runs:
        runs = {}
        for layout, start in plan.sent:
            for slot, span in layout.spans.items():
                param, chunk = plan.by_index[slot.index].tensor, plan.rule.options.chunk
                first = held_tiles(param, plan.cuts.get(slot.index), chunk, topology.intra_node).start
                data = rows[:, start:][:, span].unflatten(1, (slot.tiling.tiles, -1))
                runs[slot.index] = {first: data.transpose(0, 1).clone(memory_format=torch.contiguous_format)}
        return runs

    rows, headers = exchange.received()[reducer.terms].cpu(), exchange.headers()
    return {
        "step": step,
        "num_workers": len(rows),
        "settings": {name: plan.rule.settings()[name] for name in _DECODED_WITH},
        "skipped": all(header.scaled and not header.finite for header in plan.format.read(headers)),
        "samples": headers[:, plan.format.spare].to("cpu", copy=True),
        "rates": dict(zip(plan.by_index, plan.rates_to_apply(headers).tolist(), strict=True)),
        "tiles": by_tile(rows),
    }


def load_packets(
    saved: Mapping[str, Any], params: Sequence[Tensor], state: State, chunk: int, topology: Topology
) -> SavedPackets:
    """Keep the tiles whose momentum this rank has loaded, so that a worker's ranks have each tile once."""
    first_index = {param: index for index, param in reversed(list(enumerate(params)))}  # of a tied weight

    def held(all_runs: Runs) -> Runs:
        kept = {}
        for index, runs in all_runs.items():
            tiles = held_tiles(params[index], state[params[index]].get("cuts"), chunk, topology.intra_node)
            own = [run for at, run in runs.items() if max(at, tiles.start) < min(at + len(run), tiles.stop)]
            if own:
                empty = torch.zeros(len(tiles), *own[0].shape[1:], dtype=torch.uint8, device="cpu")
                kept[first_index[params[index]]] = {tiles.start: _add_runs_(empty, tiles, runs)}
        return kept

    packets = dict(saved["in_flight"])
    rates = {first_index[params[index]]: pair for index, pair in packets["rates"].items()}
    return {**packets, "tiles": held(packets["tiles"]), "rates": rates}


def rule_for_packets(saved: SavedPackets, rule: DeMoRule) -> DeMoRule:
    if all(rule.settings()[name] == value for name, value in saved["settings"].items()):
        return rule
    return replace(rule, options=replace(rule.options, **saved["settings"]))


def unpack_packets(saved: SavedPackets, plan: Plan, topology: Topology) -> tuple[Bodies, Tensor]:
    """The bodies to apply and their rates, from what each of the node's ranks has loaded. Collective."""
    node = topology.intra_node

    def unpack(runs: Runs, rows: int) -> Bodies:
        bodies = []
        for layout in (plan.shared, plan.own):
            body = torch.zeros(rows, layout.body_bytes, dtype=torch.uint8, device=plan.device)
            bodies.append(body)
            for slot, span in layout.spans.items():
                by_tile = body[:, span].unflatten(1, (slot.tiling.tiles, -1)).transpose(0, 1)
                held = held_tiles(plan.by_index[slot.index].tensor, None, plan.rule.options.chunk, node)
                _add_runs_(by_tile, held, runs.get(slot.index, {}))
        shared, own = bodies
        return Bodies(node.sum_(shared) if shared.numel() else shared, own)

    pairs = [saved["rates"].get(index, [0.0, 0.0]) for index in plan.by_index]
    rates = torch.tensor(pairs, dtype=torch.float32, device=plan.device).view(-1, 2)
    node.broadcast([rates])
    return unpack(saved["tiles"], saved["num_workers"]), rates
