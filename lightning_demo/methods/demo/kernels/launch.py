"""``ParameterOps``, as tables of addresses and a launch or two."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.kernels.direction import SHARED_PARTS
from lightning_demo.compression.kernels.spec import TileSpec
from lightning_demo.compression.kernels.tables import TensorTable, tile_places
from lightning_demo.compression.tiling import Tiling
from lightning_demo.methods.demo.kernels.changes import scattered_kernel
from lightning_demo.methods.demo.kernels.moments import marginals_kernel, pack_kernel, row_sizes_kernel, squares_kernel
from lightning_demo.methods.demo.kernels.steps import masters_kernel, undo_kernel, zero_kernel
from lightning_demo.methods.demo.parameter_ops import ParameterOps, Replaced, SecondMoment, Squaring, Undoing, view_of
from lightning_demo.ops import batches
from lightning_demo.ops.shards import local
from lightning_demo.ops.shared_moment import MOST_LOWER_SPREAD
from lightning_demo.ops.transfers import upload
from lightning_demo.ops.triton_support import mark_changed, on_device
from lightning_demo.torch_patches import is_addressable

_TILE, _PLACES_TILE, _WARPS = (32, 64), (1, 512), 4


class _Grid:
    """Tensors of given shapes, all cut into tiles of one shape, whatever the compressor's are."""

    def __init__(
        self, shapes: Sequence[torch.Size], tile: tuple[int, int], dtypes: frozenset[torch.dtype], device: torch.device
    ) -> None:
        views = (view_of(shape) if prod(shape) else Tiling(0, 0, 1, 1, row_dims=0) for shape in shapes)
        self.tilings = [replace(view, height=tile[0], width=tile[1]) for view in views]
        self.dtypes, self._device = dtypes | {torch.float32}, device
        self._spec = TileSpec(*tile, TileCodec(prod(tile), k=1, value_bits=1), dtypes)
        self._places = tile_places(range(len(shapes)), self.tilings, device)
        self._tables: dict[str, TensorTable] = {}

    def table(self, role: str, tensors: Sequence[Tensor | None]) -> Tensor:
        """Each role has its own, which is sent to the device only if it has changed."""
        if role not in self._tables:
            self._tables[role] = TensorTable([torch.float32] * len(tensors), self.tilings, self._device, self.dtypes)
        return self._tables[role].of(tensors)

    def launch(self, kernel: Any, *args: Any, **options: Any) -> None:
        with on_device(self._device):
            kernel[(len(self._places[0]),)](*self._places, *args, self._spec, num_warps=_WARPS, **options)


_grid_for = lru_cache(maxsize=32)(_Grid)


class FusedOps(ParameterOps):
    """The weights are addressable and on one device. What the kernels cannot write to takes the torch path."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights)
        self._device, self._dtypes = weights[0].device, frozenset(each.dtype for each in weights)
        self._grid = _grid_for(tuple(each.shape for each in weights), _TILE, self._dtypes, self._device)

    @override
    def copies(self) -> list[Tensor]:
        return batches.clones(self.weights)

    @override
    def zero_unless(self, gradients: Sequence[Tensor | None], proceed: Tensor) -> bool:
        gradients = [None if each is None else local(each) for each in gradients]
        if not self._are_writable(gradients):
            return False
        self._grid.launch(zero_kernel, self._grid.table("gradients", gradients), proceed)
        return True

    @override
    def take_in_squares(self, squarings: Sequence[Squaring | None]) -> None:
        if not any(squarings):
            return
        dense = [each and each.param.dense_gradient() for each in squarings]
        gradients = self._grid.table("gradients", dense)
        betas = self._floats([(each.beta, 1 - each.beta) if each else (1, 0) for each in squarings])
        moments = [each and each.moment for each in squarings]
        matrices, factored = self._moments(moments)
        if any(each and not each.is_factored for each in moments):
            self._grid.launch(squares_kernel, gradients, matrices, betas)
        if any(each and each.is_factored for each in moments):
            self._grid.launch(marginals_kernel, gradients, torch.zeros_like(factored), factored, betas, True)

    @override
    def undo_steps(self, copies: Sequence[Tensor], undoings: Sequence[Undoing | None]) -> None:
        rescalings = [each and each.rescaling for each in undoings]
        shared, factors = [], []
        for how, rescaling in zip(undoings, rescalings, strict=True):
            shared.append(rescaling.shared.addresses() if rescaling else [0] * SHARED_PARTS.value)
            of_moment = (rescaling.own.bias, rescaling.eps) if rescaling else (1, 0)
            factors.append((1, 1 - how.decay, how.rounds, *of_moment) if how else (0, 1, 0, *of_moment))
        tables = self._grid.table("weights", self.weights), self._grid.table("copies", copies)
        moments = self._moments([each and each.own for each in rescalings])
        numbers = self._integers(shared), self._floats(factors)
        self._grid.launch(undo_kernel, *tables, *moments, *numbers, enable_fp_fusion=False)
        mark_changed(self.weights)

    @override
    def read_into_masters(self, masters: Sequence[Tensor]) -> None:
        if not self._are_writable(masters):
            super().read_into_masters(masters)
            return
        tables = self._grid.table("weights", self.weights), self._grid.table("masters", masters)
        self._grid.launch(masters_kernel, *tables)

    @override
    def write_from_masters(self, masters: Sequence[Tensor]) -> None:
        batches.copy_(self.weights, masters)

    @override
    def marginals(self, moments: Sequence[SecondMoment | None]) -> Tensor:
        *starts, length = self._starts_of_marginals()
        result = torch.zeros(length, dtype=torch.float32, device=self._device)
        outs = [result.data_ptr() + 4 * start if each else 0 for each, start in zip(moments, starts, strict=True)]
        factors = self._floats([(0, 1 / each.bias if each else 0) for each in moments])
        self._grid.launch(marginals_kernel, *self._moments(moments), self._integers(outs), factors, False)
        return result

    @override
    def signed_row_sizes(self, tensors: Sequence[Tensor | None], step: int) -> Tensor:
        *starts, length = accumulate((tiling.rows for tiling in self._grid.tilings), initial=0)
        result = torch.zeros(length, dtype=torch.float32, device=self._device)
        outs = self._integers([result.data_ptr() + 4 * start for start in starts])
        self._grid.launch(row_sizes_kernel, self._grid.table("first moments", tensors), outs, step)
        return result

    @override
    def shared_moments(self, own: Tensor, means: Tensor, workers: int) -> Sequence[Tensor]:
        starts = zip(self._starts_of_marginals(), self._grid.tilings, strict=False)
        sides = [(start, tiling.rows, tiling.cols) for start, tiling in starts]
        packed, most_lower = own.new_empty(len(own) + 2 * len(sides)), float(MOST_LOWER_SPREAD * workers)
        with on_device(self._device):
            pack_kernel[(len(sides),)](packed, own, means.contiguous(), self._integers(sides), most_lower)
        return packed.split([2 + rows + cols for _, rows, cols in sides])

    @override
    def subtract(self, changes: Sequence[Sequence[Tensor]]) -> list[Replaced]:
        # Those of a checkpoint are on the CPU.
        places, amounts = ([each.to(self._device) for each in column] for column in zip(*changes, strict=True))
        counts = [each.numel() for each in places]
        before, after = torch.empty(2, sum(counts), dtype=torch.float32, device=self._device)
        replaced = list(map(Replaced, places, before.split(counts), after.split(counts)))
        self._act(replaced, amounts, "read_before", "subtract", "read_after")
        return replaced

    @override
    def restore(self, replaced: Sequence[Replaced]) -> None:
        # The script may have moved or cast the model since.
        if all((each.after.device, each.after.dtype) == (self._device, torch.float32) for each in replaced):
            replaced = [each._replace(places=each.places.to(self._device)) for each in replaced]
            self._act(replaced, [each.before for each in replaced], "restore")
        else:
            super().restore(replaced)

    def _act(self, replaced: Sequence[Replaced], amounts: Sequence[Tensor], *actions: str) -> None:
        grid = _grid_for(tuple(each.places.shape for each in replaced), _PLACES_TILE, self._dtypes, self._device)
        rows = [
            (*map(Tensor.data_ptr, (places, of_places, before, after)), tiling.rows, tiling.cols)
            for (places, before, after), of_places, tiling in zip(replaced, amounts, self._grid.tilings, strict=True)
        ]
        weights, lists = self._grid.table("weights", self.weights), self._integers(rows)
        for action in actions:
            grid.launch(scattered_kernel, weights, lists, action)
        mark_changed(self.weights)

    def _moments(self, moments: Sequence[SecondMoment | None]) -> tuple[Tensor, Tensor]:
        """What ``load_moment`` takes."""
        matrices = [each.values if each and not each.is_factored else None for each in moments]
        factored = [each.values.data_ptr() if each and each.is_factored else 0 for each in moments]
        return self._grid.table("moments", matrices), self._integers(factored)

    def _starts_of_marginals(self) -> list[int]:
        """And the end of the last."""
        return list(accumulate((tiling.rows + tiling.cols for tiling in self._grid.tilings), initial=0))

    def _are_writable(self, tensors: Sequence[Tensor | None]) -> bool:
        return all(
            (tensor.device, tensor.shape, tensor.layout) == (self._device, weights.shape, torch.strided)
            and tensor.dtype in self._grid.dtypes
            and is_addressable(tensor)
            for tensor, weights in zip(tensors, self.weights, strict=True)
            if tensor is not None
        )

    def _integers(self, values: Sequence[Any]) -> Tensor:
        return upload(values, torch.int64, self._device)

    def _floats(self, values: Sequence[Any]) -> Tensor:
        return upload(values, torch.float32, self._device)
