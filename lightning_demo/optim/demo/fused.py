"""Choosing the fastest stages that work on every rank."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_demo.kernels import support
from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.options import DeMoOptions

# A tile must fit in one block's registers.
_LARGEST_CHUNK, _LARGEST_TOPK = 64, 256


def choose_stages(layout: Layout, rule: Rule, all_gather_object: Callable[[Any], list[Any]]) -> Stages:
    """Every rank calls this at the same point, each with its own layout.

    The kernels round differently from torch, so replicas stay equal only if all ranks use them or none does.
    """
    if not _kernels_cover(rule.options):
        return Stages(layout, rule)
    # An empty layout leaves the choice to the other ranks.
    suits = all(support.suits(slot.param.device, slot.param.dtype) for slot in layout.slots)
    failure = support.failure_of(lambda: _check(layout, rule), layout.device) if suits and layout.slots else None
    verdicts = all_gather_object((suits, failure))
    failures = [(rank, failure) for rank, (_, failure) in enumerate(verdicts) if failure]
    if failures:
        warnings.warn(
            f"DeMo's Triton kernels failed on rank {failures[0][0]} ({failures[0][1]}), so all ranks use the slower"
            " torch path. Pass fused=False to choose it without this warning.",
            stacklevel=2,
        )
    if failures or not layout.slots or not all(suits for suits, _ in verdicts):
        return Stages(layout, rule)
    from lightning_demo.kernels.stages import FusedStages

    return FusedStages(layout, rule)


def _kernels_cover(options: DeMoOptions) -> bool:
    fits = options.chunk <= _LARGEST_CHUNK and options.topk <= _LARGEST_TOPK
    return options.fused and fits and options.transform != "random"


def _check(layout: Layout, rule: Rule) -> None:
    # Imported late: Triton may be missing, and takes a while to load.
    from lightning_demo.kernels.check import check_tile
    from lightning_demo.kernels.stages import dtypes_of

    for bucket in layout.buckets:
        check_tile(bucket.height, bucket.width, dtypes_of(bucket), rule, layout.device)
