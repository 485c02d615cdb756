"""A few random sums of many tensors, whose norm estimates theirs."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_demo.ops import triton_support
from lightning_demo.torch_patches import is_addressable

_OFFSETS = 1 << 12


def sketch(tensors: Sequence[Tensor], width: int, seed: int, device: torch.device) -> Tensor:
    """``width`` numbers in fp32. The map is linear, and the same wherever the shapes and the seed are.

    Each tensor is folded into rows of ``width``, which are added up with random signs. What is left over of all the
    tensors is folded as one more. A prime width keeps those rows from lining up with a matrix's own.

    >>> sketch([torch.tensor([3.0]), torch.tensor([4.0])], 7, seed=0, device=torch.device("cpu")).norm()
    tensor(5.)
    """
    suits = all(triton_support.suits(device, dtype) for dtype in {tensor.dtype for tensor in tensors})
    suits = suits and all(map(is_addressable, tensors)) and any(map(Tensor.numel, tensors))
    if suits and triton_support.kernels_work("The gradient sketch", check_kernel, device, width):
        return sketch_in_kernel(tensors, width, seed, device)
    return sketch_in_torch(tensors, width, seed, device)


def sketch_in_torch(tensors: Sequence[Tensor], width: int, seed: int, device: torch.device) -> Tensor:
    total, rests = torch.zeros(width, dtype=torch.float32, device=device), []

    def add_rows(flat: Tensor, number: int) -> None:
        rows = flat.view(-1, width).float()
        signs, start = _signs_for(len(rows), seed, number, device)
        total.addmv_(rows.T, signs[start : start + len(rows)])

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


def sketch_in_kernel(tensors: Sequence[Tensor], width: int, seed: int, device: torch.device) -> Tensor:
    from lightning_demo.ops.kernels.sketch import fold  # Triton may be missing, and loads slowly

    def address_of_signs(elements: int, number: int) -> int:
        signs, start = _signs_for(-(-elements // width), seed, number, device)
        return signs.data_ptr() + 4 * start

    of_rests = address_of_signs(sum(tensor.numel() % width for tensor in tensors), len(tensors))
    runs, folded = [], 0
    for number, tensor in enumerate(map(Tensor.contiguous, tensors)):
        rest = tensor.numel() % width
        whole = tensor.numel() - rest
        runs.append((tensor, 0, whole, 0, address_of_signs(whole, number)))
        runs.append((tensor, whole, rest, folded % width, of_rests + 4 * (folded // width)))
        folded += rest
    return fold(runs, width, device)


def check_kernel(device: torch.device, width: int) -> None:
    """Compile it, and compare it with torch. Raises if the result is wrong."""
    values = torch.randn(4 * width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    samples = [values[1:].to(device, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    actual, expected = (each(samples, width, 0, device) for each in (sketch_in_kernel, sketch_in_torch))
    triton_support.require_close("the sketch", actual, expected, 1e-5)


def _signs_for(rows: int, seed: int, number: int, device: torch.device) -> tuple[Tensor, int]:
    """A tensor of signs, and where those of these rows start."""
    return _signs((_OFFSETS + rows).bit_length(), device), hash((seed, number)) % _OFFSETS


@cache
def _signs(bits: int, device: torch.device) -> Tensor:
    drawn = torch.randint(2, (1 << bits,), generator=torch.Generator().manual_seed(bits), device="cpu")
    return (2 * drawn - 1).to(device, torch.float32)
