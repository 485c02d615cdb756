"""The job's keys in the process group's key-value store. Nothing here is a collective, or waits for another rank."""

import json
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_demo.torch_patches import default_store

_SLICE_SECONDS = 0.25


class Heartbeat(NamedTuple):
    """A rank's progress, as it last reported it."""

    number: int = 0  # grows for as long as the rank is alive
    steps: int = 0  # begun, by all of its optimizers
    collectives: int = 0  # begun on the default group, which is the script's and the framework's
    barrier: str = ""  # the key of the barrier at which it waits
    has_exited: bool = False
    sharded_passes: int = 0  # training passes begun, for which it needs the other ranks of its worker


class StoreTimeoutError(RuntimeError):
    """The connection is open, but the store does not answer."""


class Store:
    """The keys under one prefix. Every method raises ``RuntimeError`` once the store cannot be reached.

    torch's calls ignore their timeout when the store's machine is frozen or cut off. So a thread makes them, and the
    caller gives up after ``timeout`` seconds, which may be lowered while it waits.
    """

    def __init__(self, prefix: str, timeout: float, backend: dist.Store | None = None) -> None:
        if backend is None:
            backend = default_store()
            if hasattr(backend, "clone"):  # a connection of our own cannot be held up by torch's blocking reads
                backend = backend.clone()
        self._store = dist.PrefixStore(f"demo/{prefix}", backend)
        self.timeout, self.silent_seconds = timeout, 0.0
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unanswered: Future[Any] | None = None
        threading.Thread(target=_serve, args=(self._calls,), name="lightning-demo store", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def read(self, key: str) -> str:
        """The value, or "" if there is none. torch's ``get`` would wait for the key."""
        return self.compare_set(key, "", "")

    def read_all(self, keys: list[str]) -> list[str]:
        """The values, or an empty list until all of them are there."""
        return [value.decode() for value in self._call("multi_get", keys)] if self._call("check", keys) else []

    def write(self, key: str, value: str) -> None:
        self._call("set", key, value)

    def compare_set(self, key: str, expected: str, value: str) -> str:
        """Write ``value`` if the key holds ``expected``, which is "" for a new key. Returns what it then holds."""
        return self._call("compare_set", key, expected, value).decode()

    def add(self, key: str, amount: int) -> int:
        return self._call("add", key, amount)

    def write_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        self.write(f"beat/{rank}", json.dumps(heartbeat, separators=(",", ":")))

    def read_heartbeats(self, ranks: Iterable[int]) -> dict[int, Heartbeat]:
        keys = {rank: f"beat/{rank}" for rank in ranks}
        values = self._call("multi_get", list(keys.values()))
        return {rank: Heartbeat(*json.loads(value)) for rank, value in zip(keys, values, strict=True)}

    def _call(self, name: str, *args: Any) -> Any:
        is_stalled = self._unanswered is not None and not self._unanswered.done()
        waited, store = self.silent_seconds if is_stalled else 0.0, self._store
        answer: Future[Any] = Future()
        self._calls.put((answer, lambda: getattr(store, name)(*args)))
        # Slices are counted rather than seconds, so that time during which this process was suspended does not count.
        while waited < self.timeout:
            if wait([answer], _SLICE_SECONDS).done:
                self.silent_seconds = 0.0
                return answer.result()
            waited += _SLICE_SECONDS
            self.silent_seconds = max(self.silent_seconds, waited)
            if answer.running():
                self._unanswered = answer
        answer.cancel()
        raise StoreTimeoutError(f"The process group's key-value store has not answered for {waited:.0f} s.")


def _serve(calls: "SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]") -> None:
    """A ThreadPoolExecutor would keep the interpreter from exiting while a call hangs."""
    for answer, call in iter(calls.get, None):
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)
        del answer, call  # which would keep the connection open
