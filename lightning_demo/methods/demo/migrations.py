"""DeMo's entries of checkpoint formats 1 and 2, converted to today's. Nothing else in DeMo knows of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.demo import adam, checkpoint
from lightning_demo.methods.demo.moments import from_tiles
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.demo.state import IN_PARTS, MASTER
from lightning_demo.ops.shards import first_row, shard_number
from lightning_demo.sync.params import Group, Param, ParamSet, State
from lightning_demo.sync.traits import Traits


class Migration:
    """``traits`` are those of the optimizer's groups, which count only if it took its own steps."""

    def __init__(
        self, saved: Mapping[str, Any], rule: DeMoRule, groups: Sequence[Group], traits: Sequence[Traits]
    ) -> None:
        self._saved, self._rule, self._traits, self._settings = saved, rule, traits, saved["settings"]
        self._params = {param.index: param for param in ParamSet(groups).all}
        self._hidden = rule.orthogonalized(list(self._params.values()))
        # Format 1's "adam" kept normalized gradients, in the DCT's basis by default, and clamped the packets' sum.
        self._lacks_rate = (saved["version"], self._settings["update"]) == (1, "adam")
        self._leaves_dct = self._lacks_rate and (self._settings["transform"], rule.transform) == ("dct", "identity")

    def entry(self) -> Mapping[str, Any]:
        """All but the workers' parts."""
        if self._saved["version"] > 2:
            return self._saved
        result = {**self._saved, "is_rich": False, "statistics": [], "overwrites": {}}
        if self._leaves_dct:
            result["settings"] = {**self._settings, "transform": "identity"}
        if packets := self._saved.get("in_flight"):
            result["in_flight"] = {
                **{name: packets[name] for name in ("step", "num_workers", "skipped", "tiles")},
                "settings": {**packets["settings"], "transform": self._settings["transform"]},
                "vector_density": 8,
                "samples": torch.zeros(0, 0, dtype=torch.uint8, device="cpu"),
                "rates": {at: [size * self._unseen_share(at), decay] for at, (size, decay) in packets["rates"].items()},
                "clamps": self._lacks_rate,
            }
        return result

    def worker(self, entries: Mapping[int, Any], node: Communicator) -> Mapping[int, Any]:
        """As far as this rank needs it."""
        if self._saved["version"] > 2:
            return entries
        return {at: self._parameter(old, self._params[at], node) for at, old in entries.items() if at in self._params}

    def add_learning_rate_(self, state: State) -> None:
        """Once the groups have been loaded."""
        lengthening = 1 + 0.08 * (1 - self._settings["topk"] / self._settings["chunk"] ** 2)
        for param in self._params.values() if self._lacks_rate else ():
            if "momentum" in state.get(param.tensor, ()):
                state[param.tensor]["momentum"].mul_(float(param.group["lr"]) * lengthening)

    def _parameter(self, old: Mapping[str, Any], param: Param, node: Communicator) -> dict[str, Any]:
        """The second moment was in tiles, which a worker's ranks divided among them. There was no first moment."""
        tiles = {first: {"momentum": self._buffer(run["momentum"], param)} for first, run in old["tiles"].items()}
        rest: dict[str, Any] = {}
        place, chunk = shard_number(param.tensor), self._settings["chunk"]
        if self._settings["update"] in ("adam", "local_muon") and param.weights.numel():
            cuts = checkpoint.cuts_to_load(self._saved, param.index, param.tensor, chunk, node)
            held, tiling = checkpoint.held_tiles(param.tensor, cuts, chunk, node), Tiling.of(param.weights.shape, chunk)
            whole = torch.zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device="cpu")
            name = "second_moment" if self._settings["update"] == "adam" else "moment"
            whole[slice(*cuts[node.rank :][:2]) if cuts else slice(None)] = checkpoint.mean_of_tiles(
                [old], name, held, tiling
            )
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
            Basis.of("dct", tiles.shape[1], tiles.shape[2], 0, tiles.device).inverse_(
                tiles, tiles.new_empty(tiles.numel())
            )
        return tiles

    def _unseen_share(self, index: int) -> float:
        """Under "own", the saved weights already held the rest of what had yet to be sent."""
        if self._settings["update"] != "own" or self._saved["num_workers"] == 1 or index not in self._params:
            return 1.0
        traits = self._traits[self._params[index].group_index]
        if traits.is_linear:
            return 0.0
        if traits.memory and not traits.is_adam:
            return 0.4
        return 0.85 if self._settings["overlap"] else 1.0
