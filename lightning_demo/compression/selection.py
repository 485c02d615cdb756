"""Choosing the coefficients that are sent: top-k along rows, and one bit for each value.

On a CPU, sorting and partitioning go through numpy, whose vectorised versions are several times faster.
"""

from functools import lru_cache
from math import gcd

import numpy as np
import torch
from torch import Tensor

_GROUPS_FOR_EACH = 4  # of the k that are wanted, so that few of those share a group


def largest(values: Tensor, k: int, scratch: Tensor) -> Tensor:
    """The positions of each row's ``k`` largest magnitudes, ascending. NaN counts as the largest.

    ``scratch`` is flat, and at least as large as ``values``.

    >>> largest(torch.tensor([[1.0, -5.0, 2.0, 4.0]]), 2, torch.empty(4))
    tensor([[1, 3]])
    """
    magnitudes = torch.abs(values, out=scratch[: values.numel()].view_as(values))
    if values.is_cpu:
        return _largest_by_threshold(magnitudes, k)
    return _ascending(magnitudes.topk(k, sorted=False).indices)


def to_pulses(positions: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Approximate each row's k coefficients by k signed pulses of one height, a bf16 number.

    Coefficients of like size get a pulse each. One that towers over the rest, as when a whole tile should move one
    way, takes the pulses of the smallest, and its position repeats: with a pulse each it would be drowned by k - 1
    others that had been inflated to its height. A coefficient ``a`` bids ``|a| / 1``, ``|a| / 3``, ``|a| / 5``, ... for
    its first, second, third pulse, which is rounding to the nearest multiple. The height is the least-squares one.

    >>> to_pulses(torch.tensor([[2, 5, 7]]), torch.tensor([[1.0, -2.0, 1.5]]))
    (tensor([[2, 5, 7]]), tensor([[ 1.5000, -1.5000,  1.5000]]))
    >>> to_pulses(torch.tensor([[2, 5, 7]]), torch.tensor([[0.1, -4.0, 2.0]]))
    (tensor([[5, 5, 7]]), tensor([[-2., -2.,  2.]]))
    """
    if not values.is_cpu:
        return _by_bidding(positions, values)
    # In most rows, the second bid of the largest loses to the first of the smallest.
    sizes = values.abs()
    pulses = (sizes.sum(dim=1, keepdim=True) / values.shape[1]).bfloat16().float().copysign(values)
    uneven = (sizes.amax(dim=1) / 3 < sizes.amin(dim=1)).logical_not_().nonzero().flatten()
    if len(uneven):
        positions = positions.clone()
        positions[uneven], pulses[uneven] = _by_bidding(positions[uneven], values[uneven])
    return positions, pulses


def _by_bidding(positions: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    k = values.shape[1]
    bidders, divisors = _possible_bids(k, values.device)
    sizes = values.abs()
    order = _descending_order(sizes)
    bids = sizes.gather(1, order).index_select(1, bidders).div_(divisors)
    won = largest(bids, k, scratch=bids.view(-1))
    winners = _ascending(order.gather(1, bidders.take(won)))
    values = values.gather(1, winners)
    # 1 + 3 + ... + (2n - 1) is n squared.
    height = values.abs().sum(dim=1, keepdim=True) / divisors.take(won).sum(dim=1, keepdim=True)
    return positions.gather(1, winners), height.bfloat16().float().copysign(values)


@lru_cache(maxsize=256)
def _possible_bids(k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each bid's coefficient, by rank of size, and its divisor. The r-th largest can win k / r pulses at most."""
    bids = [(rank, 2 * pulse + 1) for rank in range(k) for pulse in range(k // (rank + 1))]
    bidders, divisors = torch.tensor(bids, device=device).unbind(1)
    return bidders.contiguous(), divisors.float()


def _ascending(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values


def _descending_order(values: Tensor) -> Tensor:
    return torch.from_numpy(np.argsort(-values.numpy())) if values.is_cpu else values.argsort(descending=True)


def _largest_by_threshold(magnitudes: Tensor, k: int) -> Tensor:
    # Non-negative floats order like their bits, and integers partition faster.
    keys = magnitudes.view(torch.int32).numpy()
    rows, size = keys.shape
    flat = _first_largest_of_few(keys, k)
    flat = (_first_largest(keys, k) if flat is None else flat).reshape(rows, k)
    flat -= np.arange(0, rows * size, size)[:, None]
    return torch.from_numpy(flat)


def _first_largest_of_few(keys: np.ndarray, k: int) -> np.ndarray | None:
    """Like :func:`_first_largest`, if a bound can rule out most of the keys.

    k groups reach the k-th largest of the groups' maxima, so few keys do, and the k largest are among them.
    """
    rows, size = keys.shape
    group = gcd(size, 1 << (size // (2 * _GROUPS_FOR_EACH * k)).bit_length())
    if group == 1:
        return None
    maxima = torch.from_numpy(keys).view(rows, group, -1).amax(dim=1).numpy()
    maxima.partition(-k, axis=1)
    flat = _where_true(keys >= maxima[:, -k, None])
    counts = np.diff(flat.searchsorted(np.arange(rows + 1) * size))
    if counts.max() > size // 2:
        return None
    is_used = np.arange(counts.max()) < counts[:, None]
    candidates = np.full(is_used.shape, -1, dtype=np.int32)
    candidates[is_used] = keys.take(flat)
    return flat.compress(_are_first_largest(candidates, k)[is_used])


def _first_largest(keys: np.ndarray, k: int) -> np.ndarray:
    """The flat indices of each row's ``k`` largest keys, ascending. Of those that tie, the first ones win."""
    return np.flatnonzero(_are_first_largest(keys, k))


def _are_first_largest(keys: np.ndarray, k: int) -> np.ndarray:
    threshold = np.partition(keys, -k, axis=1)[:, -k, None]
    chosen = keys >= threshold
    if np.count_nonzero(chosen) > len(keys) * k:
        tied_rows = np.flatnonzero(np.count_nonzero(chosen, axis=1) > k)
        above, level = keys[tied_rows] > threshold[tied_rows], keys[tied_rows] == threshold[tied_rows]
        room = k - np.count_nonzero(above, axis=1, keepdims=True)
        chosen[tied_rows] = above | (level & (level.cumsum(axis=1, dtype=np.int32) <= room))
    return chosen


def _where_true(flags: np.ndarray) -> np.ndarray:
    """``flatnonzero``, which is slow on sparse flags, after dropping the runs of eight that are all false."""
    if flags.size % 8:
        return np.flatnonzero(flags)
    runs = flags.reshape(-1).view(np.uint64)
    kept = np.flatnonzero(runs != 0)
    at = np.flatnonzero(runs.take(kept).view(bool))
    return kept.take(at >> 3) << 3 | at & 7
