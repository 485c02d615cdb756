"""The two-hop exchange of DeMo's packets, in which each owner keeps what it has left out for a later step."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.methods.demo.checkpoint import Errors, held_tiles, spread_errors
from lightning_demo.methods.demo.plan import Plan
from lightning_demo.ops.transfers import upload
from lightning_demo.sync.params import State
from lightning_demo.sync.two_hops import ROWS, TileRun, TwoHops


class PacketTwoHops(TwoHops):
    """It keeps its errors from step to step, and saves them."""

    _unit = float(ROWS)  # which puts them in the units of the momentum

    def __init__(self, topology: Topology, traffic: Traffic, plan: Plan) -> None:
        runs, chunk = [], plan.rule.options.chunk
        for layout, start in plan.sent:
            for slot, span in layout.spans.items():
                param = plan.by_index[slot.index].tensor
                tiles = held_tiles(param, plan.cuts.get(slot.index), chunk, topology.intra_node)
                runs.append(TileRun(start + span.start, slot.tiling, slot.index, tiles))
        settings = plan.rule.compression
        super().__init__(topology, traffic, runs, settings, plan.device, plan.format.size, plan.packet_bytes)
        self._plan = plan
        self._loaded: Errors = {}
        by_run = self.by_run(self._errors)
        # For each tile that this worker owns: its parameter, as a row of the plan's rates.
        row_of = {index: row for row, index in enumerate(plan.by_index)}
        rows = [row_of[run.param] for run, tiles in by_run.items() for _ in range(len(tiles))]
        self._rows = upload(rows, torch.int64, plan.device)
        # And its place among all that this rank compresses.
        starts = dict(zip(runs, accumulate((len(run.tiles) for run in runs), initial=0), strict=False))
        places = [starts[run] + tile - run.tiles.start for run in by_run for tile in self._owned(run)]
        self._places_of_tiles = upload(places, torch.int64, plan.device)

    def drop(self, is_dropped: Tensor) -> None:
        """Forget the errors of these tiles. No exchange may be under way."""
        self._take_loaded()
        if self._tiles:
            flags = is_dropped[self._places_of_tiles]
            changes, always = (list(each.split(self._tiles)) for each in (flags.float(), flags))
            self._compressor.drop_overwritten(self._buffers, changes, always)

    def hand_back(self, state: State, workers: int) -> None:
        """Before the tiles get other owners: move the errors into this worker's buffer, which so many will average."""
        self._take_loaded()
        for run, error in self.by_run(self._errors).items():
            if len(error):
                momentum = state[self._plan.by_index[run.param].tensor]["momentum"]
                momentum[self._owned(run).start - run.tiles.start :: self._topology.workers].add_(error, alpha=workers)
                error.zero_()

    @override
    def state_dict(self) -> dict[str, Any]:
        errors = {index: dict(runs) for index, runs in self._loaded.items()}
        for run, error in self.by_run(self._errors).items():
            if len(error) and run.param not in self._loaded:
                errors.setdefault(run.param, {})[self._owned(run).start] = error
        return {"errors": errors}

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The errors wait for the first exchange, as the ranks may divide the tiles anew before it."""
        worker, workers = self._topology.worker, self._topology.workers
        self._loaded = {
            index: {first: run for first, run in runs.items() if (first + index) % workers == worker}
            for index, runs in state_dict.get("errors", {}).items()
        }
        for errors in self._errors:
            errors.zero_()

    def _take_loaded(self) -> None:
        for run, error in self.by_run(self._errors).items() if self._loaded else ():
            if run.param in self._loaded:
                spread = spread_errors(self._loaded[run.param], self._topology.workers, run.tiles, run.tiling)
                error.copy_(spread[self._owned(run).start - run.tiles.start :: self._topology.workers])
        self._loaded = {index: runs for index, runs in self._loaded.items() if index not in self._plan.by_index}

    @override
    def _start(self, payload: Tensor) -> tuple[Pending, Pending]:
        self._take_loaded()
        return super()._start(payload)

    @override
    def _are_applied(self, headers: Tensor) -> Tensor:
        """The errors of a parameter that this step will not move stay where they are."""
        return self._plan.rates_to_apply(headers)[:, 0][self._rows] != 0

    def _owned(self, run: TileRun) -> range:
        return run.owned(self._topology.worker, self._topology.workers)
