"""Checkpoints of formats 1 and 2, converted to today's as they are loaded. No other file knows of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import Tensor

from lightning_demo.compression.layout import Compression
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis
from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo import checkpoint as demo_checkpoint
from lightning_demo.methods.demo.hidden import guess_hidden
from lightning_demo.methods.demo.masters import MASTER
from lightning_demo.methods.demo.moments import from_tiles
from lightning_demo.methods.demo.rules import SENDS_STEPS, DeMoRule
from lightning_demo.methods.demo.state import IN_PARTS
from lightning_demo.methods.mtdao.pace import Pace
from lightning_demo.methods.mtdao.writes import Writes
from lightning_demo.ops.shards import first_row, shard_number
from lightning_demo.options import Transform
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Group, Param, ParamSet
from lightning_demo.sync.traits import Traits

Entry = Mapping[str, Any]

_VECTOR_DENSITY = 8  # in packets of steps


def save_id_of(saved: Entry) -> str | None:
    """Format 3 gave each save an id, which is in the names of its rank files."""
    return saved.get("save")


def migrated(saved: Entry, saved_groups: Sequence[Group], engine: Engine) -> Entry:
    """The entry in today's format, as far as this rank needs it."""
    if saved["version"] >= checkpoint.VERSION:
        return saved
    saved = {"method": "demo", **saved, "norm_estimates": {}}
    checkpoint.check_compatible(saved, engine)
    if saved["method"] == "demo":
        changes = _DeMoMigration(saved, saved_groups, engine).changes()
    else:
        changes = {"pace": asdict(Pace()), "writes": asdict(Writes()), "written": [], "gauges": {}, "averagings": 0}
    return {**saved, **changes, "version": checkpoint.VERSION}


class _DeMoMigration:
    def __init__(self, saved: Entry, saved_groups: Sequence[Group], engine: Engine) -> None:
        self._saved, self._settings, self._saved_groups, self._engine = saved, saved["settings"], saved_groups, engine
        self._chunk, self._node = self._settings["chunk"], engine.topology.intra_node
        self._params = {param.index: param for param in ParamSet(engine.groups).all}
        self._hidden: set[int] = set()
        if self._settings["update"] == "local_muon":
            params = list(self._params.values())
            self._hidden = set(self._params) if engine.rule.family == "muon" else guess_hidden(params)
        # Format 1's "adam" kept normalized gradients, in the DCT's basis by default, and clamped the packets' sum.
        self._lacks_rate = (saved["version"], self._settings["update"]) == (1, "adam")
        transforms = self._settings["transform"], cast(DeMoRule, engine.rule).transform
        self._leaves_dct = self._lacks_rate and transforms == ("dct", "identity")

    def changes(self) -> dict[str, Any]:
        topology, workers = self._engine.topology, self._saved["workers"]
        if self._saved["num_workers"] == topology.workers and topology.worker in workers:
            workers = {topology.worker: workers[topology.worker]}
        changes = {
            "level": 0,
            "statistics": [],
            "overwrites": {},
            "stand_ins": {},
            "workers": {
                worker: {at: self._parameter(old, self._params[at]) for at, old in each.items() if at in self._params}
                for worker, each in workers.items()
            },
        }
        if self._leaves_dct:
            changes["settings"] = {**self._settings, "transform": "identity"}
        if "in_flight" in self._saved:
            changes["in_flight"] = self._packets(self._saved["in_flight"])
        return changes

    def _parameter(self, old: Entry, param: Param) -> dict[str, Any]:
        """The second moment was in tiles, which a worker's ranks divided among them. There was no first moment."""
        tiles = {first: {"momentum": self._buffer(run["momentum"], param)} for first, run in old["tiles"].items()}
        rest: dict[str, Any] = {}
        place, chunk, node = shard_number(param.tensor), self._chunk, self._node
        if self._settings["update"] in ("adam", "local_muon") and param.weights.numel():
            cuts = demo_checkpoint.cuts_to_load(self._saved, param.index, param.tensor, chunk, node)
            held = demo_checkpoint.held_tiles(param.tensor, cuts, chunk, node)
            tiling = Tiling.of(param.weights.shape, chunk)
            whole = torch.zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device="cpu")
            old_name = "second_moment" if self._settings["update"] == "adam" else "moment"
            own_tiles = slice(held.start, held.stop) if cuts else slice(None)
            whole[own_tiles] = demo_checkpoint.mean_of_tiles([old], old_name, held, tiling)
            name = adam.FIRST if param.index in self._hidden else adam.SECOND
            rest[name] = from_tiles(whole, param.weights.shape, chunk)
            if cuts:
                place, rest[IN_PARTS] = node.rank, name
        master = old.get("master_weights", {}).get(first_row(param.tensor))
        if master is not None and self._unseen_share(param.index) == 1:  # or the workers' masters differed
            rest[MASTER] = master["weights"]
        return {"step": old["step"], "tiles": tiles, "shards": {place: rest}}

    def _buffer(self, tiles: Tensor, param: Param) -> Tensor:
        tiles = tiles * self._unseen_share(param.index)
        if self._leaves_dct:
            _inverse_(tiles, "dct")
        if self._lacks_rate:
            lengthening = 1 + 0.08 * (1 - self._settings["topk"] / self._chunk**2)
            tiles *= float(self._saved_groups[param.group_index]["lr"]) * lengthening
        return tiles

    def _packets(self, old: Entry) -> dict[str, Any]:
        """Those that had been received under ``overlap``, and not yet applied."""
        packets = {name: old[name] for name in ("step", "num_workers", "skipped", "tiles", "settings")}
        packets["samples"] = torch.zeros(0, 0, dtype=torch.uint8, device="cpu")
        packets["rates"] = {at: [size * self._unseen_share(at), decay] for at, (size, decay) in old["rates"].items()}
        if old["settings"]["update"] not in SENDS_STEPS:
            return packets
        whole = {"topk": self._chunk**2, "value_bits": 32, "transform": "identity"}
        return packets | {
            "num_workers": 1,
            "settings": old["settings"] | whole,
            "tiles": {at: self._whole_steps(runs, self._params[at], old) for at, runs in old["tiles"].items()},
        }

    def _whole_steps(self, runs: Mapping[int, Tensor], param: Param, old: Entry) -> dict[int, Tensor]:
        """The update that the packets stood for, as one packet that leaves nothing out."""
        held = demo_checkpoint.held_tiles(param.tensor, None, self._chunk, self._node)
        runs = {first: run for first, run in runs.items() if first in held}  # other shards have other tiles
        if not runs:
            return {}
        chunk, topk, tiling = self._chunk, old["settings"]["topk"], Tiling.of(param.weights.shape, self._chunk)
        vector_topk = min(max(round(_VECTOR_DENSITY * topk / chunk), 1), chunk)
        then = Compression(chunk, topk, vector_topk / chunk, old["settings"]["value_bits"]).codec(tiling)
        now = Compression(chunk, chunk**2, 1.0, 32).codec(tiling)
        result = {}
        for first, run in runs.items():  # each is shaped (tiles, workers, bytes)
            positions, values = (each.view(len(run), -1) for each in then.decode(run.cpu().flatten(0, 1)))
            steps = values.new_zeros(len(run), then.size).scatter_add_(1, positions, values)
            _inverse_(steps.view(-1, tiling.height, tiling.width), self._settings["transform"], old["step"])
            if self._lacks_rate:
                steps.div_(steps.square().mean(dim=1, keepdim=True).sqrt_().clamp_(min=0.1)).clamp_(-1, 1)
            else:
                steps /= run.shape[1]
            result[first] = torch.empty(len(run), 1, now.tile_bytes, dtype=torch.uint8, device="cpu")
            now.encode(torch.arange(now.size, device="cpu").repeat(len(run), 1), steps, result[first][:, 0])
        return result

    def _unseen_share(self, index: int) -> float:
        """Under "own", the saved weights already held the rest of what had yet to be sent."""
        if self._settings["update"] != "own" or self._saved["num_workers"] == 1 or index not in self._params:
            return 1.0
        own = self._engine.own
        traits = own.traits[self._params[index].group_index] if own else Traits(is_linear=False, is_adam=True)
        if traits.is_linear:
            return 0.0
        if traits.memory and not traits.is_adam:
            return 0.4
        return 0.85 if self._settings["overlap"] else 1.0


def _inverse_(tiles: Tensor, transform: Transform, step: int = 0) -> None:
    basis = Basis.of(transform, tiles.shape[1], tiles.shape[2], step, tiles.device)
    tiles.copy_(basis.inverse_(tiles, tiles.new_empty(tiles.numel())))
