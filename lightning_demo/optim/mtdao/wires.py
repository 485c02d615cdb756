"""The forms in which tensors are summed over the workers: plain numbers, or DeMo's coefficients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.quantization import to_pulses
from lightning_demo.compression.selection import largest
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.traffic import Traffic, ring_all_reduce_bytes
from lightning_demo.optim.mtdao.route import Route
from lightning_demo.options.mtdao import CHUNK

_VECTOR_SHARE = 8  # times a matrix's, as in DeMo


class Sum(NamedTuple):
    total: Tensor  # the same bits on every rank
    own: Tensor | None = None  # what was left of this worker's term, if it was compressed


class Sums(NamedTuple):
    """A bucket on its way."""

    wait: Pending
    results: Callable[[], Iterator[Sum]]


@dataclass(frozen=True)
class DenseWire:
    dtype: torch.dtype

    def bytes_sent(self, shape: torch.Size, workers: int) -> float:
        return ring_all_reduce_bytes(shape.numel() * self.dtype.itemsize, workers)

    def start(self, route: Route, like: Sequence[Tensor], terms: Iterable[Tensor]) -> Sums:
        """``like`` has the terms' shapes and device, so that they can be made one at a time."""
        sizes = [each.numel() for each in like]

        def views(bucket: Tensor) -> list[Tensor]:
            parts = bucket[: sum(sizes)].split(sizes)
            return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]

        bucket = route.new_bucket(sum(sizes), self.dtype, like[0].device)
        for view, term in zip(views(bucket), terms, strict=True):
            view.copy_(term)
        transfer = route.start_sum(bucket)
        return Sums(transfer.wait, lambda: map(Sum, views(transfer.result())))


@dataclass(frozen=True)
class CompressedWire:
    topk: int
    worker: int
    traffic: Traffic

    def bytes_sent(self, shape: torch.Size, workers: int) -> float:
        return (workers - 1) * _Coder(shape, torch.device("cpu"), self.topk).nbytes

    def start(self, route: Route, like: Sequence[Tensor], terms: Iterable[Tensor]) -> Sums:
        device = like[0].device
        coders = [_Coder(each.shape, device, self.topk) for each in like]
        with self.traffic.timing("compress_seconds", device), exact_matmul(device):
            packet = torch.cat([coder.encode(term) for coder, term in zip(coders, terms, strict=True)])
        tiles = chain.from_iterable(repeat(coder.codec.tile_bytes, coder.tiling.tiles) for coder in coders)
        transfer = route.start_gather(packet, list(accumulate(tiles)))

        def results() -> Iterator[Sum]:
            sections = transfer.result().split([coder.nbytes for coder in coders], dim=1)
            for coder, section in zip(coders, sections, strict=True):
                with self.traffic.timing("compress_seconds", device), exact_matmul(device):
                    result = Sum(coder.decode(section), coder.decode(section[self.worker, None]))
                yield result

        return Sums(transfer.wait, results)


def codec_of(tiling: Tiling, topk: int) -> TileCodec:
    size, share = tiling.height * tiling.width, topk / CHUNK**2 * (_VECTOR_SHARE if tiling.is_vector else 1)
    return TileCodec(size, min(max(round(share * size), 1), size), value_bits=1)


class _Coder:
    """The largest DCT coefficients of each tile of one tensor, as signed pulses."""

    def __init__(self, shape: torch.Size, device: torch.device, topk: int) -> None:
        self._shape, self._device = shape, device
        self.tiling = tiling = Tiling.of(shape, CHUNK)
        self.codec = codec_of(tiling, topk)
        self.nbytes = tiling.tiles * self.codec.tile_bytes
        self._basis = Basis.of("dct", tiling.height, tiling.width, 0, device)

    def encode(self, tensor: Tensor) -> Tensor:
        tiles, scratch = self._new_tiles()
        self.tiling.cut(self.tiling.by_rows(tensor), tiles, scratch)
        coefficients = self._basis.forward_(tiles, scratch).flatten(1)
        positions = largest(coefficients, self.codec.k, scratch)
        data = torch.empty(len(tiles), self.codec.tile_bytes, dtype=torch.uint8, device=self._device)
        self.codec.encode(*to_pulses(positions, coefficients.gather(1, positions)), data)
        return data.flatten()

    def decode(self, packets: Tensor) -> Tensor:
        """The sum of the rows' tensors."""
        tiles, scratch = self._new_tiles()
        # One worker at a time: where its positions repeat its values do too, so their order cannot matter.
        for packet in packets:
            tiles.flatten(1).scatter_add_(1, *self.codec.decode(packet.view(len(tiles), -1)))
        return self.tiling.join(self._basis.inverse_(tiles, scratch), self.tiling.rows, scratch).reshape(self._shape)

    def _new_tiles(self) -> tuple[Tensor, Tensor]:
        tiling = self.tiling
        tiles = torch.zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device=self._device)
        return tiles, tiles.new_empty(tiles.numel())
