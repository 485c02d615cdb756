"""The watchdog's keys, with no machine that holds them for all. Each rank sends its writes to the others."""

import json
from collections.abc import Iterable
from typing import Any

from lightning_demo.distributed.elastic.mesh import Mesh
from lightning_demo.distributed.elastic.roster import Member
from lightning_demo.distributed.elastic.sockets import Header
from lightning_demo.distributed.store import Heartbeat, Store


class MeshStore(Store):
    """Two ranks may both win a ``compare_set``, so it serves to inform and not to decide."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self.timeout, self.silent_seconds = mesh, mesh.timeout, 0.0
        self._values: dict[str, str] = {}
        mesh.handlers["store"] = self._on_write

    def read(self, key: str) -> str:
        return self._values.get(key, "")

    def read_all(self, keys: list[str]) -> list[str]:
        return [self._values[key] for key in keys] if self._values.keys() >= set(keys) else []

    def write(self, key: str, value: str) -> None:
        self._publish({"key": key, "value": value})

    def compare_set(self, key: str, expected: str, value: str) -> str:
        return self._publish({"key": key, "value": value, "expected": expected})

    def add(self, key: str, amount: int) -> int:
        return int((self._publish({"key": key, "amount": amount}) if amount else self.read(key)) or 0)

    def read_heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        return {rank: Heartbeat(*json.loads(self.read(f"beat/{rank}") or "[]")) for rank in ranks}

    def _publish(self, change: Header) -> str:
        with self._mesh.lock:
            for member in self._mesh.peers:
                self._mesh.send(member, {"kind": "store", **change})
            return self._apply(change)

    def _on_write(self, member: Member, change: Header, _: Any) -> None:
        if self._mesh.is_live(member):
            self._apply(change)

    def _apply(self, change: Header) -> str:
        key, old = change["key"], self.read(change["key"])
        if "amount" in change:
            self._values[key] = str(int(old or 0) + change["amount"])
        elif change.get("expected", old) == old:
            self._values[key] = change["value"]
        return self.read(key)
