"""Muon's orthogonalisation."""

import torch
from torch import Tensor

# The quintic and the number of rounds that Muon uses, so that its learning rates carry over.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ROUNDS = 5


def orthogonalize_(matrix: Tensor, block_size: int) -> Tensor:
    """Approximate ``M (M^T M)^(-1/2)`` by Newton-Schulz, in place, ``block_size`` elements at a time.

    >>> singular_values = torch.linalg.svdvals(orthogonalize_(torch.diag(torch.tensor([9.0, 1.0])), 4))
    >>> bool(((singular_values - 1).abs() < 0.35).all())
    True
    """
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    tall /= tall.norm().clamp(min=torch.finfo(torch.float32).tiny)
    for _ in range(_ROUNDS):
        gram = tall.T @ tall
        polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        for block in tall.split(max(block_size // tall.shape[1], 1)):
            block.copy_(torch.addmm(block, block, polynomial, beta=_A))
    return matrix
