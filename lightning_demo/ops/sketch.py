"""A few random sums of many tensors, whose norm estimates theirs."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

_OFFSETS = 1 << 12


def sketch(tensors: Sequence[Tensor], width: int, seed: int, device: torch.device) -> Tensor:
    """``width`` numbers in fp32. The map is linear, and the same wherever the shapes and the seed are.

    Each tensor is folded into rows of ``width``, which are added up with random signs. A prime width keeps those rows
    from lining up with a matrix's own.

    >>> sketch([torch.tensor([3.0]), torch.tensor([4.0])], 7, seed=0, device=torch.device("cpu")).norm()
    tensor(5.)
    """
    total, rests = torch.zeros(width, dtype=torch.float32, device=device), []

    def add_rows(flat: Tensor, number: int) -> None:
        rows = flat.view(-1, width).float()
        start = hash((seed, number)) % _OFFSETS
        total.addmv_(rows.T, _signs((_OFFSETS + len(rows)).bit_length(), device)[start : start + len(rows)])

    for number, tensor in enumerate(tensors):
        flat = tensor.reshape(-1)
        whole = len(flat) - len(flat) % width
        rests.append(flat[whole:])
        if whole:
            add_rows(flat[:whole], number)
    if rests:
        padding = total.new_zeros(-sum(map(len, rests)) % width)
        add_rows(torch.cat([*rests, padding]), len(rests))
    return total


@lru_cache(maxsize=32)
def _signs(bits: int, device: torch.device) -> Tensor:
    drawn = torch.randint(2, (1 << bits,), generator=torch.Generator().manual_seed(bits), device="cpu")
    return (2 * drawn - 1).to(device, torch.float32)
