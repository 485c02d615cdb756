"""Choosing the fastest compressor that works on every rank."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.layout import Layout
from lightning_demo.ops import triton_support
from lightning_demo.torch_patches import is_addressable

# A tile must fit in one block's registers.
_LARGEST_CHUNK, _LARGEST_TOPK = 64, 1024


def choose_compressor(layout: Layout, all_gather_object: Callable[[Any], list[Any]]) -> type[TileCompressor]:
    """Every rank calls this at the same point, each with its own layout.

    The kernels round differently from torch, so replicas stay equal only if all ranks use them or none does.
    """
    settings = layout.settings
    fits = settings.chunk <= _LARGEST_CHUNK and settings.topk <= _LARGEST_TOPK
    if not (settings.fused and fits and settings.transform != "random"):
        return TileCompressor

    def check() -> None:
        from lightning_demo.compression.kernels.check import check_layout  # Triton may be missing, and loads slowly

        check_layout(layout)

    # An empty layout leaves the choice to the other ranks.
    suits = all(triton_support.suits(layout.device, s.tensor.dtype) and is_addressable(s.tensor) for s in layout.slots)
    verdicts = all_gather_object((suits, suits and layout.slots and triton_support.failure_of(check, layout.device)))
    failures = [f"rank {rank} ({failure})" for rank, (_, failure) in enumerate(verdicts) if failure]
    if failures:
        warnings.warn(
            f"The compressor's Triton kernels failed on {failures[0]}, so all ranks use the slower torch path. Under"
            " DeMo, pass fused=False to choose that path without this warning.",
            stacklevel=2,
        )
    if failures or not layout.slots or not all(suits for suits, _ in verdicts):
        return TileCompressor
    from lightning_demo.compression.kernels.compressor import FusedCompressor

    return FusedCompressor
