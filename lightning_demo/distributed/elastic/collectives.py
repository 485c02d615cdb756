"""The usual collectives, as functions of an attempt. They take and return tensors on the CPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_demo.distributed.serialization import Buffer, bytes_of, dumps, loads, tensor_from

_MOST_BYTES_IN_ONE_HOP = 1 << 16

Combine = Callable[[Tensor, Tensor], Tensor]


class Rounds(Protocol):
    """See ``Attempt``."""

    ranks: list[int]
    live: list[int]
    own: int

    def all_to_all(self, parts: Mapping[int, Buffer]) -> dict[int, Buffer]: ...
    def all_gather(self, data: Buffer) -> dict[int, Buffer]: ...
    def stand_in(self, rank: int) -> int: ...


class Alone:
    """For a rank that is running its script's set-up, and is yet to join. It stands in for all the others."""

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        self.ranks, self.live, self.own = list(ranks), [own], own

    def all_to_all(self, parts: Mapping[int, Buffer]) -> dict[int, Buffer]:
        return {self.own: parts[self.own]}

    def all_gather(self, data: Buffer) -> dict[int, Buffer]:
        return {self.own: data}

    def stand_in(self, rank: int) -> int:
        return self.own


def gather_items(item: Any, rounds: Rounds) -> dict[int, Any]:
    """By live rank."""
    return {rank: loads(data) for rank, data in rounds.all_gather(dumps(item)).items()}


def all_gather(tensor: Tensor, rounds: Rounds) -> list[Tensor]:
    """Flat, and one for each rank."""
    received = rounds.all_gather(bytes_of(tensor))
    return [tensor_from(received[rounds.stand_in(rank)], tensor.dtype) for rank in rounds.ranks]


def gather(tensor: Tensor, destination: int, rounds: Rounds) -> list[Tensor]:
    """Like :func:`all_gather`, but empty except on one rank."""
    receiver = rounds.stand_in(destination)
    received = rounds.all_to_all({rank: bytes_of(tensor) if rank == receiver else b"" for rank in rounds.live})
    senders = map(rounds.stand_in, rounds.ranks) if rounds.own == receiver else ()
    return [tensor_from(received[rank], tensor.dtype) for rank in senders]


def broadcast(tensor: Tensor, source: int, rounds: Rounds) -> Tensor:
    """Flat. A large one is dealt out and then gathered, so that it leaves its source only once."""
    sender = rounds.stand_in(source)
    data = tensor_from(bytes_of(tensor))
    if _takes_one_hop(tensor, rounds):
        return tensor_from(rounds.all_gather(bytes_of(data) if rounds.own == sender else b"")[sender], tensor.dtype)
    parts = dict(zip(rounds.live, data.tensor_split(len(rounds.live)), strict=True))
    own = rounds.all_to_all({rank: bytes_of(part) if rounds.own == sender else b"" for rank, part in parts.items()})
    return torch.cat([tensor_from(each) for each in rounds.all_gather(own[sender]).values()]).view(tensor.dtype)


def all_reduce(tensor: Tensor, combine: Combine, rounds: Rounds) -> Tensor:
    """Flat, with the same bits on all ranks. A sum is scaled up, as if each lost rank had the others' mean."""

    def reduced(received: Mapping[int, Buffer]) -> Tensor:
        first, *others = (tensor_from(each, tensor.dtype) for each in received.values())
        wide = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
        total = reduce(combine, others, first.to(wide))
        if combine is torch.add and len(rounds.live) < len(rounds.ranks):
            total = _scaled(total, len(rounds.ranks), len(rounds.live))
        return total.to(tensor.dtype)

    if _takes_one_hop(tensor, rounds):
        return reduced(rounds.all_gather(bytes_of(tensor)))
    parts = map(bytes_of, tensor.reshape(-1).tensor_split(len(rounds.live)))
    own = reduced(rounds.all_to_all(dict(zip(rounds.live, parts, strict=True))))
    return torch.cat([tensor_from(each, tensor.dtype) for each in rounds.all_gather(bytes_of(own)).values()])


def all_to_all(parts: Sequence[Tensor], rounds: Rounds) -> list[Tensor | None]:
    """Flat. ``None`` comes from a lost rank."""
    received = rounds.all_to_all(dict(zip(rounds.ranks, map(bytes_of, parts), strict=True)))
    return [tensor_from(received[rank], parts[0].dtype) if rank in received else None for rank in rounds.ranks]


def _takes_one_hop(tensor: Tensor, rounds: Rounds) -> bool:
    return len(rounds.live) <= 2 or tensor.nbytes * len(rounds.live) <= _MOST_BYTES_IN_ONE_HOP


def _scaled(total: Tensor, ranks: int, live: int) -> Tensor:
    if total.is_floating_point() or total.is_complex():
        return total * ranks / live
    return (total.long() * ranks + live // 2) // live
