"""A notice board in the process group's key-value store. Nothing here is a collective, or waits for a rank."""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_demo.torch_patches import default_store


class Heartbeat(NamedTuple):
    """Where a rank is, as it last said."""

    number: int = 0
    steps: int = 0  # begun, by all of its optimizers
    collectives: int = 0  # begun on the default group, which is the script's and the framework's
    meeting: str = ""  # the key of the one that it waits at
    has_left: bool = False


class Store:
    """The keys under one name. Every method raises ``RuntimeError`` once the store cannot be reached."""

    def __init__(self, name: str, rank: int, timeout: float) -> None:
        store = default_store()
        if hasattr(store, "clone"):  # a connection of our own cannot be held up by torch's blocking reads
            store = store.clone()
            store.set_timeout(timedelta(seconds=timeout))
        self._store = dist.PrefixStore(f"lightning-demo/{name}", store)
        self._rank = rank

    def read(self, key: str) -> str:
        """The value, or nothing. ``get`` would wait for the key."""
        return self.swap(key, "", "")

    def read_all(self, keys: list[str]) -> list[str]:
        """The values, or none until all are there."""
        return [value.decode() for value in self._store.multi_get(keys)] if self._store.check(keys) else []

    def write(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def claim(self, key: str, value: str) -> str:
        """Post a value unless somebody else has, and return the one that stands."""
        return self.swap(key, "", value)

    def swap(self, key: str, expected: str, value: str) -> str:
        return self._store.compare_set(key, expected, value).decode()

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def post(self, beat: Heartbeat) -> None:
        self._store.set(f"beat/{self._rank}", json.dumps(beat))

    def beats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        ranks = list(ranks)
        values = self._store.multi_get([f"beat/{rank}" for rank in ranks])
        return {rank: Heartbeat(*json.loads(value)) for rank, value in zip(ranks, values, strict=True)}
