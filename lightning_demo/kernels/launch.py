"""What surrounds a kernel's launch."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, *args: Any, **options: int | None) -> None:
    if programs:
        kernel[(programs,)](*args, **options)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, whatever its arguments' is."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def mark_changed(tensors: Iterable[Tensor]) -> None:
    """Autograd must know of writes that it cannot see, to catch a backward pass through old weights."""
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)
