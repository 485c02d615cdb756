"""Whether a model's weights, gradients and optimizer state fit on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_demo.compression.inputs import moment_dtype

USABLE_SHARE = 0.8  # the rest is for activations and temporary tensors


class Memory(NamedTuple):
    """Bytes on each GPU."""

    whole: float
    sharded: float  # within the node

    def needs_shard(self, capacity: float) -> bool:
        return self.whole > USABLE_SHARE * capacity

    def fits(self, capacity: float) -> bool:
        return min(self) <= USABLE_SHARE * capacity


def memory_of(method: str, overlap: bool, params: Sequence[Tensor], ranks: int) -> Memory:
    """For a script that uses AdamW."""
    count, weights = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    moments = sum(2 * param.numel() * moment_dtype(param.dtype).itemsize for param in params)
    on_every_rank, shared_out = {
        ("ddp", False): (2 * weights, 0),
        ("demo", False): (moments, 4 * count),
        ("demo", True): (moments, 4 * count),
        ("mtdao", False): (weights + 8 * count, 0),
        ("mtdao", True): (3 * (weights + 8 * count), 0),
    }[method, overlap]
    return Memory(2 * weights + on_every_rank + shared_out / ranks, (2 * weights + on_every_rank + shared_out) / ranks)
