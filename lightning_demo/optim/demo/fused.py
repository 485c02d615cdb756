"""Choosing the fastest stages that work on every rank."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.options import DeMoOptions

# A tile must fit in one block's registers.
_LARGEST_CHUNK, _LARGEST_TOPK = 64, 256
_LONGEST_REASON = 400


def choose_stages(layout: Layout, rule: Rule, all_gather_object: Callable[[Any], list[Any]]) -> Stages:
    """Every rank calls this at the same point, each with its own layout.

    The kernels round differently from torch, so replicas stay equal only if all ranks use them or none does.
    """
    if not _kernels_cover(rule.options):
        return Stages(layout, rule)
    stages, suits, failure = Stages(layout, rule), _kernels_suit(layout), None
    if suits and layout.slots:
        try:
            stages = _checked_kernels(layout, rule)
        except Exception as error:  # a compiler can fail in many ways, and the other ranks are waiting
            failure = f"{type(error).__name__}: {str(error).strip()[-_LONGEST_REASON:]}"
    verdicts = all_gather_object((suits, failure))
    failures = [(rank, failure) for rank, (_, failure) in enumerate(verdicts) if failure]
    if failures:
        warnings.warn(
            f"DeMo's Triton kernels failed on rank {failures[0][0]} ({failures[0][1]}), so all ranks use the slower"
            " torch path. Pass fused=False to choose it without this warning.",
            stacklevel=2,
        )
    return stages if not failures and all(suits for suits, _ in verdicts) else Stages(layout, rule)


def _kernels_cover(options: DeMoOptions) -> bool:
    fits = options.chunk <= _LARGEST_CHUNK and options.topk <= _LARGEST_TOPK
    return options.fused and fits and options.transform != "random"


def _kernels_suit(layout: Layout) -> bool:
    """True for an empty layout, which leaves the choice to the other ranks."""
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    return all(slot.param.device.type == device and slot.param.dtype != torch.float64 for slot in layout.slots)


def _checked_kernels(layout: Layout, rule: Rule) -> Stages:
    # Imported late: Triton may be missing, and takes a while to load.
    from lightning_demo.kernels.check import check_tile
    from lightning_demo.kernels.stages import FusedStages

    for bucket in layout.buckets:
        check_tile(bucket.height, bucket.width, rule, layout.device)
    return FusedStages(layout, rule)
