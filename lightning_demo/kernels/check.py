"""Comparing the kernels with the torch path, on the device that will run them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from lightning_demo.kernels.stages import FusedStages
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.rules import Conditioning, Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.optim.demo.state import Buffers, buffer_names

_WORKERS = 3


@cache
def check_tile(height: int, width: int, dtypes: frozenset[torch.dtype], rule: Rule, device: torch.device) -> None:
    """Compile and run every kernel for one shape of tile. Raises if a result is wrong."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def samples() -> list[Tensor]:
        """In each dtype, a contiguous tile and one that is not."""
        return [
            random(height, width, stride).to(dtype)[:, :, 0] for dtype in sorted(dtypes, key=str) for stride in (1, 2)
        ]

    layout = layout_of(samples(), rule)
    buffers = Buffers(layout, rule, {slot.owner: {} for slot in layout.slots})
    conditioning = Conditioning(maximize=False, l2=0.1 * rule.coupled_decay, beta2=0.9, eps=1e-8)
    bodies = []
    for _ in range(_WORKERS):
        for name in buffer_names(rule):
            state = buffers.of(layout.buckets[0], name)
            state.copy_(random(*state.shape).abs())
        bodies.append(compare_compress(layout, rule, buffers, [Recipe(g, conditioning, 2) for g in samples()]))
    if rule.update != "muon":
        rates = torch.tensor([[0.25, 0.125]] * len(layout.slots), dtype=torch.float32, device=device)
        compare_update(layout, rule, torch.stack(bodies), rates)


def layout_of(params: list[Tensor], rule: Rule) -> Layout:
    return Layout([(index, 0, param) for index, param in enumerate(params)], rule.options)


def compare_compress(layout: Layout, rule: Rule, buffers: Buffers, recipes: Sequence[Recipe | None]) -> Tensor:
    """Compress both ways from the same state. Returns the kernels' body, and leaves their state.

    Rounding may settle a near-tie either way, so this compares what a tie does not change: the momentum with what
    was sent put back, and the error of what was sent.
    """
    state = [buffers.of(bucket, name) for bucket in layout.buckets for name in buffer_names(rule)]
    initial, results = [tensor.clone() for tensor in state], []
    for stages in (Stages(layout, rule), FusedStages(layout, rule)):
        for tensor, values in zip(state, initial, strict=True):
            tensor.copy_(values)
        body = torch.zeros(layout.body_bytes, dtype=torch.uint8, device=layout.device)
        finite = stages.all_finite(recipes)
        stages.compress(body, buffers, recipes, finite, step=0)
        result = [("the finite flag", finite.float(), 0.0)]
        sections = body.split([bucket.tiles * bucket.codec.tile_bytes for bucket in layout.buckets])
        for bucket, data in zip(layout.buckets, sections, strict=True):
            left_over = buffers.of(bucket, "momentum").flatten(1)
            sent = torch.zeros_like(left_over).scatter_add_(1, *bucket.codec.decode(data.view(bucket.tiles, -1)))
            momentum = left_over + rule.alpha * sent
            result += [("the momentum", momentum, 1e-5)]
            result += [("the packet", torch.stack([momentum.norm(dim=1), (momentum - sent).norm(dim=1)]), 5e-3)]
            if rule.has_second_moment:
                result += [("the second moment", buffers.of(bucket, "second_moment").clone(), 1e-5)]
        results.append(result)
    for (name, expected, tolerance), (_, actual, _) in zip(*results, strict=True):
        require_close(name, actual, expected, tolerance)
    return body


def compare_update(layout: Layout, rule: Rule, bodies: Tensor, rates: Tensor) -> None:
    """Update both ways from the same weights, and leave the kernels'. Signs of sums near zero are not compared."""
    params = [slot.param for slot in layout.slots]
    initial = [param.clone() for param in params]

    def after(stages: Stages, weights: list[Tensor], rates: Tensor) -> list[Tensor]:
        for param, values in zip(params, weights, strict=True):
            param.copy_(values)
        stages.update(bodies, rates, step=0)
        return [param.to(torch.float32, copy=True) for param in params]

    sums = None
    if rule.update == "sign" and rule.options.transform != "identity":
        linear = replace(rule, options=replace(rule.options, update="identity"))
        sums = after(Stages(layout, linear), [torch.zeros_like(param) for param in params], torch.ones_like(rates))
    results = after(Stages(layout, rule), initial, rates), after(FusedStages(layout, rule), initial, rates)
    for index, (param, expected, actual) in enumerate(zip(params, *results, strict=True)):
        if sums is not None:
            sizes = sums[index].abs()
            actual = torch.where(sizes < 1e-5 * sizes.max(), expected, actual)
        require_close("the weights", actual, expected, max(torch.finfo(param.dtype).eps, 1e-5))


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error, size = float((actual - expected).abs().max()), float(expected.abs().max())
    if not error <= tolerance * size:
        raise RuntimeError(f"{name} differs from the torch path's by {error:.3g}, on values up to {size:.3g}")
