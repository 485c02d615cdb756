"""Small tensors that tell a kernel where its work lies, so that one launch covers any number of parameters."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops.transfers import upload
from lightning_demo.torch_patches import is_addressable

STRIDED_KINDS = {torch.float32: 0, torch.bfloat16: 2, torch.float16: 4}
ABSENT = -1
# Beside the bits of a set of kinds. It spares a kernel the code for lists of offsets, which takes many registers.
ALL_CONTIGUOUS = 1 << 2 * len(STRIDED_KINDS)


def tile_places(slots: Sequence[int], tilings: Sequence[Tiling], device: torch.device) -> tuple[Tensor, Tensor]:
    """For a bucket: which of its slots each tile is in, and a row of (slot, first tile, rows, columns) for each."""
    counts = [tiling.tiles for tiling in tilings]
    rows, first = [], 0
    for slot, tiling in zip(slots, tilings, strict=True):
        rows.append((slot, first, tiling.rows, tiling.cols))
        first += tiling.tiles
    owners = torch.repeat_interleave(upload(counts, torch.int64, device), output_size=first)
    return owners.int(), upload(rows, torch.int64, device)


class TensorTable:
    """A row of (address, kind, address of offsets) for each slot's tensor.

    The kind is the dtype's from ``STRIDED_KINDS``, plus one if every row of a tile starts on a multiple of four
    elements. Only a tensor that is not contiguous has offsets: each row's, and then each column's.

    A tensor is copied to fp32 unless it has its slot's dtype, or one of ``any_slots``.
    """

    def __init__(
        self,
        dtypes: Sequence[torch.dtype],
        tilings: Sequence[Tiling],
        device: torch.device,
        any_slots: Collection[torch.dtype] = (),
    ) -> None:
        self._device, self._any_slots = device, any_slots
        self._slots = [
            (dtype, tiling.row_dims, tiling.cols % 4 == 0 and tiling.width % 4 == 0)
            for dtype, tiling in zip(dtypes, tilings, strict=True)
        ]
        self._offsets = lru_cache(maxsize=2 * len(tilings))(self._new_offsets)
        self._rows: list[int] = []
        self.table = torch.empty(0)
        self._in_use: list[Tensor] = []

    def of(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """The table, which is sent to the device only if it has changed. It is valid until the next call."""
        rows: list[int] = []
        self._in_use = []
        for tensor, (dtype, row_dims, can_align) in zip(tensors, self._slots, strict=True):
            if tensor is None:
                rows += (0, ABSENT, 0)
                continue
            is_readable = (tensor.dtype is dtype or tensor.dtype in self._any_slots) and is_addressable(tensor)
            if not is_readable:  # a gradient need not be like its weight
                tensor = torch.empty(tensor.shape, dtype=torch.float32, device=self._device).copy_(tensor)
                self._in_use.append(tensor)
            address, kind = tensor.data_ptr(), STRIDED_KINDS[tensor.dtype]
            if tensor.is_contiguous():
                rows += (address, kind + (can_align and address % 16 == 0), 0)
            else:
                self._in_use.append(self._offsets(tensor.shape, tensor.stride(), row_dims))
                rows += (address, kind, self._in_use[-1].data_ptr())
        if rows != self._rows:
            self._rows, self.table = rows, upload(rows, torch.int64, self._device)
        return self.table

    def _new_offsets(self, shape: Sequence[int], strides: Sequence[int], row_dims: int) -> Tensor:
        sides = []
        for dims in (slice(row_dims), slice(row_dims, None)):
            offsets = torch.zeros(1, dtype=torch.int64, device=self._device)
            for size, stride in zip(shape[dims], strides[dims], strict=True):
                offsets = (offsets.unsqueeze(1) + stride * torch.arange(size, device=self._device)).flatten()
            sides.append(offsets)
        return torch.cat(sides)
