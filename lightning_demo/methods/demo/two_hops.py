"""The two-hop exchange of DeMo's packets, in which each owner keeps what it has left out for a later step."""

from collections.abc import Mapping, Sequence
from functools import cache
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
from lightning_demo.sync.two_hops import ROWS, TileRun, TwoHops


class PacketTwoHops(TwoHops):
    """Its errors are in the units of the momentum, and change only once an exchange has succeeded."""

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
        self._errors = [torch.zeros_like(each) for each in self.left_out()]
        by_run, sizes = self.by_run(self._errors), list(map(len, self._errors))
        # For each of the errors, the parameter of each tile, as a row of the plan's rates.
        row_of = {index: row for row, index in enumerate(plan.by_index)}
        rows = [row_of[run.param] for run, tiles in by_run.items() for _ in range(len(tiles))]
        self._rows = upload(rows, torch.int64, plan.device).view(-1, 1, 1).split(sizes)
        self._is_applied: list[Tensor] = []
        # And the place of each tile among all that this rank compresses.
        starts = dict(zip(runs, accumulate((len(run.tiles) for run in runs), initial=0), strict=False))
        places = [starts[run] + tile - run.tiles.start for run in by_run for tile in self._owned(run)]
        self._places_of_tiles = upload(places, torch.int64, plan.device).split(sizes)

    def drop(self, is_dropped: Tensor) -> None:
        """Forget the errors of these tiles. No exchange may be under way."""
        self._take_loaded()
        # The compressor has a bucket for each that has tiles, and touches only those that are dropped.
        buffers = dict(zip(self._buffers, filter(len, self._errors), strict=True))
        flags = [is_dropped[places] for places in self._places_of_tiles if len(places)]
        self._compressor.drop_overwritten(buffers, [each.float() for each in flags], flags)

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
        rows, headers = super()._start(payload)

        @cache
        def received() -> Tensor:
            result = rows()
            for errors, left_out, is_applied in zip(self._errors, self.left_out(), self._is_applied, strict=True):
                torch.where(is_applied, left_out.div_(ROWS), errors, out=errors)
            return result

        return received, headers

    @override
    def _begin_sums(self, sums: Sequence[Tensor], headers: Tensor) -> None:
        """The errors of a parameter that this step will not move stay where they are."""
        step_sizes = self._plan.rates_to_apply(headers)[:, 0]
        self._is_applied = [step_sizes[rows] != 0 for rows in self._rows]
        for errors, each, is_applied in zip(self._errors, sums, self._is_applied, strict=True):
            torch.mul(errors, ROWS * is_applied, out=each)

    def _owned(self, run: TileRun) -> range:
        return run.owned(self._topology.worker, self._topology.workers)
