"""The job's keys in the process group's key-value store. Nothing here is a collective, or waits for another rank."""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_demo.torch_patches import default_store


class Heartbeat(NamedTuple):
    """A rank's progress, as it last reported it."""

    number: int = 0  # grows for as long as the rank is alive
    steps: int = 0  # begun, by all of its optimizers
    collectives: int = 0  # begun on the default group, which is the script's and the framework's
    barrier: str = ""  # the key of the barrier at which it waits
    has_exited: bool = False


class Store:
    """The keys under one prefix. Every method raises ``RuntimeError`` once the store cannot be reached."""

    def __init__(self, prefix: str, timeout: float, backend: dist.Store | None = None) -> None:
        if backend is None:
            backend = default_store()
            if hasattr(backend, "clone"):  # a connection of our own cannot be held up by torch's blocking reads
                backend = backend.clone()
                backend.set_timeout(timedelta(seconds=timeout))
        self._store = dist.PrefixStore(f"lightning-demo/{prefix}", backend)

    def read(self, key: str) -> str:
        """The value, or "" if there is none. torch's ``get`` would wait for the key."""
        return self.compare_set(key, "", "")

    def read_all(self, keys: list[str]) -> list[str]:
        """The values, or an empty list until all of them are there."""
        return [value.decode() for value in self._store.multi_get(keys)] if self._store.check(keys) else []

    def write(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def compare_set(self, key: str, expected: str, value: str) -> str:
        """Write ``value`` if the key holds ``expected``, which is "" for a new key. Returns what it then holds."""
        return self._store.compare_set(key, expected, value).decode()

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def write_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        self._store.set(f"heartbeat/{rank}", json.dumps(heartbeat))

    def read_heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        keys = {rank: f"heartbeat/{rank}" for rank in ranks}
        values = self._store.multi_get(list(keys.values()))
        return {rank: Heartbeat(*json.loads(value)) for rank, value in zip(keys, values, strict=True)}
