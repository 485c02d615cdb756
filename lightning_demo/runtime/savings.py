"""What a method saved: the figures and the table that every front end reports."""

from collections.abc import Callable, Iterable, Mapping
from multiprocessing.util import Finalize

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.traffic import FIELDS
from lightning_demo.sync.engine import engine_of, has_engine

_LOGGED = ("sent_bytes", "received_bytes", "ddp_bytes", "compress_seconds", "wait_seconds")


class Savings(Metric):
    """One worker's running totals. It never synchronises: all workers move the same bytes."""

    full_state_update = False
    higher_is_better = True
    sums: Tensor

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.add_state("sums", torch.zeros(len(FIELDS), dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")
        self._title, self._workers = "", 1
        self._diagnostics: dict[str, float] = {}

    def update(self, figures: Mapping[str, float]) -> None:
        # Not in place: spawning puts a tensor in memory that all ranks share.
        self.sums = self.sums + self.sums.new_tensor([figures.get(name, 0.0) for name in FIELDS])

    def collect(self, optimizers: Iterable[object]) -> None:
        """Add what our optimizers among these have counted since the last call."""
        for engine in map(engine_of, filter(has_engine, optimizers)):
            self.update(engine.traffic.take())
            self._title, self._workers = engine.options.title, engine.topology.workers
            self._diagnostics |= engine.diagnostics | engine.traffic.stragglers

    def totals(self) -> dict[str, float]:
        return dict(zip(FIELDS, self.sums.tolist(), strict=True))

    def restore(self, totals: Mapping[str, float]) -> None:
        self.reset()
        self.update(totals)

    def compute(self) -> dict[str, float]:
        totals = self.totals()
        ratio = totals["ddp_bytes"] / totals["sent_bytes"] if totals["sent_bytes"] else 1.0
        names = [*_LOGGED, "node_bytes"] if totals["node_bytes"] else _LOGGED
        return {**{f"comm/{name}": totals[name] for name in names}, "comm/savings": ratio}

    def figures(self) -> dict[str, float]:
        """What to log: nothing before the first step."""
        return self.compute() | self._diagnostics if self.totals()["steps"] else {}

    def table(self) -> str:
        """The closing report, or nothing if no step was taken."""
        totals = self.totals()
        steps, workers = int(totals["steps"]), self._workers
        if not (steps and self._title):
            return ""

        def row(label: str, name: str, show: Callable[[float], str]) -> tuple[str, str, str]:
            return label, show(totals[name]), show(totals[name] / steps)

        rows = [
            (f"{self._title}: {steps} steps, {workers} worker{'s' * (workers > 1)}, for each", "total", "a step"),
            row("sent", "sent_bytes", _show_bytes),
            row("received", "received_bytes", _show_bytes),
            row("DDP would send", "ddp_bytes", _show_bytes),
            *[row("within a node, each rank sent", "node_bytes", _show_bytes)] * (totals["node_bytes"] > 0),
            row("computing", "compress_seconds", _show_seconds),
            row("waiting", "wait_seconds", _show_seconds),
            ("savings (DDP's bytes / ours)", f"{self.compute()['comm/savings']:.1f}x", ""),
        ]
        lines = [f"{label:<42}{total:>11}{each:>11}".rstrip() for label, total, each in rows]
        rule = "-" * len(lines[0])
        lines = [lines[0], rule, *lines[1:], rule]
        if totals["packet_bytes"]:
            payload = totals["bf16_bytes"] / totals["packet_bytes"]
            lines.append(f"The papers' payload ratio (bf16 gradient / one packet): {payload:.1f}x")
        return "\n".join(lines)


class ClosingReport:
    """Prints the table on rank 0: when asked, or else as the process ends, for loops that have no end hook."""

    def __init__(self, savings: Savings) -> None:
        self._savings, self._is_first = savings, Communicator().rank == 0  # the process group may be gone by then
        self._shown_steps = 0.0
        # Unlike atexit, this also runs in a spawned or forked worker, and not in the children that it forks.
        Finalize(None, self.show, exitpriority=0)

    def show(self) -> None:
        steps = self._savings.totals()["steps"]
        if self._is_first and steps != self._shown_steps and (table := self._savings.table()):
            self._shown_steps = steps
            print(table, flush=True)


def _show_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


def _show_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"
