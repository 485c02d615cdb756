"""Cutting what is to be averaged into a few large messages."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_demo.optim.mtdao.state import Slot, row_runs

BUCKET_ELEMENTS = 1 << 24

_Kind = TypeVar("_Kind", bound=Hashable)


@dataclass(frozen=True)
class Piece:
    """Some rows of one quantity of one parameter."""

    name: str
    slot: Slot
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        return torch.atleast_1d(tensor)[self.rows]


def fill_buckets(
    wanted: Iterable[tuple[str, Slot]], kind_of: Callable[[str, Slot], _Kind]
) -> Iterator[tuple[_Kind, list[Piece]]]:
    """Buckets, each of pieces of one kind."""
    by_kind: dict[_Kind, list[Piece]] = {}
    for name, slot in wanted:
        pieces = by_kind.setdefault(kind_of(name, slot), [])
        pieces += [Piece(name, slot, rows) for rows in row_runs(slot.weights, BUCKET_ELEMENTS)]
    for kind, pieces in by_kind.items():
        bucket: list[Piece] = []
        elements = 0
        for piece in pieces:
            size = piece.of(piece.slot.weights).numel()
            if bucket and elements + size > BUCKET_ELEMENTS:
                yield kind, bucket
                bucket, elements = [], 0
            bucket.append(piece)
            elements += size
        if bucket:
            yield kind, bucket
