"""An exchange whose bytes do not grow with the workers: each tile's owner sums it, and compresses the sum again."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.dispatch import choose_compressor
from lightning_demo.compression.inputs import Received
from lightning_demo.compression.layout import Compression, Layout, Slot
from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.all_to_all import AllToAll
from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.ops.transfers import upload
from lightning_demo.options import Exchange
from lightning_demo.sync.reducers import Cost, Reducer

ROWS = 3  # an owner compresses its sum this many times over, each time what the last has left


def takes_two_hops(exchange: Exchange, workers: int) -> bool:
    """
    >>> [workers for workers in range(1, 8) if takes_two_hops("auto", workers)]
    [5, 6, 7]
    """
    return workers > {"auto": 1 + ROWS, "two_hops": 1, "all_gather": workers}[exchange]


class TileRun(NamedTuple):
    """Consecutive tiles of one parameter in a payload. Its tile t belongs to worker (t + param) mod W."""

    start: int  # in bytes
    tiling: Tiling
    param: int  # its index
    tiles: range

    def owned(self, worker: int, workers: int) -> range:
        return self.tiles[(worker - self.param - self.tiles.start) % workers :: workers]

    def owners(self, workers: int) -> np.ndarray:
        return (np.arange(self.tiles.start, self.tiles.stop) + self.param) % workers


class _Block(NamedTuple):
    """Tiles of one shape that follow each other in a payload."""

    span: slice
    tile_bytes: int
    order: Tensor  # its tiles, sorted by their owners
    sizes: list[int]  # the bytes that each owner has
    places: Tensor  # where each tile starts in all that the owners send back, for each of the ``ROWS``

    def by_owner(self, payload: Tensor) -> Sequence[Tensor]:
        return payload[self.span].view(-1, self.tile_bytes).index_select(0, self.order).view(-1).split(self.sizes)

    def rows_in(self, answers: Tensor) -> Tensor:
        return answers.unfold(0, self.tile_bytes, 1)[self.places].flatten(1)


class TwoHops(Reducer):
    """The result has ``ROWS`` payloads whose mean stands for the workers' mean, and then this worker's own payload.

    A payload starts with ``header`` bytes, and has an enclosure from byte ``end`` on. Those go to every worker as
    they are. ``Reference.two_hops`` in tests/helpers/reference_demo.py is the plain twin.

    An owner adds to the mean what it has :meth:`left_out` so far, which changes only once an exchange has succeeded.
    A method that has an error-feedback buffer anyway may move that there, and make a new reducer for each exchange.
    """

    terms = slice(ROWS)
    _unit = 1.0  # how much of the sum an error of 1 stands for

    def __init__(
        self,
        topology: Topology,
        traffic: Traffic,
        runs: Sequence[TileRun],
        settings: Compression,
        device: torch.device,
        header: int,
        end: int,
    ) -> None:
        super().__init__(topology, traffic)
        self._header, self._end, workers = header, end, topology.workers
        # The sums stay in the payload's basis.
        settings = Compression(
            *(settings.chunk, settings.topk, settings.vector_density, settings.value_bits, "identity"),
            fused=settings.fused,
            rounds=ROWS,
        )
        self._errors: list[Tensor] = []  # one for each shape of tile
        self._counts: list[dict[TileRun, int]] = []
        slots = []
        for (height, width), group in groupby(sorted(runs, key=_shape), key=_shape):
            counts = {run: len(run.owned(topology.worker, workers)) for run in group}
            self._counts.append(counts)
            errors = torch.zeros(sum(counts.values()), height, width, dtype=torch.float32, device=device)
            self._errors.append(errors)
            if len(errors):
                tiling = Tiling(len(errors) * height, width, height, width, row_dims=1)
                slots.append(Slot(errors.view(-1, width), tiling))
        self._blocks, self._sizes = _find_blocks(list(chain(*self._counts)), settings, workers, device)

        self._layout = layout = Layout(slots, settings)
        self._compressor = choose_compressor(layout, lambda verdict: [verdict])(layout)  # no other rank repeats it
        self._buffers = {
            (each, "momentum"): each.slots[0].tensor.view(-1, each.height, each.width) for each in layout.buckets
        }
        self._tiles = [bucket.tiles for bucket in layout.buckets]

    @property
    @override
    def sent_row(self) -> int:
        return ROWS

    @staticmethod
    @override
    def cost(nbytes: float, workers: int, header: float = 0) -> Cost:
        return Cost((workers - 1) * (header + (1 + ROWS) * (nbytes - header) / workers), 2)

    def left_out(self) -> list[Tensor]:
        """What the rows have lacked of ``ROWS`` times the mean, over ``_unit``, in the tiles that this worker owns.

        There is a tensor for each shape of tile.
        """
        return self._errors

    def by_run(self, tensors: Sequence[Tensor]) -> dict[TileRun, Tensor]:
        """Each run's part of tensors that are shaped like those of :meth:`left_out`."""
        parts = (tensor.split(list(counts.values())) for tensor, counts in zip(tensors, self._counts, strict=True))
        return dict(zip(chain(*self._counts), chain(*parts), strict=True))

    @override
    def _header_bytes(self, payload: Tensor) -> int:
        return (self._header + len(payload) - self._end) * self._topology.intra_node.size

    @override
    def _start(self, payload: Tensor) -> tuple[Pending, Pending]:
        exchange, after_loss = partial(self._exchange, payload), partial(self._after_loss, payload)
        results = cache(self._topology.replicate.start_exchanges(exchange, payload.device, after_loss))

        @cache
        def received() -> Tensor:
            rows, _, *of_owner = results()
            if self._tiles and of_owner:
                own_rows, bodies, is_applied = of_owner
                self._compressor.settle(own_rows, self._buffers, self._received(bodies, is_applied))
            return rows

        return received, lambda: results()[1]

    def _exchange(self, payload: Tensor, all_to_all: AllToAll) -> tuple[Tensor, ...]:
        workers, owned = self._topology.workers, self._layout.body_bytes

        # Each worker sends each tile's Q to its owner.
        for_all = torch.cat([payload[: self._header], payload[self._end :]])
        parts = zip([for_all] * workers, *(block.by_owner(payload) for block in self._blocks), strict=True)
        to_each, from_each = [len(for_all) + size for size in self._sizes], [len(for_all) + owned] * workers
        received = all_to_all(torch.cat(list(chain(*parts))), to_each, from_each).view(workers, -1)
        headers, bodies = received[:, : self._header], received[:, len(for_all) :]

        # E <- E + mean(Q). Then, ROWS times: Q' = topk(E);  E <- E - Q'
        own_rows, is_applied = payload.new_zeros(ROWS, owned), self._are_applied(headers)
        if self._tiles:
            self._compressor.relay(own_rows, self._buffers, self._received(bodies, is_applied))

        # Each owner sends its Q' to every worker.
        from_each = [ROWS * size for size in self._sizes]
        answers = all_to_all(own_rows.flatten().repeat(workers), [ROWS * owned] * workers, from_each)
        rows = payload.new_zeros(ROWS + 1, len(payload))
        for block in self._blocks:
            rows[:ROWS, block.span] = block.rows_in(answers)
        rows[ROWS] = payload
        rows[0, self._end :] = received[0, self._header : len(for_all)]
        return rows, headers, own_rows, bodies, is_applied

    def _received(self, bodies: Tensor, is_applied: Tensor) -> Received:
        return Received(bodies, ROWS / self._topology.workers, self._unit, is_applied.split(self._tiles))

    def _are_applied(self, headers: Tensor) -> Tensor:
        """For each tile that this worker owns, whether this exchange's result will be used."""
        return headers.new_ones(sum(self._tiles), dtype=torch.bool)

    def _after_loss(self, payload: Tensor, rows_of_first: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
        """Some tiles have no owner until the workers regroup, so a few workers' payloads stand for the mean."""
        headers = rows_of_first(payload[: self._header], self._topology.workers)
        return torch.cat([rows_of_first(payload, ROWS), payload[None]]), headers


def _find_blocks(
    runs: Sequence[TileRun], settings: Compression, workers: int, device: torch.device
) -> tuple[list[_Block], list[int]]:
    """And how many bytes each worker owns. An owner's bytes are in the order of ``runs``."""
    stretches = _stretches(runs, settings)
    owners = [np.concatenate([run.owners(workers) for run in its_runs]) for _, its_runs in stretches]
    tile_bytes = [settings.codec(its_runs[0].tiling).tile_bytes for _, its_runs in stretches]
    sizes = [nbytes * np.bincount(each, minlength=workers) for nbytes, each in zip(tile_bytes, owners, strict=True)]
    totals = sum(sizes, np.zeros(workers, dtype=np.int64))

    blocks, starts = [], ROWS * (totals.cumsum() - totals)  # of the next block, in each owner's first row
    for (span, _), its_owners, nbytes, its_sizes in zip(stretches, owners, tile_bytes, sizes, strict=True):
        order = its_owners.argsort(kind="stable")
        in_first_row = (starts - (its_sizes.cumsum() - its_sizes))[its_owners] + nbytes * order.argsort()
        places = in_first_row + np.arange(ROWS)[:, None] * totals[its_owners]
        table = upload([order.tolist(), *places.tolist()], torch.int64, device)
        blocks.append(_Block(span, nbytes, table[0], its_sizes.tolist(), table[1:]))
        starts += its_sizes
    return blocks, totals.tolist()


def _stretches(runs: Sequence[TileRun], settings: Compression) -> list[tuple[slice, list[TileRun]]]:
    """The runs that make up each block, with its bytes in the payload."""
    stretches: list[tuple[slice, list[TileRun]]] = []
    for run in runs:
        start, its_runs = run.start, list[TileRun]()
        if stretches and stretches[-1][0].stop == start and _shape(stretches[-1][1][0]) == _shape(run):
            span, its_runs = stretches.pop()
            start = span.start
        its_runs.append(run)
        stretches.append((slice(start, run.start + len(run.tiles) * settings.codec(run.tiling).tile_bytes), its_runs))
    return [(span, its_runs) for span, its_runs in stretches if span.stop > span.start]


def _shape(run: TileRun) -> tuple[int, int]:
    return run.tiling.height, run.tiling.width
