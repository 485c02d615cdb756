"""Summing parameter-shaped tensors over the workers, in a few large messages of plain numbers or compressed tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.dispatch import choose_compressor
from lightning_demo.compression.inputs import GradInput
from lightning_demo.compression.layout import Compression, Layout
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.distributed.topology import Topology
from lightning_demo.ops import batches, triton_support
from lightning_demo.ops.transfers import upload
from lightning_demo.options import Exchange
from lightning_demo.sync.own import Holder
from lightning_demo.sync.params import Param
from lightning_demo.sync.reducers import AllGather, AllReduce, Cost, PendingExchange, Reducer
from lightning_demo.sync.shares import NodeShares
from lightning_demo.sync.two_hops import TileRun, TwoHops, takes_two_hops
from lightning_demo.torch_patches import foreach

BUCKET_ELEMENTS = 1 << 24
_ALL_ROWS = slice(None)


class Segment(NamedTuple):
    """Some rows of one named quantity of one parameter."""

    name: str
    param: Param
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows == _ALL_ROWS and tensor.ndim else torch.atleast_1d(tensor)[self.rows]

    @property
    def weights(self) -> Tensor:
        return self.of(self.param.weights)

    def kind(self) -> Hashable:
        """One ``foreach`` operation serves all segments of a kind."""
        return self.name, self.param.weights.dtype, self.param.weights.is_contiguous()


# What a worker adds to the sum, for a batch of segments of one kind. ``None`` stands for zeros.
Terms = Callable[[Sequence[Segment]], Sequence[Tensor | None]]


class Sum(NamedTuple):
    segment: Segment
    total: Tensor  # the same bits on every rank
    own: Tensor | None  # what was left of this worker's term, if it was compressed
    workers: int  # how many contributed


class Transfer(NamedTuple):
    """A bucket on its way."""

    exchange: PendingExchange
    sums: Callable[[], Iterator[list[Sum]]]  # in batches of one kind. Collective within the worker


class Wire(ABC):
    @abstractmethod
    def cost(self, shape: torch.Size, workers: int) -> Cost: ...

    @abstractmethod
    def start(self, engine: Holder, segments: Sequence[Segment], terms: Terms) -> Transfer:
        """``terms`` are asked for a batch at a time, to save memory."""


@dataclass(frozen=True)
class DenseWire(Wire):
    dtype: torch.dtype

    def cost(self, shape: torch.Size, workers: int) -> Cost:
        return AllReduce.cost(shape.numel() * self.dtype.itemsize, workers)

    def start(self, engine: Holder, segments: Sequence[Segment], terms: Terms) -> Transfer:
        elements, ranks = sum(map(_elements, segments)), _senders(engine, segments)
        share = -(-elements // ranks)
        bucket = segments[0].weights.new_empty(ranks * share, dtype=self.dtype)
        bucket[elements:].zero_()
        _fill(_views(bucket, segments), segments, terms)

        def sums(total: Tensor, workers: Sequence[int]) -> Iterator[list[Sum]]:
            parts = zip(segments, _views(total, segments), strict=True)
            return _by_kind([Sum(segment, part, None, len(workers)) for segment, part in parts])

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

    def start(self, engine: Holder, segments: Sequence[Segment], terms: Terms) -> Transfer:
        segments = sorted(segments, key=self._place)
        tilings, device = list(map(self._tiling, segments)), segments[0].weights.device
        runs = [(tiling.tiles, self._settings.codec(tiling).tile_bytes) for tiling in tilings]
        parts = list(batches.bounded(segments, _elements, batches.scratch_limit(device)))
        sizes = [sum(self._settings.nbytes(segment.weights.shape) for segment in part) for part in parts]
        packet = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        with engine.traffic.timing("compress_seconds", device):
            for part, body in zip(parts, packet.split(sizes), strict=True):
                self._compress(engine, part, terms, body)

        shares = NodeShares(runs, _senders(engine, segments))
        reducer: Reducer = AllGather(engine.topology, engine.traffic)
        held = _held_runs(segments, tilings, runs, shares, engine.topology.intra_node.rank % len(shares.sizes))
        if takes_two_hops(self._exchange, engine.topology.workers):
            reducer = TwoHops(engine.topology, engine.traffic, held, self._settings, device, 0, max(shares.sizes))

        def sums(packets: Tensor, workers: Sequence[int]) -> Iterator[list[Sum]]:
            left_out = reducer.by_run(reducer.left_out()) if isinstance(reducer, TwoHops) else {}
            remaining = iter(held)
            for part, bodies in zip(parts, packets.split(sizes, dim=1), strict=True):
                total, own = self._decode(engine, part, bodies[reducer.terms], bodies[reducer.sent_row, None])
                if left_out:  # it counts as not sent by its owner, and so goes into that worker's error feedback
                    workers_a_row = len(workers) / len(bodies[reducer.terms])
                    owned = [(run, left_out[run]) for run in islice(remaining, len(part))]
                    self._subtract_(own, owned, workers_a_row, engine.topology, len(shares.sizes) > 1)
                    total *= workers_a_row
                views = zip(part, _views(total, part), _views(own, part), strict=True)
                yield from _by_kind([Sum(*each, len(workers)) for each in views])

        return _send(engine, reducer, packet, shares, sums)

    def _tiling(self, segment: Segment) -> Tiling:
        return Tiling.of(segment.weights.shape, self._settings.chunk)

    def _place(self, segment: Segment) -> tuple[int, ...]:
        """A ``Layout`` puts tiles of one shape together, so in this order a packet is the same in any batches."""
        tiling = self._tiling(segment)
        return tiling.height, tiling.width, tiling.rows, tiling.cols

    def _compress(self, engine: Holder, segments: Sequence[Segment], terms: Terms, body: Tensor) -> None:
        views = _views(body.new_empty(sum(map(_elements, segments)), dtype=torch.float32), segments)
        _fill(views, segments, terms)
        compressor, proceed = self._compressor(engine, segments, views), upload([True], torch.bool, body.device)
        compressor.compress(body, compressor.layout.new_buffers(), list(map(GradInput, views)), proceed, step=0)

    def _decode(self, engine: Holder, segments: Sequence[Segment], rows: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the packets in ``rows``, and this worker's ``own`` packet, each flat."""
        with engine.traffic.timing("compress_seconds", rows.device):
            flat = rows.new_zeros(sum(map(_elements, segments)), dtype=torch.float32)
            compressor = self._compressor(engine, segments, _views(flat, segments))
            rates = upload([[-1, 0]] * len(segments), torch.float32, rows.device)
            compressor.update(rows, rates, step=0)
            total = flat.clone()
            flat.zero_()
            compressor.update(own, rates, step=0)
            return total, flat

    def _subtract_(
        self, flat: Tensor, owned: Sequence[tuple[TileRun, Tensor]], factor: float, topology: Topology, is_divided: bool
    ) -> None:
        """``owned`` has, for each segment in ``flat``, the coefficients of the tiles that this rank owns."""
        stacks = [list(group) for _, group in groupby(owned, key=lambda each: each[0].tiling)]
        tilings = [stack[0][0].tiling for stack in stacks]
        sizes = [len(stack) * t.tiles * t.height * t.width for stack, t in zip(stacks, tilings, strict=True)]
        coefficients, scratch = flat.new_zeros(sum(sizes)), flat.new_empty(max(sizes))
        tiles = [part.view(-1, t.height, t.width) for part, t in zip(coefficients.split(sizes), tilings, strict=True)]
        for stack, its_tiles in zip(stacks, tiles, strict=True):
            runs, values = zip(*stack, strict=True)
            places = [
                number * run.tiling.tiles + tile
                for number, run in enumerate(runs)
                for tile in run.owned(topology.worker, topology.workers)
            ]
            its_tiles[upload(places, torch.int64, flat.device)] = torch.cat(values)
        if is_divided:
            topology.intra_node.sum_(coefficients)

        # The matrices of one tiling lie one below the other, each padded to whole bands.
        targets = flat.split([len(stack) * t.rows * t.cols for stack, t in zip(stacks, tilings, strict=True)])
        with exact_matmul(flat.device):
            for target, its_tiles, tiling in zip(targets, tiles, tilings, strict=True):
                basis = Basis.of(self._settings.transform, tiling.height, tiling.width, 0, flat.device)
                matrices = target.view(-1, tiling.rows, tiling.cols)
                rows = len(matrices) * tiling.bands * tiling.height
                padded = tiling.join(basis.inverse_(its_tiles, scratch), rows, scratch)
                matrices.sub_(padded.unflatten(0, (len(matrices), -1))[:, : tiling.rows], alpha=factor)

    def _compressor(self, engine: Holder, segments: Sequence[Segment], tensors: Sequence[Tensor]) -> TileCompressor:
        layout, is_sharded = Layout.of(tensors, self._settings), segments[0].param.is_sharded
        if not triton_support.suits(layout.device, torch.float32):
            return TileCompressor(layout)
        # Choosing is collective, among the ranks that must decode the same bits.
        key = is_sharded, *((bucket.height, bucket.width) for bucket in layout.buckets)
        if key not in self._classes:
            self._classes[key] = choose_compressor(layout, engine.topology.replicas_of(is_sharded).all_gather_object)
        return self._classes[key](layout)


def average_(params: Sequence[Param], engine: Holder) -> None:
    """Replace the weights by the workers' mean, summed in full precision. Collective."""
    for wire, segments in fill_buckets((("", each) for each in params), lambda _, each: DenseWire(each.working_dtype)):
        for sums in wire.start(engine, segments, lambda batch: [each.weights for each in batch]).sums():
            totals = [each.total for each in sums]
            foreach.div_(totals, sums[0].workers)
            foreach.copy_([each.segment.weights for each in sums], totals)


def fill_buckets(
    wanted: Iterable[tuple[str, Param]], wire_of: Callable[[str, Param], Wire]
) -> Iterator[tuple[Wire, list[Segment]]]:
    """A bucket's segments share a wire, and are either all sharded or all whole."""
    by_kind: dict[tuple[Wire, bool], list[Segment]] = {}
    for name, param in wanted:
        segments = by_kind.setdefault((wire_of(name, param), param.is_sharded), [])
        segments += [Segment(name, param, rows) for rows in row_runs(param.weights, BUCKET_ELEMENTS)]
    for (wire, _), segments in by_kind.items():
        for bucket in batches.bounded(segments, _elements, BUCKET_ELEMENTS):
            yield wire, bucket


def row_runs(weights: Tensor, size: int) -> list[slice]:
    """Runs of rows with at most ``size`` elements, or with one row.

    >>> row_runs(torch.ones(5, 10), 30)
    [slice(0, 3, None), slice(3, 6, None)]
    """
    elements = weights.numel()
    if elements <= size:
        return [_ALL_ROWS] if elements else []
    rows = max(size * len(weights) // elements, 1)
    return [slice(start, start + rows) for start in range(0, len(weights), rows)]


def _elements(segment: Segment) -> int:
    return segment.weights.numel()


def _views(flat: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
    shapes = [segment.weights.shape for segment in segments]
    sizes = [shape.numel() for shape in shapes]
    return list(map(Tensor.view, flat[: sum(sizes)].split(sizes), shapes))


def _batches(segments: Sequence[Segment]) -> Iterator[list[int]]:
    """The numbers of segments that are of one kind, and together need little scratch space."""
    limit = batches.scratch_limit(segments[0].weights.device)
    for alike in batches.grouped(range(len(segments)), lambda number: segments[number].kind()):
        yield from batches.bounded(alike, lambda number: _elements(segments[number]), limit)


def _by_kind(sums: Sequence[Sum]) -> Iterator[list[Sum]]:
    return ([sums[number] for number in batch] for batch in _batches([each.segment for each in sums]))


def _fill(views: Sequence[Tensor], segments: Sequence[Segment], terms: Terms) -> None:
    def fill(batch: Sequence[int]) -> None:
        values = dict(zip(batch, terms([segments[number] for number in batch]), strict=True))
        given = {number: value for number, value in values.items() if value is not None}
        batches.copy_([views[number] for number in given], given.values())
        if len(given) < len(batch):
            foreach.zero_([views[number] for number in batch if number not in given])

    for batch in _batches(segments):
        fill(batch)  # whose terms are freed before the next are made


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


def _senders(engine: Holder, segments: Sequence[Segment]) -> int:
    """How many of the worker's ranks divide a bucket among them. Shards are divided already."""
    return 1 if segments[0].param.is_sharded or engine.topology.workers == 1 else engine.topology.intra_node.size


def _send(
    engine: Holder, reducer: Reducer, payload: Tensor, shares: NodeShares, sums: Callable[..., Iterator[list[Sum]]]
) -> Transfer:
    node, is_divided = engine.topology.intra_node, len(shares.sizes) > 1
    share = shares.take(payload, node.rank if is_divided else 0)
    worker_bytes = share.nbytes * (node.size if engine.topology.workers > 1 else 1)
    engine.traffic.add(packet_bytes=worker_bytes)
    exchange = reducer.start(share, worker_bytes, shared=len(share) if is_divided else 0)

    def wait() -> Iterator[list[Sum]]:
        reduced = reducer.wait(exchange)
        return sums(shares.join(reduced.shares) if is_divided else reduced.own, reduced.workers)

    return Transfer(exchange, wait)
