"""The count of bytes and seconds."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lightning_demo.distributed.elastic.roster import Event

SCRIPT_FIELDS = ("script_collectives", "script_bytes", "script_seconds")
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
    *SCRIPT_FIELDS,
    "elapsed_seconds",  # from the end of one step to the end of the next
    "timed_steps",
)


class JobFacts(NamedTuple):
    """What the report needs to know of the job."""

    nodes: int = 1
    link: tuple[float, float] | None = None  # the measured bandwidth and latency
    price: float | None = None
    report: str | None = None
    is_link_rough: bool = False
    model: str = ""  # its name, or those of several
    parameters: int = 0
    started_at: float | None = None  # in seconds since the epoch
    events: Sequence[Event] = ()  # under min_workers; the list grows as they happen


class Traffic:
    """One worker's figures since they were last taken, under the names in ``FIELDS``."""

    def __init__(self) -> None:
        self._figures: dict[str, float] = dict.fromkeys(FIELDS, 0.0)
        self._taken: Counter[str] = Counter()
        # Set by the job.
        self.stragglers: dict[str, float] = {}
        self.facts = JobFacts()
        self.script_lines: dict[str, Counter[str]] = {}  # totals of the SCRIPT_FIELDS
        self.losses: list[torch.Tensor] = []  # of the steps since they were last taken, if a report is wanted
        self._running: deque[tuple[str, Any, Any]] = deque()

    def add(self, **figures: float) -> None:
        for name, amount in figures.items():
            self._figures[name] += amount

    def take(self) -> dict[str, float]:
        self._collect_finished()
        figures, self._figures = self._figures, dict.fromkeys(FIELDS, 0.0)
        self._taken.update(figures)
        return figures

    def total(self, name: str) -> float:
        return self._taken[name] + self._figures[name]

    def add_script_collectives(self, line: str, figures: Mapping[str, float]) -> None:
        theirs = {name: figures[name] for name in SCRIPT_FIELDS}
        self.add(**theirs)
        self.script_lines.setdefault(line, Counter()).update(theirs)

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
