"""Summing parameter-shaped tensors over the workers, in a few large messages of plain numbers or compressed tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.dispatch import choose_compressor
from lightning_demo.compression.inputs import GradInput
from lightning_demo.compression.layout import GPU_SLAB, Compression, Layout
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.ops import triton_support
from lightning_demo.ops.transfers import upload
from lightning_demo.options import Exchange
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Param
from lightning_demo.sync.reducers import AllGather, AllReduce, Cost, PendingExchange, Reducer
from lightning_demo.sync.shares import NodeShares
from lightning_demo.sync.two_hops import TileRun, TwoHops, takes_two_hops

BUCKET_ELEMENTS = 1 << 24


class Segment(NamedTuple):
    """Some rows of one named quantity of one parameter."""

    name: str
    param: Param
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        return torch.atleast_1d(tensor)[self.rows]

    @property
    def weights(self) -> Tensor:
        return self.of(self.param.weights)


class Sum(NamedTuple):
    segment: Segment
    total: Tensor  # the same bits on every rank
    own: Tensor | None  # what was left of this worker's term, if it was compressed
    workers: int  # how many contributed


class Transfer(NamedTuple):
    """A bucket on its way."""

    exchange: PendingExchange
    sums: Callable[[], Iterator[Sum]]  # collective within the worker


class Wire(ABC):
    @abstractmethod
    def cost(self, shape: torch.Size, workers: int) -> Cost: ...

    @abstractmethod
    def start(self, engine: Engine, segments: Sequence[Segment], terms: Iterable[Tensor]) -> Transfer:
        """``terms`` are made one at a time, to save memory."""


@dataclass(frozen=True)
class DenseWire(Wire):
    dtype: torch.dtype

    def cost(self, shape: torch.Size, workers: int) -> Cost:
        return AllReduce.cost(shape.numel() * self.dtype.itemsize, workers)

    def start(self, engine: Engine, segments: Sequence[Segment], terms: Iterable[Tensor]) -> Transfer:
        shapes, ranks = [segment.weights.shape for segment in segments], _senders(engine, segments)
        sizes = [shape.numel() for shape in shapes]

        def views(bucket: Tensor) -> Iterator[Tensor]:
            return map(Tensor.view, bucket[: sum(sizes)].split(sizes), shapes)

        share = -(-sum(sizes) // ranks)
        bucket = segments[0].weights.new_empty(ranks * share, dtype=self.dtype)
        bucket[sum(sizes) :] = 0
        for view, term in zip(views(bucket), terms, strict=True):
            view.copy_(term)

        def sums(total: Tensor, workers: Sequence[int]) -> Iterator[Sum]:
            return (Sum(*each, None, len(workers)) for each in zip(segments, views(total), strict=True))

        reducer = AllReduce(engine.topology, engine.traffic)
        return _send(engine, reducer, bucket, NodeShares([(ranks, share)], ranks), sums)


class CompressedWire(Wire):
    """The largest DCT coefficients of each tile, by DeMo's compressor."""

    def __init__(self, settings: Compression, exchange: Exchange = "auto") -> None:
        self._settings, self._exchange = settings, exchange
        self._classes: dict[object, type[TileCompressor]] = {}

    def cost(self, shape: torch.Size, workers: int) -> Cost:
        reducer = TwoHops if takes_two_hops(self._exchange, workers) else AllGather
        return reducer.cost(self._settings.nbytes(shape), workers)

    def start(self, engine: Engine, segments: Sequence[Segment], terms: Iterable[Tensor]) -> Transfer:
        tilings = [Tiling.of(segment.weights.shape, self._settings.chunk) for segment in segments]
        runs = [(tiling.tiles, self._settings.codec(tiling).tile_bytes) for tiling in tilings]
        sizes, device = [tiles * nbytes for tiles, nbytes in runs], segments[0].weights.device
        packet, proceed = torch.zeros(sum(sizes), dtype=torch.uint8, device=device), upload([True], torch.bool, device)
        with engine.traffic.timing("compress_seconds", device):
            for segment, term, body in zip(segments, map(Tensor.float, terms), packet.split(sizes), strict=True):
                compressor = self._compressor(engine, segment, term)
                compressor.compress(body, compressor.layout.new_buffers(), [GradInput(term)], proceed, step=0)

        def decode(segment: Segment, bodies: Tensor) -> Tensor:
            with engine.traffic.timing("compress_seconds", device):
                total = torch.zeros(segment.weights.shape, dtype=torch.float32, device=device)
                self._compressor(engine, segment, total).update(
                    bodies, upload([[-1, 0]], torch.float32, device), step=0
                )
                return total

        shares, reducer = NodeShares(runs, _senders(engine, segments)), engine.reducer
        held = _held_runs(segments, tilings, runs, shares, engine.topology.intra_node.rank % len(shares.sizes))
        if takes_two_hops(self._exchange, engine.topology.workers):
            reducer = TwoHops(engine.topology, engine.traffic, held, self._settings, device, 0, max(shares.sizes))

        def sums(packets: Tensor, workers: Sequence[int]) -> Iterator[Sum]:
            left_out = reducer.by_run(reducer.left_out()) if isinstance(reducer, TwoHops) else {}
            for segment, run, bodies in zip(segments, held, packets.split(sizes, dim=1), strict=True):
                total, own = decode(segment, bodies[reducer.terms]), decode(segment, bodies[reducer.sent_row, None])
                if left_out:  # it counts as not sent by its owner, and so goes into that worker's error feedback
                    workers_a_row = len(workers) / len(bodies[reducer.terms])
                    unsent = self._as_matrix(engine, run, left_out[run], len(shares.sizes) > 1)
                    own.sub_(unsent.reshape(own.shape), alpha=workers_a_row)
                    total *= workers_a_row
                yield Sum(segment, total, own, len(workers))

        return _send(engine, reducer, packet, shares, sums)

    def _as_matrix(self, engine: Engine, run: TileRun, owned: Tensor, is_divided: bool) -> Tensor:
        """From the coefficients of the tiles that this worker owns. The other tiles are zero."""
        tiling, topology = run.tiling, engine.topology
        tiles, at = owned.new_zeros(tiling.tiles, *owned.shape[1:]), run.owned(topology.worker, topology.workers)
        tiles[at.start : at.stop : at.step] = owned
        if is_divided:
            topology.intra_node.sum_(tiles)
        scratch = tiles.new_empty(tiles.numel())
        with exact_matmul(tiles.device):
            basis = Basis.of(self._settings.transform, tiling.height, tiling.width, 0, tiles.device)
            return tiling.join(basis.inverse_(tiles, scratch), tiling.rows, scratch)

    def _compressor(self, engine: Engine, segment: Segment, tensor: Tensor) -> TileCompressor:
        layout = Layout.of([tensor], self._settings, GPU_SLAB)
        if not triton_support.suits(tensor.device, tensor.dtype):
            return TileCompressor(layout)
        # Choosing is collective, among the ranks that must decode the same bits.
        key = layout.buckets[0].height, layout.buckets[0].width, segment.param.is_sharded
        if key not in self._classes:
            self._classes[key] = choose_compressor(layout, engine.topology.replicas_of(key[-1]).all_gather_object)
        return self._classes[key](layout)


def average_(params: Sequence[Param], engine: Engine) -> None:
    """Replace the weights by the workers' mean, summed in full precision. Collective."""
    for wire, segments in fill_buckets((("", each) for each in params), lambda _, each: DenseWire(each.working_dtype)):
        for segment, total, _, workers in wire.start(engine, segments, (each.weights for each in segments)).sums():
            segment.weights.copy_(total.div_(workers))


def fill_buckets(
    wanted: Iterable[tuple[str, Param]], wire_of: Callable[[str, Param], Wire]
) -> Iterator[tuple[Wire, list[Segment]]]:
    """A bucket's segments share a wire, and are either all sharded or all whole."""
    by_kind: dict[tuple[Wire, bool], list[Segment]] = {}
    for name, param in wanted:
        segments = by_kind.setdefault((wire_of(name, param), param.is_sharded), [])
        segments += [Segment(name, param, rows) for rows in row_runs(param.weights, BUCKET_ELEMENTS)]
    for (wire, _), segments in by_kind.items():
        bucket: list[Segment] = []
        elements = 0
        for segment in segments:
            if bucket and elements + segment.weights.numel() > BUCKET_ELEMENTS:
                yield wire, bucket
                bucket, elements = [], 0
            bucket.append(segment)
            elements += segment.weights.numel()
        if bucket:
            yield wire, bucket


def row_runs(weights: Tensor, size: int) -> list[slice]:
    """Runs of rows with at most ``size`` elements, or with one row.

    >>> row_runs(torch.ones(5, 10), 30)
    [slice(0, 3, None), slice(3, 6, None)]
    """
    elements = weights.numel()
    if elements <= size:
        return [slice(None)] if elements else []
    rows = max(size * len(weights) // elements, 1)
    return [slice(start, start + rows) for start in range(0, len(weights), rows)]


def _held_runs(
    segments: Sequence[Segment],
    tilings: Sequence[Tiling],
    runs: Sequence[tuple[int, int]],
    shares: NodeShares,
    place: int,
) -> list[TileRun]:
    """The tiles in this rank's share of a packet."""
    held, start = [], 0
    for segment, tiling, (_, tile_bytes), cuts in zip(segments, tilings, runs, shares.cuts, strict=True):
        first_owner = segment.param.index + (segment.rows.start or 0)
        held.append(TileRun(start, tiling, first_owner, range(cuts[place], cuts[place + 1])))
        start += len(held[-1].tiles) * tile_bytes
    return held


def _senders(engine: Engine, segments: Sequence[Segment]) -> int:
    """How many of the worker's ranks divide a bucket among them. Shards are divided already."""
    return 1 if segments[0].param.is_sharded or engine.topology.workers == 1 else engine.topology.intra_node.size


def _send(
    engine: Engine, reducer: Reducer, payload: Tensor, shares: NodeShares, sums: Callable[..., Iterator[Sum]]
) -> Transfer:
    node, is_divided = engine.topology.intra_node, len(shares.sizes) > 1
    share = shares.take(payload, node.rank if is_divided else 0)
    worker_bytes = share.nbytes * (node.size if engine.topology.workers > 1 else 1)
    engine.traffic.add(packet_bytes=worker_bytes)
    exchange = reducer.start(share, worker_bytes, shared=len(share) if is_divided else 0)

    def wait() -> Iterator[Sum]:
        reduced = reducer.wait(exchange)
        return sums(shares.join(reduced.shares) if is_divided else reduced.own, reduced.workers)

    return Transfer(exchange, wait)
