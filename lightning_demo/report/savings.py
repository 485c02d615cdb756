"""What a method saved: the figures that every front end logs, and the closing report."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from multiprocessing.util import Finalize
from numbers import Real
from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.elastic.process_group import current_world
from lightning_demo.distributed.traffic import FIELDS, SCRIPT_FIELDS, JobFacts
from lightning_demo.report.files import write_files
from lightning_demo.report.history import History
from lightning_demo.report.report import Report
from lightning_demo.sync.engine import engine_of, has_engine

_LOGGED = ("sent_bytes", "received_bytes", "ddp_bytes", "compress_seconds", "wait_seconds")
_LOGGED_UNLESS_ZERO = ("node_bytes", *SCRIPT_FIELDS)
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|evaluation|dev)(?![a-z])", re.IGNORECASE)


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
        self._facts, self._history, self._resumed_at = JobFacts(), History(), 0
        self._script_lines: dict[str, Counter[str]] = {}

    def update(self, figures: Mapping[str, float]) -> None:
        # Not in place: spawning puts a tensor in memory that all ranks share.
        self.sums = self.sums + self.sums.new_tensor([figures.get(name, 0.0) for name in FIELDS])

    def collect(self, optimizers: Iterable[object]) -> None:
        """Add what our optimizers among these have counted since the last call."""
        for engine in map(engine_of, filter(has_engine, optimizers)):
            traffic = engine.traffic
            self.update(traffic.take())
            for line, figures in traffic.script_lines.items():
                self._script_lines.setdefault(line, Counter()).update(figures)
            if traffic.losses:
                self._history.add(self.totals(), traffic.losses)
            self._facts, traffic.script_lines, traffic.losses = traffic.facts, {}, []
            self._title, self._workers = engine.rule.options.title, engine.topology.workers
            self._diagnostics |= engine.diagnostics | engine.traffic.stragglers

    def add_validation(self, metrics: Mapping[str, object]) -> None:
        """The results of a validation after the latest step. Those that are not a single number are left out."""
        if self._facts.report is not None:
            numbers = {name: float(cast(float, value)) for name, value in metrics.items() if _is_number(value)}
            self._history.add_validation(self.totals()["steps"], numbers)

    def add_logged(self, values: Mapping[str, object]) -> None:
        """Whatever the script logs, where only a name such as ``eval_loss`` says what is from a validation."""
        self.add_validation({name: value for name, value in values.items() if _VALIDATION.search(str(name))})

    def totals(self) -> dict[str, float]:
        return dict(zip(FIELDS, self.sums.tolist(), strict=True))

    def restore(self, totals: Mapping[str, float]) -> None:
        self.reset()
        self.update(totals)
        self._history, self._resumed_at = History(), int(totals.get("steps", 0))

    def compute(self) -> dict[str, float]:
        report = self._report()
        names = [*_LOGGED, *(name for name in _LOGGED_UNLESS_ZERO if report.totals[name])]
        figures = {f"comm/{name}": report.totals[name] for name in names} | {"comm/savings": report.savings()}
        return figures | ({"comm/savings_with_script": report.savings(True)} if report.totals["script_bytes"] else {})

    def figures(self) -> dict[str, float]:
        """What to log: nothing before the first step."""
        return self.compute() | self._diagnostics if self.totals()["steps"] else {}

    def table(self) -> str:
        """The closing report, or nothing if no step was taken."""
        return self._report().table() if self._has_stepped else ""

    def write_report(self) -> None:
        """If the job's ``report`` option asks for it."""
        if self._has_stepped and self._facts.report is not None:
            report = replace(self._report(), history=self._history.points(), validation=self._history.validation)
            write_files(report, self._facts.report)

    @property
    def _has_stepped(self) -> bool:
        return bool(self.totals()["steps"] and self._title)

    def _report(self) -> Report:
        return Report(self._title, self._workers, self.totals(), self._facts, self._script_lines, self._resumed_at)


class ClosingReport:
    """Prints the table on rank 0: when asked, or else as the process ends, for loops that have no end hook."""

    def __init__(self, savings: Savings) -> None:
        self._savings = savings
        self._rank, self._elastic = Communicator().rank, current_world()  # the process group may be gone by then
        self._shown_steps = 0.0
        # Unlike atexit, this also runs in a spawned or forked worker, and not in the children that it forks.
        Finalize(None, self.show, exitpriority=0)

    def show(self) -> None:
        steps = self._savings.totals()["steps"]
        is_first = self._elastic.is_leader if self._elastic else self._rank == 0
        table = self._savings.table() if is_first and steps != self._shown_steps else ""
        if table:
            self._shown_steps = steps
            print(table, flush=True)
            self._savings.write_report()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
