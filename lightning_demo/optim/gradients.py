"""What is checked of a worker's gradients before they reach any state."""

from collections.abc import Sequence

import torch
from torch import Tensor


def norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The norm of them all, in fp32 on the device. It is not finite if a value is not, or if its square is not."""
    squares = torch.zeros((), dtype=torch.float32, device=device)
    together = []
    for gradient in gradients:
        if gradient.is_cuda and gradient.dtype == torch.float32 and gradient.numel():
            together.append(gradient)
        elif gradient.is_cpu and gradient.dtype == torch.float32 and gradient.is_contiguous():
            squares += torch.dot(gradient.view(-1), gradient.view(-1))  # several times faster than a norm
        else:
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            squares += torch.linalg.vector_norm(gradient, dtype=dtype).square()
    if together:
        squares += torch.stack(torch._foreach_norm(together)).square().sum()
    return squares.sqrt()
