"""Working on many tensors with one operation.

On a GPU, a ``foreach`` operation falls back to a launch for each tensor unless all are alike in dtype and strides.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lightning_demo.torch_patches import foreach

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """
    >>> grouped(range(5), lambda number: number % 2)
    [[0, 2, 4], [1, 3]]
    """
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def bounded(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Runs of items whose sizes add up to at most ``limit``, or of one item.

    >>> list(bounded([1, 2, 5, 1, 1], int, limit=3))
    [[1, 2], [5], [1, 1]]
    """
    run: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if run and total + size > limit:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def scratch_limit(device: torch.device) -> int:
    """The elements to work on at once. A CPU wants them in its cache, and a GPU wants few launches."""
    return 1 << 18 if device.type == "cpu" else 1 << 25


def copy_(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """The tensors may be of any dtypes and strides."""

    def kind(pair: tuple[Tensor, Tensor]) -> Hashable:
        target, source = pair
        return target.dtype, source.dtype, target.stride() == source.stride()

    for pairs in grouped(zip(targets, sources, strict=True), kind):
        foreach.copy_(*zip(*pairs, strict=True))


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = list(map(torch.empty_like, tensors))
    copy_(copies, tensors)
    return copies


def converted(tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device | None = None) -> Sequence[Tensor]:
    """Like ``Tensor.to``, for tensors that share a dtype and a device."""
    if tensors[0].dtype == dtype and device in (None, tensors[0].device):
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype, device=device) for tensor in tensors]
    foreach.copy_(copies, tensors)
    return copies
