"""A joining rank goes on with the batch that the job has reached, so that it never repeats its first ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def can_skip(loader: Any) -> bool:
    """Whether batches can be passed over without loading them."""
    is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    return is_plain and not isinstance(loader.dataset, IterableDataset)


@contextmanager
def skipping(loader: Any, batches: int) -> Iterator[None]:
    """An iterator that is made in the block begins after so many batches."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    vars(loader)[name] = _SkipsOnce(sampler, batches)  # a DataLoader refuses the assignment
    try:
        yield
    finally:
        vars(loader)[name] = sampler


class _SkipsOnce:
    """Persistent workers keep it for later epochs."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from islice(self._sampler, count, None)


class Reader:
    """Reads items and discards them."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.rest, self._count = iter(items), 0

    def read_up_to(self, count: int) -> None:
        while self._count < count:  # not islice, which would start a Lightning fetcher again
            next(self.rest, None)
            self._count += 1
