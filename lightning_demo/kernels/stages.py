"""The stages of a step, as a few launches for each shape of tile."""

from collections.abc import Sequence
from math import inf, sqrt
from operator import is_
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.kernels.codec import encode_kernel
from lightning_demo.kernels.compress import compress_kernel, square_kernel
from lightning_demo.kernels.launch import launch, mark_changed, on_device
from lightning_demo.kernels.spec import TileSpec
from lightning_demo.kernels.tables import TensorTable, tile_places, upload
from lightning_demo.kernels.transform import split_dct
from lightning_demo.kernels.update import update_kernel
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.layout import Bucket, Layout, Slot
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.optim.demo.state import Buffers

_TINY = torch.finfo(torch.float32).tiny
_FACTORS = 6
_COMPRESSING_AT_ONCE, _UPDATING_AT_ONCE = 3, 4  # programs on each multiprocessor


def dtypes_of(bucket: Bucket) -> frozenset[torch.dtype]:
    return frozenset(slot.param.dtype for slot in bucket.slots)


class _Plan:
    """What the launches for one bucket have in common from step to step."""

    def __init__(self, bucket: Bucket, numbers: dict[Slot, int], rule: Rule, device: torch.device) -> None:
        self.bucket = bucket
        self.spec = spec = TileSpec(bucket.height, bucket.width, bucket.codec, dtypes_of(bucket))
        self.nbytes = bucket.tiles * bucket.codec.tile_bytes
        self.places = tile_places([numbers[s] for s in bucket.slots], [s.tiling for s in bucket.slots], device)

        def basis(size: int, block: int, transposed: bool) -> Tensor | None:
            return split_dct(size, block, transposed, device) if rule.options.transform == "dct" else None

        self.ruler = torch.arange(max(spec.block_height, spec.block_width), dtype=torch.float16, device=device)
        self.forward = basis(spec.height, spec.block_height, False), basis(spec.width, spec.block_width, False)
        self.inverse = basis(spec.height, spec.block_height, True), basis(spec.width, spec.block_width, True)


class FusedStages(Stages):
    """Same state and same packet as the torch path. Nothing is read on the host, except by Muon's update."""

    def __init__(self, layout: Layout, rule: Rule) -> None:
        super().__init__(layout, rule)
        numbers = {slot: number for number, slot in enumerate(layout.slots)}
        tilings = [slot.tiling for slot in layout.slots]
        self._plans = [_Plan(bucket, numbers, rule, layout.device) for bucket in layout.buckets]
        self._params = [slot.param for slot in layout.slots]
        self._gradients, self._weights = (TensorTable(self._params, tilings, layout.device) for _ in range(2))
        self._tabled: Sequence[Recipe | None] = ()

    @override
    def all_finite(self, recipes: Sequence[Recipe | None]) -> Tensor:
        tiles = [plan.bucket.tiles for plan in self._plans]
        squares = torch.empty(sum(tiles), dtype=torch.float32, device=self.layout.device)
        with on_device(self.layout.device):
            gradients = self._gradients.of([recipe and recipe.gradient for recipe in recipes])
            self._tabled = recipes
            for plan, out in zip(self._plans, squares.split(tiles), strict=True):
                self._launch(square_kernel, plan, out, *plan.places, gradients, num_warps=plan.spec.warps)
        return squares.sum() < inf

    @override
    def compress(
        self, body: Tensor, buffers: Buffers, recipes: Sequence[Recipe | None], proceed: Tensor, step: int
    ) -> None:
        rule, device = self.rule, self.layout.device
        with on_device(self.layout.device):
            # The device is waiting for this launch, so the table that all_finite made is not made again.
            if not (self._tabled and all(map(is_, recipes, self._tabled))):
                self._gradients.of([recipe and recipe.gradient for recipe in recipes])
            gradients, self._tabled = self._gradients.table, ()
            weights = self._weights.of(self._params) if rule.coupled_decay else None
            factors = upload(self._factors(recipes), torch.float32, device)
            for plan, data in zip(self._plans, self._sections(body), strict=True):
                bucket, codec = plan.bucket, plan.bucket.codec
                picks = torch.zeros(bucket.tiles, codec.k, dtype=torch.int32, device=device)
                floats = picks.new_empty(bucket.tiles, 1 if codec.value_bits == 1 else codec.k, dtype=torch.float32)
                second_moments = buffers.of(bucket, "second_moment") if rule.has_second_moment else None
                self._launch(
                    compress_kernel,
                    plan,
                    *(picks, floats, buffers.of(bucket, "momentum"), second_moments),
                    *(*plan.places, gradients, weights, factors, proceed),
                    *(*plan.forward, rule.beta, rule.alpha),
                    num_warps=plan.spec.warps,
                    maxnreg=plan.spec.registers(_COMPRESSING_AT_ONCE),
                )
                self._launch(encode_kernel, plan, data, picks, floats, num_warps=1)

    @override
    def update(self, bodies: Tensor, rates: Tensor, step: int) -> None:
        if self.rule.update == "muon":
            super().update(bodies, rates, step)
            return
        with on_device(self.layout.device):
            weights, rates = self._weights.of(self._params), rates.contiguous()
            for plan, data in zip(self._plans, self._sections(bodies), strict=True):
                self._launch(
                    update_kernel,
                    plan,
                    *(data, data.stride(0), len(data)),
                    *(*plan.places, weights, rates),
                    *(*plan.inverse, plan.ruler, self.rule.update),
                    num_warps=plan.spec.warps,
                    maxnreg=plan.spec.registers(_UPDATING_AT_ONCE),
                )
        mark_changed(self._params)

    def _launch(self, kernel: Any, plan: _Plan, *args: Any, **options: int | None) -> None:
        launch(kernel, plan.bucket.tiles, *args, plan.spec, **options)

    def _sections(self, bodies: Tensor) -> Sequence[Tensor]:
        return bodies[..., : self.layout.body_bytes].split([plan.nbytes for plan in self._plans], dim=-1)

    @staticmethod
    def _factors(recipes: Sequence[Recipe | None]) -> list[float]:
        factors: list[float] = []
        row, conditioning, number = [0.0] * _FACTORS, None, 0
        for recipe in recipes:
            if recipe and (recipe.conditioning is not conditioning or recipe.number != number):
                conditioning, number = recipe.conditioning, recipe.number
                beta2, correction = conditioning.beta2, 1 - conditioning.beta2**number
                floor = max(conditioning.eps**2 * correction, _TINY)
                row = [
                    -1.0 if conditioning.maximize else 1.0,
                    conditioning.l2,
                    beta2,
                    1 - beta2,
                    floor,
                    sqrt(correction),
                ]
            factors += row
        return factors
