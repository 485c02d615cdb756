"""The compressor's settings, and where each tensor's tiles lie in its state, its scratch space and its packet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops.batches import scratch_limit
from lightning_demo.options import Transform

# Elements worked on at once. A CPU wants them in its cache, and a GPU wants few kernel launches.
CPU_SLAB = 1 << 20
GPU_SLAB = 1 << 25

Phi = Literal["identity", "sign", "muon"]  # what is done to the sum of the packets


@dataclass(frozen=True)
class Compression:
    """The names are DeMo's. With the defaults, the compressor keeps nothing and adds up the packets as they are."""

    chunk: int
    topk: int
    vector_density: float  # the share of a vector's coefficients that is sent
    value_bits: int = 1
    transform: Transform = "dct"
    beta: float = 0.0
    alpha: float = 0.0
    phi: Phi = "identity"
    normalizes: bool = False  # the inputs are gradients with their moments, from which Adam's step is worked out
    has_l2: bool = False  # a gradient may have a multiple of its weights added
    fused: bool = True
    rounds: int = 0  # only for an owner in two hops: the packets that it makes of a sum

    def codec(self, tiling: Tiling) -> TileCodec:
        size = tiling.height * tiling.width
        density = self.vector_density if tiling.is_vector else self.topk / self.chunk**2
        return TileCodec(size, max(round(density * size), 1), self.value_bits)

    def nbytes(self, shape: Iterable[int]) -> int:
        """What a tensor of this shape adds to a packet."""
        tiling = Tiling.of(tuple(shape), self.chunk)
        return tiling.tiles * self.codec(tiling).tile_bytes


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that has a place in the packet: a parameter, its shard, or some of its rows."""

    tensor: Tensor
    tiling: Tiling
    index: int = 0  # the parameter's
    is_orthogonalized: bool = False  # in place of being normalized
    input_dtype: torch.dtype | None = None  # if it is not the tensor's, as with master weights

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the tensor, and of its inputs."""
        return self.tensor.dtype, self.input_dtype or self.tensor.dtype


@dataclass(frozen=True)
class Piece:
    """Whole bands of one slot, few enough to stay in a CPU's cache while Adam's step is worked out."""

    slot: Slot
    rows: slice
    tiles: slice  # within the slab


@dataclass
class Slab:
    """Tiles that go through each operation together."""

    first_tile: int  # within the bucket
    tiles: int = 0
    pieces: list[Piece] = field(default_factory=list)


@dataclass(eq=False)
class Bucket:
    """All slots with one kind of tile. Their state is one tensor, and their part of the packet is one run."""

    height: int
    width: int
    is_orthogonalized: bool
    codec: TileCodec
    slots: list[Slot] = field(default_factory=list)
    slabs: list[Slab] = field(default_factory=list)
    tiles: int = 0

    def add(self, slot: Slot, slab_size: int, piece_size: int) -> None:
        tiling, band = slot.tiling, 0
        most_bands = max(piece_size // (tiling.tiles_per_band * self.codec.size), 1)
        self.slots.append(slot)
        while band < tiling.bands:
            if not self.slabs or self._bands_that_fit(tiling, slab_size) < 1:
                self.slabs.append(Slab(self.tiles))
            slab = self.slabs[-1]
            bands = min(max(self._bands_that_fit(tiling, slab_size), 1), tiling.bands - band, most_bands)
            tiles = bands * tiling.tiles_per_band
            rows = slice(band * self.height, min((band + bands) * self.height, tiling.rows))
            slab.pieces.append(Piece(slot, rows, slice(slab.tiles, slab.tiles + tiles)))
            slab.tiles += tiles
            self.tiles += tiles
            band += bands

    def _bands_that_fit(self, tiling: Tiling, slab_size: int) -> int:
        return (slab_size // self.codec.size - self.slabs[-1].tiles) // tiling.tiles_per_band


Buffers = dict[tuple[Bucket, str], Tensor]  # the compressor's state, each shaped (tiles, height, width)


class Layout:
    def __init__(self, slots: Iterable[Slot], settings: Compression, slab_size: int | None = None) -> None:
        self.slots, self.settings = list(slots), settings
        self.device = self.slots[0].tensor.device if self.slots else torch.device("cpu")
        self.slab_size = slab_size or (CPU_SLAB if self.device.type == "cpu" else GPU_SLAB)
        buckets: dict[tuple[int, int, bool], Bucket] = {}
        for slot in self.slots:
            kind = (slot.tiling.height, slot.tiling.width, slot.is_orthogonalized)
            if kind not in buckets:
                buckets[kind] = Bucket(*kind, settings.codec(slot.tiling))
            buckets[kind].add(slot, self.slab_size, scratch_limit(self.device))
        self.buckets = list(buckets.values())
        self.spans: dict[Slot, slice] = {}  # each slot's bytes, in the order of the packet's body
        self.body_bytes = 0
        for bucket in self.buckets:
            for slot in bucket.slots:
                start, self.body_bytes = self.body_bytes, self.body_bytes + slot.tiling.tiles * bucket.codec.tile_bytes
                self.spans[slot] = slice(start, self.body_bytes)

    @classmethod
    def of(
        cls,
        tensors: Iterable[Tensor],
        settings: Compression,
        slab_size: int | None = None,
        orthogonalized: bool = False,
    ) -> "Layout":
        slots = (
            Slot(each, Tiling.of(each.shape, settings.chunk), is_orthogonalized=orthogonalized) for each in tensors
        )
        return cls(slots, settings, slab_size)

    def new_buffers(self) -> Buffers:
        return {
            (bucket, "momentum"): torch.zeros(
                bucket.tiles, bucket.height, bucket.width, dtype=torch.float32, device=self.device
            )
            for bucket in self.buckets
        }

    def new_signatures(self) -> list[Tensor]:
        return [torch.empty(each.tiles, each.height, dtype=torch.float32, device=self.device) for each in self.buckets]

    def new_scratch(self) -> tuple[Tensor, Tensor]:
        """Room for a slab, and as much again for results that cannot be computed in place."""
        size = max((slab.tiles * b.codec.size for b in self.buckets for slab in b.slabs), default=0)
        work, spare = torch.empty(2, size, dtype=torch.float32, device=self.device)
        return work, spare

    @cached_property
    def largest_piece(self) -> int:
        """In elements."""
        pieces = ((b, piece.tiles) for b in self.buckets for slab in b.slabs for piece in slab.pieces)
        return max(((tiles.stop - tiles.start) * bucket.codec.size for bucket, tiles in pieces), default=0)

    def sections(self, body: Tensor) -> Iterator[tuple[Bucket, Slab, Tensor]]:
        """Each slab with its bytes, shaped (..., tiles, bytes a tile), from one or several packets' bodies."""
        start = 0
        for bucket in self.buckets:
            for slab in bucket.slabs:
                stop = start + slab.tiles * bucket.codec.tile_bytes
                yield bucket, slab, body[..., start:stop].unflatten(-1, (slab.tiles, -1))
                start = stop
