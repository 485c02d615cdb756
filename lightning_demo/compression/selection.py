"""Top-k and sorting along rows. On a CPU they go through numpy, whose vectorised versions are several times faster."""

import numpy as np
import torch
from torch import Tensor


def largest(values: Tensor, k: int, scratch: Tensor) -> Tensor:
    """The positions of each row's ``k`` largest magnitudes, ascending. NaN counts as the largest.

    ``scratch`` is flat, and at least as large as ``values``.

    >>> largest(torch.tensor([[1.0, -5.0, 2.0, 4.0]]), 2, torch.empty(4))
    tensor([[1, 3]])
    """
    magnitudes = torch.abs(values, out=scratch[: values.numel()].view_as(values))
    if values.is_cpu:
        return _largest_by_threshold(magnitudes, k)
    return ascending(magnitudes.topk(k, sorted=False).indices)


def ascending(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def descending_order(values: Tensor) -> Tensor:
    return torch.from_numpy(np.argsort(-values.numpy())) if values.is_cpu else values.argsort(descending=True)


def _largest_by_threshold(magnitudes: Tensor, k: int) -> Tensor:
    # Non-negative floats order like their bits, and integers partition faster.
    keys = magnitudes.view(torch.int32).numpy()
    rows, size = keys.shape
    threshold = np.partition(keys, size - k, axis=1)[:, size - k, None]
    chosen = keys >= threshold
    flat = np.flatnonzero(chosen)
    if len(flat) > rows * k:  # ties at the threshold: the first ones win
        tied_rows = np.flatnonzero(np.bincount(flat // size, minlength=rows) > k)
        above, level = keys[tied_rows] > threshold[tied_rows], keys[tied_rows] == threshold[tied_rows]
        room = k - np.count_nonzero(above, axis=1, keepdims=True)
        chosen[tied_rows] = above | (level & (level.cumsum(axis=1, dtype=np.int32) <= room))
        flat = np.flatnonzero(chosen)
    return torch.from_numpy(flat.reshape(rows, k) - np.arange(0, rows * size, size)[:, None])
