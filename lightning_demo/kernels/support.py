"""Where the kernels can run. Unlike its neighbours, this module needs no Triton."""

import os
from collections.abc import Callable
from importlib import import_module

import torch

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
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            return f"they need Triton 3.6, which comes with torch 2.10, and found {version}"
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            return f"they need compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
        check()
    except Exception as error:  # a compiler can fail in many ways, and the other ranks are waiting
        return f"{type(error).__name__}: {str(error).strip()[-_LONGEST_REASON:]}"
    return None
