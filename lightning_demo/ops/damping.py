"""Shortening an update along its strongest direction, which is where a delay makes training oscillate."""

import torch
from torch import Tensor

SHARE = 0.5  # of the update's component along that direction
LEAST_SQUARE = 1e-36  # keeps a matrix of zeros from being divided by its norm


def damp_top_direction_(matrices: Tensor, scratch: Tensor) -> Tensor:
    """Halve each matrix's top singular component, and then scale the matrix back to its old norm. Zeros stay zero.

    One round of power iteration, from the sum of the rows, finds the component. ``scratch`` has the same shape.

    >>> damp_top_direction_(torch.tensor([[[300.0, 0.0], [0.0, 1.0]]]), torch.empty(1, 2, 2)).round()
    tensor([[[300.,   0.],
             [  0.,   2.]]])
    """
    norms = _norms(matrices)
    left = torch.bmm(matrices.sum(dim=1, keepdim=True), matrices.mT)
    left /= _norms(left).clamp_(min=LEAST_SQUARE**0.5)
    right = torch.bmm(left, matrices)
    matrices.addcmul_(torch.ne(matrices, 0, out=scratch).mul_(left.mT), right, value=-SHARE)
    return matrices.mul_(norms.div_(_norms(matrices).clamp_(min=LEAST_SQUARE**0.5)))


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
