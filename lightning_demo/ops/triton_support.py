"""Where Triton kernels can run, and what surrounds a launch. This module does not import Triton."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

_OLDEST_TRITON, _OLDEST_GPU = (3, 6), (8, 0)
_LONGEST_REASON = 400


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels are meant for such a tensor. They hold PTX, which is NVIDIA's alone."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    is_there = device.type == "cpu" if is_interpreted else device.type == "cuda" and torch.version.hip is None
    return is_there and dtype in (torch.float32, torch.bfloat16, torch.float16)


def failure_of(check: Callable[[], object], device: torch.device) -> str | None:
    """Why the kernels that ``check`` imports and tries cannot be used, if they cannot."""
    try:
        version = import_module("triton").__version__
        if Version(version).release < _OLDEST_TRITON:
            return f"they need Triton 3.6, which comes with torch 2.10, and found {version}"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            return f"they need compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
        check()
    except Exception as error:  # a compiler can fail in many ways, and the other ranks are waiting
        return f"{type(error).__name__}: {str(error).strip()[-_LONGEST_REASON:]}"
    return None


@cache
def kernels_work(
    owner: str, check: Callable[..., object], device: torch.device, *arguments: Hashable, advice: str = ""
) -> bool:
    """Try ``check(device, *arguments)`` once, and warn if it fails.

    Each process decides alone, so this is for kernels that need not give the same bits on every rank.
    """
    failure = failure_of(lambda: check(device, *arguments), device)
    if failure:
        message = f"{owner}'s Triton kernels failed ({failure}), so it uses the slower torch path. {advice}"
        warnings.warn(message.rstrip(), stacklevel=2)
    return failure is None


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error, size = float((actual - expected).abs().max()), float(expected.abs().max())
    if not error <= tolerance * size:
        raise RuntimeError(f"{name} differs from the torch path's by {error:.3g}, on values up to {size:.3g}")


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whatever its arguments' is."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def mark_changed(tensors: Iterable[Tensor]) -> None:
    """Autograd must know of writes that it cannot see, to catch a backward pass through old weights."""
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)
