"""Muon's orthogonalisation, and the length of its step."""

from collections.abc import Mapping
from math import sqrt
from typing import Any

import torch
from torch import Tensor

# The quintic and the number of rounds that Muon uses, so that its learning rates carry over.
A, B, C = 3.4445, -4.775, 2.0315
ROUNDS = 5
LEAST_SQUARE = 1e-12  # of an orthogonalised tile's norm, below which it is not scaled up any further
ADAMW_RMS = 0.2  # of its typical update, as in arXiv 2502.16982


def scale_of(group: Mapping[str, Any], rows: int, cols: int) -> float:
    """The factor that ``torch.optim.Muon`` puts on an orthogonalised matrix."""
    if group.get("adjust_lr_fn") == "match_rms_adamw":
        return ADAMW_RMS * sqrt(max(rows, cols))
    return sqrt(max(1, rows / cols))


def dtype_on(device: torch.device, working: torch.dtype = torch.float32) -> torch.dtype:
    """bf16 puts a GPU's tensor cores to work, as Muon itself does."""
    return torch.bfloat16 if device.type == "cuda" else working


def orthogonalize_(matrix: Tensor, block_size: int) -> Tensor:
    """Approximate ``M (M^T M)^(-1/2)`` by Newton-Schulz, in place, ``block_size`` elements at a time.

    >>> singular_values = torch.linalg.svdvals(orthogonalize_(torch.diag(torch.tensor([9.0, 1.0])), 4))
    >>> bool(((singular_values - 1).abs() < 0.35).all())
    True
    """
    tall = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    tall /= tall.norm().clamp(min=torch.finfo(torch.float32).tiny)
    for _ in range(ROUNDS):
        gram = tall.T @ tall
        polynomial = torch.addmm(gram, gram, gram, beta=B, alpha=C)
        for block in tall.split(max(block_size // tall.shape[1], 1)):
            block.copy_(torch.addmm(block, block, polynomial, beta=A))
    return matrix


def orthogonalize_tiles(tiles: Tensor) -> Tensor:
    """The same for each of many small matrices, in a new tensor."""
    is_tall = tiles.shape[1] > tiles.shape[2]
    largest = tiles.abs().amax(dim=(1, 2), keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    wide = (tiles.mT if is_tall else tiles) / largest  # or the squares of a small gradient would vanish
    wide /= torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_(min=1)
    for _ in range(ROUNDS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=B, alpha=C), wide, beta=A)
    return wide.mT if is_tall else wide
