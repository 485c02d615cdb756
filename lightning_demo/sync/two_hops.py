"""An exchange whose bytes do not grow with the workers: each tile's owner sums it, and compresses the sum again."""

from collections.abc import Sequence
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
        self._places, self._sizes = _by_owner(list(chain(*self._counts)), settings, workers, device)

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
        results = cache(self._topology.replicate.start_exchanges(partial(self._exchange, payload), payload.device))

        @cache
        def received() -> Tensor:
            rows, _, own_rows, bodies, is_applied = results()
            if self._tiles:
                self._compressor.settle(own_rows, self._buffers, self._received(bodies, is_applied))
            return rows

        return received, lambda: results()[1]

    def _exchange(self, payload: Tensor, all_to_all: AllToAll) -> tuple[Tensor, ...]:
        workers, owned = self._topology.workers, self._layout.body_bytes

        # Each worker sends each tile's Q to its owner.
        for_all = torch.cat([payload[: self._header], payload[self._end :]])
        messages = [each for tiles in payload[self._places].split(self._sizes) for each in (for_all, tiles)]
        to_each, from_each = [len(for_all) + size for size in self._sizes], [len(for_all) + owned] * workers
        received = all_to_all(torch.cat(messages), to_each, from_each).view(workers, -1)
        headers, bodies = received[:, : self._header], received[:, len(for_all) :]

        # E <- E + mean(Q). Then, ROWS times: Q' = topk(E);  E <- E - Q'
        own_rows, is_applied = payload.new_zeros(ROWS, owned), self._are_applied(headers)
        if self._tiles:
            self._compressor.relay(own_rows, self._buffers, self._received(bodies, is_applied))

        # Each owner sends its Q' to every worker.
        from_each = [ROWS * size for size in self._sizes]
        tiles = all_to_all(own_rows.T.flatten().repeat(workers), [ROWS * owned] * workers, from_each)
        rows = payload.new_zeros(ROWS + 1, len(payload))
        rows[:ROWS, self._places], rows[ROWS] = tiles.view(-1, ROWS).T, payload
        rows[0, self._end :] = received[0, self._header : len(for_all)]
        return rows, headers, own_rows, bodies, is_applied

    def _received(self, bodies: Tensor, is_applied: Tensor) -> Received:
        return Received(bodies, ROWS / self._topology.workers, self._unit, is_applied.split(self._tiles))

    def _are_applied(self, headers: Tensor) -> Tensor:
        """For each tile that this worker owns, whether this exchange's result will be used."""
        return headers.new_ones(sum(self._tiles), dtype=torch.bool)


def _by_owner(
    runs: Sequence[TileRun], settings: Compression, workers: int, device: torch.device
) -> tuple[Tensor, list[int]]:
    """The places of a payload's bytes in the order of their owners, and how many each owns.

    The host sorts the tiles, and the device fills in their bytes.
    """
    tiles = [np.zeros((3, 0), dtype=np.int64)]
    for run in runs:
        numbers, nbytes = np.arange(len(run.tiles)), settings.codec(run.tiling).tile_bytes
        owners = (run.tiles.start + run.param + numbers) % workers
        tiles.append(np.stack([owners, run.start + nbytes * numbers, np.full_like(numbers, nbytes)]))
    table = np.concatenate(tiles, axis=1)
    owners, starts, sizes = table[:, table[0].argsort(kind="stable")]
    shifts, repeats = upload([(starts - (sizes.cumsum() - sizes)).tolist(), sizes.tolist()], torch.int64, device)
    total = int(sizes.sum())
    places = shifts.repeat_interleave(repeats, output_size=total).add_(torch.arange(total, device=device))
    return places, np.bincount(owners, sizes, minlength=workers).astype(np.int64).tolist()


def _shape(run: TileRun) -> tuple[int, int]:
    return run.tiling.height, run.tiling.width
