"""Where each parameter's tiles lie in the state, in the scratch space and in the packet."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo.members import Member
from lightning_demo.optim.shards import is_dtensor, local
from lightning_demo.options import DeMoOptions

# Elements worked on at once. A CPU wants them in its cache, and a GPU wants few kernel launches.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 25


@dataclass(frozen=True, eq=False)
class Slot:
    """A parameter in the packet, or this rank's part of one."""

    param: Tensor  # a plain tensor: the owner, its shard, or some of its rows
    index: int  # among all of the optimizer's parameters, as in its state_dict
    group: int
    tiling: Tiling
    owner: Tensor  # the optimizer's parameter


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


class Layout:
    """The members' tensors on this rank: whole parameters, and those shards that are not empty."""

    def __init__(self, members: Sequence[Member], options: DeMoOptions) -> None:
        self.options = options
        self.device = members[0][2].device if members else torch.device("cpu")
        self.slab_size = CPU_SLAB if self.device.type == "cpu" else GPU_SLAB
        slots = []
        for index, group, owner in members:
            param = local(owner).detach() if is_dtensor(owner) else owner
            if param.numel():
                slots.append(Slot(param, index, group, Tiling.of(param.shape, options.chunk), owner))
        self._arrange(slots)

    def with_slots(self, slots: Iterable[Slot]) -> "Layout":
        other = copy(self)
        other._arrange(list(slots))
        return other

    def _arrange(self, slots: list[Slot]) -> None:
        buckets: dict[tuple[int, int], Bucket] = {}
        for slot in slots:
            shape = (slot.tiling.height, slot.tiling.width)
            if shape not in buckets:
                buckets[shape] = Bucket(*shape, codec_for(slot.tiling, self.options))
            buckets[shape].add(slot, self.slab_size)
        self.slots, self.buckets = slots, list(buckets.values())
        self.spans: dict[Slot, slice] = {}  # each slot's bytes, in the order of the body
        self.body_bytes = 0
        for bucket in self.buckets:
            for slot in bucket.slots:
                start, self.body_bytes = self.body_bytes, self.body_bytes + slot.tiling.tiles * bucket.codec.tile_bytes
                self.spans[slot] = slice(start, self.body_bytes)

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


def codec_for(tiling: Tiling, options: DeMoOptions) -> TileCodec:
    size = tiling.height * tiling.width
    share = options.vector_topk / options.chunk if tiling.is_vector else options.topk / options.chunk**2
    return TileCodec(size, max(round(share * size), 1), options.value_bits)
