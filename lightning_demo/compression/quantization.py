"""One bit a value."""

from functools import lru_cache

import torch
from torch import Tensor

from lightning_demo.compression.selection import ascending, descending_order, largest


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
    k = values.shape[1]
    bidders, divisors = _possible_bids(k, values.device)
    sizes = values.abs()
    order = descending_order(sizes)
    bids = sizes.gather(1, order).index_select(1, bidders).div_(divisors)
    won = largest(bids, k, scratch=bids.view(-1))
    winners = ascending(order.gather(1, bidders.take(won)))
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
