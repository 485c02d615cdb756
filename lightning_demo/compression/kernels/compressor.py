"""The tile compressor, as a few launches for each shape of tile."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import is_
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.compressor import Changes, TileCompressor
from lightning_demo.compression.inputs import GradInput, GradInputs, Received, moment_dtype
from lightning_demo.compression.kernels.codec import encode_kernel
from lightning_demo.compression.kernels.compress import compress_kernel, square_kernel
from lightning_demo.compression.kernels.direction import FACTORS, SHARED_PARTS, take_in_kernel
from lightning_demo.compression.kernels.overwrites import drop_kernel, signature_kernel, writes_kernel
from lightning_demo.compression.kernels.relay import relay_kernel, settle_kernel
from lightning_demo.compression.kernels.spec import TileSpec
from lightning_demo.compression.kernels.tables import TensorTable, tile_places
from lightning_demo.compression.kernels.transform import split_dct
from lightning_demo.compression.kernels.update import changes_kernel, update_kernel
from lightning_demo.compression.layout import Bucket, Buffers, Layout, Slot
from lightning_demo.compression.transforms import signs
from lightning_demo.ops.transfers import upload
from lightning_demo.ops.triton_support import mark_changed, on_device

_COMPRESSING_AT_ONCE, _UPDATING_AT_ONCE = 3, 4  # programs on each multiprocessor


class _BucketPlan:
    """What the launches for one bucket have in common from step to step."""

    def __init__(self, bucket: Bucket, numbers: dict[Slot, int], transform: str, device: torch.device) -> None:
        self.bucket = bucket
        dtypes, of_inputs = map(frozenset, zip(*(slot.dtypes for slot in bucket.slots), strict=True))
        spec = TileSpec(bucket.height, bucket.width, bucket.codec, dtypes, bucket.is_orthogonalized, of_inputs)
        self.spec = spec
        self.nbytes = bucket.tiles * bucket.codec.tile_bytes
        self.places = tile_places([numbers[s] for s in bucket.slots], [s.tiling for s in bucket.slots], device)

        def basis(size: int, block: int, transposed: bool) -> Tensor | None:
            return split_dct(size, block, transposed, device) if transform == "dct" else None

        self.signs = signs(bucket.width, device)
        self.ruler = torch.arange(max(spec.block_height, spec.block_width), dtype=torch.float16, device=device)
        self.forward = basis(spec.height, spec.block_height, False), basis(spec.width, spec.block_width, False)
        self.inverse = basis(spec.height, spec.block_height, True), basis(spec.width, spec.block_width, True)

    def new_picks(self, packets: int) -> tuple[Tensor, Tensor]:
        """Room for what is chosen, until it is encoded."""
        codec, shape = self.bucket.codec, (packets, self.bucket.tiles)
        picks = torch.zeros(*shape, codec.k, dtype=torch.int32, device=self.ruler.device)
        return picks, picks.new_empty(*shape, 1 if codec.value_bits == 1 else codec.k, dtype=torch.float32)


class FusedCompressor(TileCompressor):
    """Same state and same packet as the torch path. Nothing is read on the host, except by Muon's update."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        numbers = {slot: number for number, slot in enumerate(layout.slots)}
        tilings = [slot.tiling for slot in layout.slots]
        self._plans = [
            _BucketPlan(bucket, numbers, self.settings.transform, layout.device) for bucket in layout.buckets
        ]
        self._params = [slot.tensor for slot in layout.slots]
        dtypes = [each.dtype for each in self._params]
        of_moments = list(map(moment_dtype, dtypes))
        self._weights = TensorTable(dtypes, tilings, layout.device)
        self._gradients = TensorTable([slot.dtypes[1] for slot in layout.slots], tilings, layout.device)
        self._firsts, self._seconds = (TensorTable(of_moments, tilings, layout.device) for _ in range(2))
        self._tabled: GradInputs = ()

    @override
    def all_finite(self, inputs: GradInputs) -> Tensor:
        tiles = [plan.bucket.tiles for plan in self._plans]
        squares = torch.empty(sum(tiles), dtype=torch.float32, device=self.layout.device)
        with on_device(self.layout.device):
            gradients = self._gradients.of([each and each.gradient for each in inputs])
            self._tabled = inputs
            for plan, out in zip(self._plans, squares.split(tiles), strict=True):
                self._launch(square_kernel, plan, out, *plan.places, gradients, num_warps=plan.spec.warps)
        return squares.sum() < inf

    @override
    def compress(self, body: Tensor, buffers: Buffers, inputs: GradInputs, proceed: Tensor, step: int) -> None:
        settings, device = self.settings, self.layout.device
        with on_device(self.layout.device):
            # The device is waiting for this launch, so the table that all_finite made is not made again.
            if not (self._tabled and all(map(is_, inputs, self._tabled))):
                self._gradients.of([each and each.gradient for each in inputs])
            gradients, self._tabled = self._gradients.table, ()
            weights = self._weights.of(self._params) if settings.has_l2 else None
            factors = upload(_factors(inputs), torch.float32, device)
            moments = (*self._moments(inputs), _shared(inputs, device)) if settings.normalizes else (None, None, None)
            for plan, data in zip(self._plans, self._sections(body), strict=True):
                picks, floats = plan.new_picks(1)
                self._launch(
                    compress_kernel,
                    plan,
                    *(picks, floats, buffers[plan.bucket, "momentum"]),
                    *(*plan.places, gradients, weights, *moments, factors, proceed),
                    *(*plan.forward, settings.beta, settings.alpha),
                    num_warps=plan.spec.warps,
                    maxnreg=plan.spec.registers(_COMPRESSING_AT_ONCE),
                )
                self._launch(encode_kernel, plan, data, picks, floats, num_warps=1)

    @override
    def relay(self, rows: Tensor, buffers: Buffers, received: Received) -> None:
        with on_device(self.layout.device):
            for plan, data, terms in self._terms_of_sums(rows, buffers, received):
                picks, floats = plan.new_picks(len(data))
                options = {"num_warps": plan.spec.warps, "maxnreg": plan.spec.registers(_COMPRESSING_AT_ONCE)}
                self._launch(relay_kernel, plan, picks, floats, *terms, **options)
                for arguments in zip(data, picks, floats, strict=True):
                    self._launch(encode_kernel, plan, *arguments, num_warps=1)

    @override
    def settle(self, rows: Tensor, buffers: Buffers, received: Received) -> None:
        with on_device(self.layout.device):
            for plan, data, terms in self._terms_of_sums(rows, buffers, received):
                options = {"num_warps": plan.spec.warps, "maxnreg": plan.spec.registers(_COMPRESSING_AT_ONCE)}
                self._launch(settle_kernel, plan, data, data.stride(0), *terms, **options)

    def _terms_of_sums(
        self, rows: Tensor, buffers: Buffers, received: Received
    ) -> Iterator[tuple[_BucketPlan, Tensor, tuple[Any, ...]]]:
        """For each bucket: its plan, its bytes in ``rows``, and the arguments that an owner's two kernels share."""
        buckets = zip(self._plans, self._sections(rows), self._sections(received.bodies), strict=True)
        for (plan, data, bodies), is_applied in zip(buckets, received.is_applied, strict=True):
            terms = buffers[plan.bucket, "momentum"], is_applied, bodies, bodies.stride(0), len(bodies)
            yield plan, data, (*terms, received.weight, received.unit, plan.ruler, len(rows))

    @override
    def take_in(self, inputs: GradInputs, proceed: Tensor) -> None:
        with on_device(self.layout.device):
            gradients, self._tabled = self._gradients.of([each and each.gradient for each in inputs]), ()
            weights = self._weights.of(self._params) if self.settings.has_l2 else None
            arguments = (
                gradients,
                weights,
                *self._moments(inputs),
                upload(_factors(inputs), torch.float32, self.layout.device),
            )
            for plan in self._plans:
                self._launch(take_in_kernel, plan, *plan.places, *arguments, proceed, num_warps=plan.spec.warps)

    @override
    def signatures(self) -> list[Tensor]:
        result = self.layout.new_signatures()
        with on_device(self.layout.device):
            weights = self._weights.of(self._params)
            for plan, out in zip(self._plans, result, strict=True):
                self._launch(signature_kernel, plan, out, *plan.places, weights, plan.signs, num_warps=plan.spec.warps)
        return result

    @override
    def find_writes(
        self, before: list[Tensor], after: list[Tensor], written_at: list[Tensor], step: int, since: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        changes = [torch.empty_like(each, dtype=torch.float32) for each in written_at]
        are_first = [torch.empty_like(each, dtype=torch.bool) for each in written_at]
        with on_device(self.layout.device):
            for plan, *tensors in zip(self._plans, changes, are_first, before, after, written_at, strict=True):
                self._launch(writes_kernel, plan, *tensors, step, since, num_warps=1)
        return changes, are_first

    @override
    def drop_overwritten(self, buffers: Buffers, changes: list[Tensor], always: list[Tensor]) -> list[Tensor]:
        result = [torch.empty_like(each) for each in always]
        with on_device(self.layout.device):
            for plan, dropped, *flags in zip(self._plans, result, changes, always, strict=True):
                momentum = buffers[plan.bucket, "momentum"]
                self._launch(drop_kernel, plan, dropped, momentum, *flags, num_warps=plan.spec.warps)
        return result

    @override
    def update(self, bodies: Tensor, rates: Tensor, step: int) -> None:
        if self.settings.phi == "muon":
            super().update(bodies, rates, step)
        else:
            self._update(bodies, rates, [None] * len(self._plans))

    @override
    def update_and_sign(self, bodies: Tensor, rates: Tensor, step: int) -> list[Tensor]:
        if self.settings.phi == "muon":
            return super().update_and_sign(bodies, rates, step)
        signatures = self.layout.new_signatures()
        self._update(bodies, rates, signatures)
        return signatures

    def _update(self, bodies: Tensor, rates: Tensor, signatures: Sequence[Tensor | None]) -> None:
        with on_device(self.layout.device):
            weights, rates = self._weights.of(self._params), rates.contiguous()
            for plan, data, out in zip(self._plans, self._sections(bodies), signatures, strict=True):
                self._launch(
                    update_kernel,
                    plan,
                    *(data, data.stride(0), len(data)),
                    *(*plan.places, weights, rates, out, plan.signs),
                    *(*plan.inverse, plan.ruler, self.settings.phi),
                    num_warps=plan.spec.warps,
                    maxnreg=plan.spec.registers(_UPDATING_AT_ONCE),
                )
        mark_changed(self._params)

    @override
    def changes(self, body: Tensor, factor: float) -> Changes:
        changes = {}
        with on_device(self.layout.device):
            for plan, data in zip(self._plans, self._sections(body), strict=True):
                slots = plan.bucket.slots
                counts = [slot.tiling.tiles * plan.bucket.codec.k for slot in slots]
                places, amounts = (data.new_empty(sum(counts), dtype=each) for each in (torch.int64, torch.float32))
                warps = min(max(plan.spec.block_k // 32, 1), 16)  # decoding is long, so a thread has one value or two
                self._launch(changes_kernel, plan, places, amounts, data, *plan.places, factor, num_warps=warps)
                for slot, *parts in zip(slots, places.split(counts), amounts.split(counts), strict=True):
                    changes[slot.index] = parts
        return changes

    def _moments(self, inputs: GradInputs) -> tuple[Tensor, Tensor]:
        moments = [each and each.moments for each in inputs]
        firsts = self._firsts.of([each and each.first for each in moments])
        return firsts, self._seconds.of([each and each.second for each in moments])

    def _launch(self, kernel: Any, plan: _BucketPlan, *args: Any, **options: int | None) -> None:
        kernel[(plan.bucket.tiles,)](*args, plan.spec, **options)

    def _sections(self, bodies: Tensor) -> Sequence[Tensor]:
        return bodies[..., : self.layout.body_bytes].split([plan.nbytes for plan in self._plans], dim=-1)


def _shared(inputs: GradInputs, device: torch.device) -> Tensor:
    parts = (each and each.moments and each.moments.shared for each in inputs)
    return upload([each.addresses() if each else [0] * SHARED_PARTS.value for each in parts], torch.int64, device)


def _factors(inputs: GradInputs) -> list[float]:
    """A row for each slot, in the order that ``direction.py`` gives."""
    factors: list[float] = []
    row, last = [0.0] * FACTORS.value, None
    for each in inputs:
        kind = each and (*each[1:3], each.moments and each.moments.second is None)
        if each and kind != last:
            row, last = _row_of_factors(each), kind
        factors += row
    return factors


def _row_of_factors(each: GradInput) -> list[float]:
    how = each.conditioning
    is_adams = each.moments is not None and each.moments.second is not None
    bias, eps, scale = how.corrections(each.number) if is_adams else (1.0, 0.0, how.scale)
    of_moments = [1 - how.beta1, how.beta2, 1 - how.beta2, bias, eps]
    return [-1.0 if how.maximize else 1.0, how.l2, *of_moments, scale, how.lead * scale, how.lead_limit]
