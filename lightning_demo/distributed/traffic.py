"""The count of bytes and seconds."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Bytes are a whole worker's on the slow link, except node_bytes: what one rank sends within its worker.
FIELDS = (
    "steps",
    "sent_bytes",
    "received_bytes",
    "ddp_bytes",
    "node_bytes",
    "packet_bytes",
    "bf16_bytes",
    "compress_seconds",
    "wait_seconds",
)


class Traffic:
    """One worker's figures since they were last taken, under the names in ``FIELDS``."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = dict.fromkeys(FIELDS, 0.0)
        self._waited = 0.0  # in the figures that were taken
        self.stragglers: dict[str, float] = {}  # set by the job
        self._running: deque[tuple[str, Any, Any]] = deque()

    def add(self, **figures: float) -> None:
        for name, amount in figures.items():
            self._figures[name] += amount

    def take(self) -> dict[str, float]:
        self._collect_finished()
        figures, self._figures = self._figures, dict.fromkeys(FIELDS, 0.0)
        self._waited += figures["wait_seconds"]
        return figures

    @property
    def total_wait(self) -> float:
        return self._waited + self._figures["wait_seconds"]

    @contextmanager
    def timing(self, name: str, device: torch.device) -> Iterator[None]:
        """Time a block. On a GPU this never waits for the device, so the time may be counted a step late."""
        if device.type != "cuda":
            began = time.perf_counter()
            yield
            self._figures[name] += time.perf_counter() - began
            return
        self._collect_finished()
        stream = torch.cuda.current_stream(device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._running.append((name, start, stream.record_event(torch.cuda.Event(enable_timing=True))))

    def _collect_finished(self) -> None:
        while self._running and self._running[0][2].query():
            name, start, end = self._running.popleft()
            self._figures[name] += start.elapsed_time(end) / 1000
