"""Where each parameter's tiles lie in the state, in the scratch space and in the packet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.tiling import Tiling
from lightning_demo.options import DeMoOptions

# Elements worked on at once. A CPU wants them in its cache, and a GPU wants few kernel launches.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 25


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter in the packet."""

    param: Tensor
    index: int  # among all of the optimizer's parameters, as in its state_dict
    group: int
    tiling: Tiling


@dataclass(frozen=True)
class Piece:
    """Whole bands of one parameter."""

    slot: Slot
    rows: slice
    tiles: slice  # within the slab

    @property
    def is_first(self) -> bool:
        return self.rows.start == 0

    @property
    def is_last(self) -> bool:
        return self.rows.stop == self.slot.tiling.rows


@dataclass
class Slab:
    """Tiles that go through each operation together."""

    first_tile: int  # within the bucket
    tiles: int = 0
    pieces: list[Piece] = field(default_factory=list)


@dataclass(eq=False)
class Bucket:
    """All parameters with one shape of tile. Their state is one tensor, their part of the packet one run."""

    height: int
    width: int
    codec: TileCodec
    slots: list[Slot] = field(default_factory=list)
    slabs: list[Slab] = field(default_factory=list)
    tiles: int = 0

    def add(self, slot: Slot, slab_size: int) -> None:
        tiling, band = slot.tiling, 0
        self.slots.append(slot)
        while band < tiling.bands:
            if not self.slabs or self._bands_that_fit(tiling, slab_size) < 1:
                self.slabs.append(Slab(self.tiles))
            slab = self.slabs[-1]
            bands = min(max(self._bands_that_fit(tiling, slab_size), 1), tiling.bands - band)
            tiles = bands * tiling.tiles_per_band
            rows = slice(band * self.height, min((band + bands) * self.height, tiling.rows))
            slab.pieces.append(Piece(slot, rows, slice(slab.tiles, slab.tiles + tiles)))
            slab.tiles += tiles
            self.tiles += tiles
            band += bands

    def _bands_that_fit(self, tiling: Tiling, slab_size: int) -> int:
        return (slab_size // self.codec.size - self.slabs[-1].tiles) // tiling.tiles_per_band


Member = tuple[int, int, Tensor]  # index, group, parameter


def members(groups: Sequence[Mapping[str, Any]], state: Mapping[Tensor, Any]) -> list[Member]:
    """The parameters that have a place in the packet.

    One that has trained keeps its place when frozen, so that toggling ``requires_grad`` costs nothing.
    """
    flat = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
    found = {
        id(param): (index, number, param)  # a tied weight may be listed twice
        for index, (number, param) in enumerate(flat)
        if param.numel() and (param.requires_grad or param.grad is not None or state.get(param))
    }
    return list(found.values())


class Layout:
    def __init__(self, members: list[Member], options: DeMoOptions) -> None:
        _check_supported(members)
        self._signature = _signature(members)
        self.device = members[0][2].device if members else torch.device("cpu")
        self.slots = [Slot(p, index, group, Tiling.of(p.shape, options.chunk)) for index, group, p in members]
        self.slab_size = CPU_SLAB if self.device.type == "cpu" else GPU_SLAB
        buckets: dict[tuple[int, int], Bucket] = {}
        for slot in self.slots:
            shape = (slot.tiling.height, slot.tiling.width)
            if shape not in buckets:
                buckets[shape] = Bucket(*shape, _codec(slot.tiling, options))
            buckets[shape].add(slot, self.slab_size)
        self.buckets = list(buckets.values())
        self.body_bytes = sum(bucket.tiles * bucket.codec.tile_bytes for bucket in self.buckets)
        self.elements = sum(slot.param.numel() for slot in self.slots)
        self.gradient_bytes = sum(slot.param.numel() * slot.param.element_size() for slot in self.slots)

    def describes(self, members: list[Member]) -> bool:
        return _signature(members) == self._signature

    def new_scratch(self) -> tuple[Tensor, Tensor]:
        """A slab, and its twin for results that cannot be computed in place."""
        size = max((slab.tiles * b.codec.size for b in self.buckets for slab in b.slabs), default=0)
        work, spare = torch.empty(2, size, dtype=torch.float32, device=self.device)
        return work, spare

    def sections(self, body: Tensor) -> Iterator[tuple[Bucket, Slab, Tensor]]:
        """Each slab with its bytes, shaped (..., tiles, bytes a tile), from one or several packets' bodies."""
        start = 0
        for bucket in self.buckets:
            for slab in bucket.slabs:
                stop = start + slab.tiles * bucket.codec.tile_bytes
                yield bucket, slab, body[..., start:stop].unflatten(-1, (slab.tiles, -1))
                start = stop


def _codec(tiling: Tiling, options: DeMoOptions) -> TileCodec:
    size = tiling.height * tiling.width
    share = options.vector_topk / options.chunk if tiling.is_vector else options.topk / options.chunk**2
    return TileCodec(size, max(round(share * size), 1), options.value_bits)


def _signature(members: list[Member]) -> list[Any]:
    return [(index, group, id(p), p.shape, p.dtype, p.device) for index, group, p in members]


def _check_supported(members: list[Member]) -> None:
    for index, _, param in members:
        if not param.is_floating_point():
            raise TypeError(
                f"DeMo trains real floating-point parameters, but parameter {index} is {param.dtype}."
                " Store a complex weight with torch.view_as_real."
            )
        if type(param).__name__ in ("DTensor", "FlatParameter"):
            raise TypeError(
                f"DeMo needs whole weights on every rank, but parameter {index} is sharded."
                " Turn off FSDP and tensor parallelism."
            )
        if param.device != members[0][2].device:
            raise ValueError(
                f"DeMo needs an optimizer's parameters on one device, but found {members[0][2].device} and"
                f" {param.device}. Move the model to one device, or use one optimizer for each."
            )
