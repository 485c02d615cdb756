"""Tensors reduced to one number on their device: a norm, and a checksum."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from lightning_demo.ops.batches import grouped
from lightning_demo.torch_patches import foreach

_UP_TO_FP32 = (torch.float32, torch.bfloat16, torch.float16)
_CHECKSUM_CHUNK = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The norm of them all, in fp32 on the device. It is not finite if a value is not, or if its square is not."""
    if not all(gradient.is_cuda and gradient.dtype in _UP_TO_FP32 for gradient in gradients):
        return _norm_one_by_one(gradients, device)
    alike = grouped(filter(Tensor.numel, gradients), attrgetter("dtype"))
    norms = [each for tensors in alike for each in foreach.norm(tensors, 2, dtype=torch.float32)]
    return (
        torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros((), dtype=torch.float32, device=device)
    )


def _norm_one_by_one(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    squares = torch.zeros((), dtype=torch.float32, device=device)
    for gradient in gradients:
        if gradient.is_cpu and gradient.dtype == torch.float32 and gradient.is_contiguous():
            squares += torch.dot(gradient.view(-1), gradient.view(-1))  # several times faster than a norm
        else:
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            squares += torch.linalg.vector_norm(gradient, dtype=dtype).square()
    return squares.sqrt()


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's bit patterns: exact, and independent of the order of summation."""
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.int64)
    words = tensor.detach().reshape(-1).view(_INTEGERS[min(tensor.element_size(), 8)])
    # The sum converts its input first; on a CPU, chunks keep that copy in the cache.
    chunks = words.split(_CHECKSUM_CHUNK if tensor.is_cpu else 64 * _CHECKSUM_CHUNK)
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in chunks]).sum()
