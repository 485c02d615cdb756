"""Comparing the kernels with the torch path, on the device that will run them."""

from dataclasses import replace
from functools import cache
from math import inf

import torch
from torch import Tensor

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.inputs import Conditioning, GradInput, GradInputs, Moments, Received, moment_dtype
from lightning_demo.compression.kernels.compressor import FusedCompressor
from lightning_demo.compression.layout import Buffers, Compression, Layout, Slot
from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops.shared_moment import SharedMoment
from lightning_demo.ops.triton_support import require_close

_WORKERS, _LARGEST_BAND = 3, 1 << 31
_AFTER_NEWTON_SCHULZ = 3e-2  # the kernel multiplies in fp16, and five rounds magnify its rounding


def check_layout(layout: Layout) -> None:
    for bucket in layout.buckets:
        if bucket.height > 1 and any(bucket.height * slot.tiling.cols > _LARGEST_BAND for slot in bucket.slots):
            raise ValueError(f"a row of a parameter's tiles has more than {_LARGEST_BAND} elements")
        dtypes = frozenset(slot.dtypes for slot in bucket.slots)
        check_tile(bucket.height, bucket.width, dtypes, layout.settings, layout.device, bucket.is_orthogonalized)


@cache
def check_tile(
    height: int,
    width: int,
    dtypes: frozenset[tuple[torch.dtype, torch.dtype]],
    settings: Compression,
    device: torch.device,
    is_orthogonalized: bool,
) -> None:
    """Compile and run every kernel for one shape of tile. Raises if a result is wrong.

    ``dtypes`` are those of ``Slot.dtypes``.
    """
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def samples(of_inputs: bool = True) -> list[Tensor]:
        """In each dtype, a contiguous tile and one that is not."""
        pairs = sorted(dtypes, key=str)
        return [random(height, width, stride).to(pair[of_inputs])[:, :, 0] for pair in pairs for stride in (1, 2)]

    tiling = Tiling.of((height, width), settings.chunk)
    with_inputs = enumerate(zip(samples(of_inputs=False), samples(), strict=True))
    layout = Layout((Slot(x, tiling, index, is_orthogonalized, u.dtype) for index, (x, u) in with_inputs), settings)
    buffers = layout.new_buffers()
    if settings.rounds:
        for state in buffers.values():
            state.copy_(random(*state.shape))
        sent = torch.zeros(_WORKERS, layout.body_bytes, dtype=torch.uint8, device=device)
        for body in sent:
            inputs, proceed = list(map(GradInput, samples())), torch.ones((), dtype=torch.bool, device=device)
            TileCompressor(layout).compress(body, layout.new_buffers(), inputs, proceed, step=0)
        compare_relay(layout, buffers, sent)
        compare_overwrites(layout, buffers)
        return

    def an_input(gradient: Tensor, worker: int) -> GradInput:
        """The last worker has a shared moment, and a limit on its lead."""
        is_last = worker == _WORKERS - 1
        how = Conditioning(l2=0.1 * settings.has_l2, beta2=0.9, lead=float(worker), lead_limit=1.0 if is_last else inf)
        first, second = random(2, height, width).to(moment_dtype(gradient.dtype))
        if not settings.normalizes or is_orthogonalized:
            return GradInput(gradient, how, 2, Moments(first) if is_orthogonalized else None)
        limits = torch.tensor([0.5, 2.0]).to(device, torch.float32)
        shared = SharedMoment(limits, random(width).abs(), random(height).abs(), 1 + random(height).abs())
        moments = Moments(first, second.abs(), shared if is_last else None)
        return GradInput(gradient, how, 2, moments)

    bodies = []
    for worker in range(_WORKERS):
        for state in buffers.values():
            state.copy_(random(*state.shape).abs())
        bodies.append(compare_compress(layout, buffers, [an_input(each, worker) for each in samples()]))
    if settings.normalizes:
        compare_take_in(layout, [an_input(each, 0) for each in samples()])
    compare_overwrites(layout, buffers)
    if settings.transform == "identity":
        compare_changes(layout, bodies[0])
    if settings.phi != "muon":
        rates = torch.tensor([[0.25, 0.125]] * len(layout.slots), dtype=torch.float32, device=device)
        compare_update(layout, torch.stack(bodies), rates)
        if settings.phi == "identity":
            compare_signed_update(layout, bodies[0].unsqueeze(0), rates)


def compare_compress(layout: Layout, buffers: Buffers, inputs: GradInputs) -> Tensor:
    """Compress both ways from the same state. Returns the kernels' body, and leaves their state.

    Rounding may settle a near-tie either way, so this compares what a tie does not change: the momentum with what
    was sent put back, and the error of what was sent.
    """
    state = [*buffers.values(), *_moments_in(inputs)]
    initial, results = [tensor.clone() for tensor in state], []
    for compressor in (TileCompressor(layout), FusedCompressor(layout)):
        for tensor, values in zip(state, initial, strict=True):
            tensor.copy_(values)
        body = torch.zeros(layout.body_bytes, dtype=torch.uint8, device=layout.device)
        finite = compressor.all_finite(inputs)
        compressor.compress(body, buffers, inputs, finite, step=0)
        result = [("the finite flag", finite.float(), 0.0)]
        sections = body.split([bucket.tiles * bucket.codec.tile_bytes for bucket in layout.buckets])
        for bucket, data in zip(layout.buckets, sections, strict=True):
            left_over = buffers[bucket, "momentum"].flatten(1)
            sent = torch.zeros_like(left_over).scatter_add_(1, *bucket.codec.decode(data.view(bucket.tiles, -1)))
            momentum = left_over + layout.settings.alpha * sent
            result += [("the momentum", momentum, _AFTER_NEWTON_SCHULZ if bucket.is_orthogonalized else 1e-5)]
            result += [("the packet", torch.stack([momentum.norm(dim=1), (momentum - sent).norm(dim=1)]), 5e-3)]
        result += [("the moment", each.clone(), _tolerance_for(each)) for each in _moments_in(inputs)]
        results.append(result)
    for (name, expected, tolerance), (_, actual, _) in zip(*results, strict=True):
        require_close(name, actual, expected, tolerance)
    return body


def compare_relay(layout: Layout, buffers: Buffers, bodies: Tensor) -> None:
    """The first tile is not applied. A near-tie may go either way, so rows are judged by how much they leave out."""
    flags = [torch.arange(bucket.tiles, device=layout.device) > 0 for bucket in layout.buckets]
    received = Received(bodies, weight=0.75, unit=3.0, is_applied=flags)
    plain, fused = TileCompressor(layout), FusedCompressor(layout)

    def left_out(compressor: TileCompressor, rows: Tensor) -> list[Tensor]:
        copies = {key: buffer.clone() for key, buffer in buffers.items()}
        compressor.settle(rows, copies, received)
        return [each.flatten(1) for each in copies.values()]

    plain_rows, rows = bodies.new_zeros(2, layout.settings.rounds, layout.body_bytes)
    plain.relay(plain_rows, buffers, received)
    fused.relay(rows, buffers, received)
    results = left_out(fused, rows), left_out(plain, rows), left_out(plain, plain_rows)
    for actual, expected, of_plain_rows in zip(*results, strict=True):
        require_close("an owner's error", actual, expected, 1e-5)
        require_close("an owner's packet", expected.norm(dim=1), of_plain_rows.norm(dim=1), 5e-3)


def compare_take_in(layout: Layout, inputs: GradInputs) -> None:
    moments, proceed = _moments_in(inputs), torch.ones((), dtype=torch.bool, device=layout.device)
    initial = [each.clone() for each in moments]
    TileCompressor(layout).take_in(inputs, proceed)
    expected = [each.clone() for each in moments]
    for moment, values in zip(moments, initial, strict=True):
        moment.copy_(values)
    FusedCompressor(layout).take_in(inputs, proceed)
    for actual, values in zip(moments, expected, strict=True):
        require_close("the moment", actual, values, _tolerance_for(actual))


def compare_overwrites(layout: Layout, buffers: Buffers) -> None:
    """The tiles take turns to have no change, a small one, a small one that counts, and a large one."""
    results = []
    for compressor in (TileCompressor(layout), FusedCompressor(layout)):
        result = compressor.signatures()
        for shift in (0, 2):
            turns = [(shift + torch.arange(bucket.tiles, device=layout.device)) % 4 for bucket in layout.buckets]
            changes = [torch.tensor([0, 1e-20, 1e-20, 1e20]).to(layout.device, torch.float32)[each] for each in turns]
            copies = {key: buffer.clone() for key, buffer in buffers.items()}
            dropped = compressor.drop_overwritten(copies, changes, [each % 2 == 0 for each in turns])
            result += [*copies.values(), *(each.float() for each in dropped)]
            after = result[: len(turns)]
            before = [now * (1 + turn.unsqueeze(1) // 2) for now, turn in zip(after, turns, strict=True)]
            written_at = [turn % 2 for turn in turns]
            changes, are_first = compressor.find_writes(before, after, written_at, step=5, since=0)
            result += [each.float() for each in (*changes, *are_first, *written_at)]
        results.append(result)
    for expected, actual in zip(*results, strict=True):
        require_close("the check for overwritten weights", actual, expected, 1e-5)


def compare_changes(layout: Layout, body: Tensor) -> None:
    expected, actual = (each(layout).changes(body, 0.5) for each in (TileCompressor, FusedCompressor))
    for index, (places, amounts) in expected.items():
        require_close("a packet's values", actual[index][1], amounts, 0.0)
        require_close("a packet's places", actual[index][0], places.where(amounts != 0, actual[index][0]), 0.0)


def _tolerance_for(stored: Tensor) -> float:
    return max(torch.finfo(stored.dtype).eps, 1e-5)


def _moments_in(inputs: GradInputs) -> list[Tensor]:
    return [moment for each in inputs if each and each.moments for moment in each.moments[:2] if moment is not None]


def compare_update(layout: Layout, bodies: Tensor, rates: Tensor) -> None:
    """Update both ways from the same weights, and leave the kernels'. Signs of sums near zero are not compared."""
    params, settings = [slot.tensor for slot in layout.slots], layout.settings
    initial = [param.clone() for param in params]

    def after(compressor: TileCompressor, weights: list[Tensor], rates: Tensor) -> list[Tensor]:
        for param, values in zip(params, weights, strict=True):
            param.copy_(values)
        compressor.update(bodies, rates, step=0)
        return [param.to(torch.float32, copy=True) for param in params]

    sums = None
    if settings.phi == "sign" and settings.transform != "identity":
        linear = Layout(layout.slots, replace(settings, phi="identity"))
        sums = after(TileCompressor(linear), [torch.zeros_like(param) for param in params], torch.ones_like(rates))
    results = after(TileCompressor(layout), initial, rates), after(FusedCompressor(layout), initial, rates)
    for index, (param, expected, actual) in enumerate(zip(params, *results, strict=True)):
        if sums is not None:
            sizes = sums[index].abs()
            actual = torch.where(sizes < 1e-5 * sizes.max(), expected, actual)
        require_close("the weights", actual, expected, _tolerance_for(param))


def compare_signed_update(layout: Layout, bodies: Tensor, rates: Tensor) -> None:
    """The first slot stands still. A signature that the two kernels round differently would count as a write."""
    compressor, params = FusedCompressor(layout), [slot.tensor for slot in layout.slots]
    initial, rates = [param.clone() for param in params], torch.cat([0 * rates[:1], rates[1:]])
    signatures = compressor.update_and_sign(bodies, rates, step=0)
    for actual, expected in zip(signatures, compressor.signatures(), strict=True):
        require_close("the signature of the new weights", actual, expected, torch.finfo(torch.float32).eps)
    updated = [param.to(torch.float32, copy=True) for param in params]
    for param, values in zip(params, initial, strict=True):
        param.copy_(values)
    TileCompressor(layout).update(bodies, rates, step=0)
    for actual, param in zip(updated, params, strict=True):
        require_close("the weights", actual, param.float(), _tolerance_for(param))
