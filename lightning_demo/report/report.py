"""What a run cost and saved, in bytes, time and money: as a table, as JSON and as a page."""

import json
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any

from lightning_demo.distributed.traffic import JobFacts
from lightning_demo.report import pages
from lightning_demo.sync.link import Link
from lightning_demo.sync.reducers import AllReduce

_MOST_LINES = 20  # of the script's collectives, in the table

Totals = Mapping[str, float]


@dataclass
class Report:
    title: str
    workers: int
    totals: Totals
    facts: JobFacts
    script_lines: Mapping[str, Totals] = field(default_factory=dict)
    history: Sequence[Mapping[str, float]] = ()

    def savings(self, with_script: bool = False) -> float:
        theirs = self.totals["script_bytes"] * with_script
        return (self.totals["ddp_bytes"] + theirs) / sent if (sent := self.totals["sent_bytes"] + theirs) else 1.0

    def step_seconds(self) -> dict[str, float]:
        """Where an average step's time went."""
        totals, steps = self.totals, self.totals["steps"]
        known = {name: totals[f"{name}_seconds"] / steps for name in ("compress", "wait", "script")}
        whole = totals["elapsed_seconds"] / max(totals["timed_steps"], 1)
        return {"model": max(whole - sum(known.values()), 0), **known}

    def estimate(self) -> dict[str, float] | None:
        """Against DDP for as many steps. It is negative where DDP would have been faster."""
        if self.facts.link is None or self.workers == 1 or not self.totals["timed_steps"]:
            return None
        link, step, steps = Link(*self.facts.link), self.step_seconds(), self.totals["steps"]
        gradient_bytes = self.totals["ddp_bytes"] / steps / AllReduce.cost(1, self.workers).sent_bytes
        ddp_waits = link.ddp_waits(gradient_bytes, self.workers, step["model"])
        saved = steps * (ddp_waits - step["wait"] - step["compress"])
        money = {} if (price := self.facts.price) is None else {"money_saved": saved / 3600 * self.facts.nodes * price}
        return {"ddp_wait_seconds_a_step": ddp_waits, "seconds_saved": saved, **money}

    def table(self) -> str:
        rows = [f"{label:<42}{total:>11}{each:>11}".rstrip() for label, total, each in self._rows()]
        rule = "-" * len(rows[0])
        lines = [rows[0], rule, *rows[1:], rule]
        if self.totals["packet_bytes"]:
            payload = self.totals["bf16_bytes"] / self.totals["packet_bytes"]
            lines.append(f"The papers' payload ratio (bf16 gradient / one packet): {payload:.1f}x")
        lines += filter(None, [self._basis_of_estimate()])
        if len(script := self._script_rows()) > 1:
            lines += [
                "",
                *(f"{count:>7}{size:>11}{time:>11}  {line}" for line, count, size, time in script[:_MOST_LINES]),
            ]
        return "\n".join(lines)

    def write(self, path: str) -> None:
        """A file that cannot be written is no reason to fail a finished run."""
        stem = str(Path(path).expanduser()).removesuffix(".json").removesuffix(".html")
        try:
            Path(stem).parent.mkdir(parents=True, exist_ok=True)
            Path(f"{stem}.json").write_text(json.dumps(self._as_json(), indent=2) + "\n", encoding="utf-8")
            Path(f"{stem}.html").write_text(self._as_html(), encoding="utf-8", errors="replace")
        except OSError as error:
            warnings.warn(f"The report could not be written: {error}. Set `report` to another path.", stacklevel=2)

    def _rows(self) -> list[tuple[str, str, str]]:
        totals, steps, workers = self.totals, int(self.totals["steps"]), self.workers

        def row(
            label: str, name: str, show: Callable[[float], str], always: bool = False
        ) -> list[tuple[str, str, str]]:
            return [(label, show(totals[name]), show(totals[name] / steps))] if always or totals[name] else []

        rows = [
            (f"{self.title}: {steps} steps, {workers} worker{'s' * (workers > 1)}, for each", "total", "a step"),
            *row("sent", "sent_bytes", show_bytes, always=True),
            *row("received", "received_bytes", show_bytes, always=True),
            *row("DDP would send", "ddp_bytes", show_bytes, always=True),
            *row("within a node, each rank sent", "node_bytes", show_bytes),
            *row("computing", "compress_seconds", show_seconds),
            *row("waiting", "wait_seconds", show_seconds, always=True),
            ("savings (DDP's bytes / ours)", f"{self.savings():.1f}x", ""),
            *row("the script's own collectives", "script_collectives", lambda count: f"{round(count, 2):,.9g}"),
            *row("  they sent", "script_bytes", show_bytes),
            *row("  they took", "script_seconds", show_seconds),
        ]
        if totals["script_bytes"]:
            rows.append(("savings, with those on both sides", f"{self.savings(with_script=True):.1f}x", ""))
        if (estimate := self.estimate()) is not None:
            saved = estimate["seconds_saved"]
            verb = "saved" if saved >= 0 else "lost"
            rows.append(
                (f"time {verb} against DDP (estimate)", show_seconds(abs(saved)), show_seconds(abs(saved) / steps))
            )
            if "money_saved" in estimate:
                rows.append((f"money {verb} (estimate)", f"{abs(estimate['money_saved']):,.2f}", ""))
        return rows

    def _basis_of_estimate(self) -> str:
        if self.facts.link is None or self.estimate() is None:
            return ""
        bandwidth, latency = self.facts.link
        return (
            f"The estimate is for as many steps, on a link measured at {bandwidth / 1e6:,.0f} Mbit/s with a round trip"
            f" of {show_seconds(latency)}."
        )

    def _script_rows(self) -> list[tuple[str, ...]]:
        by_time = sorted(self.script_lines.items(), key=lambda item: -item[1]["script_seconds"])
        rows = [
            (
                line,
                f"{each['script_collectives']:.0f}",
                show_bytes(each["script_bytes"]),
                show_seconds(each["script_seconds"]),
            )
            for line, each in by_time
        ]
        return [("The script's collectives on the slow link", "calls", "sent", "took"), *rows]

    def _as_json(self) -> dict[str, Any]:
        link = self.facts.link
        return {
            **{"method": self.title, "script": sys.argv[0], "workers": self.workers, "nodes": self.facts.nodes},
            "totals": dict(self.totals),
            "savings": self.savings(),
            "savings_with_script": self.savings(with_script=True),
            "seconds_a_step": self.step_seconds(),
            "link": link and {"bits_a_second": link[0], "round_trip_seconds": link[1]},
            "price": self.facts.price,
            "estimate": self.estimate(),
            "script_collectives": [{"line": line, **each} for line, each in self.script_lines.items()],
            "history": [{name: each if isfinite(each) else None for name, each in at.items()} for at in self.history],
        }

    def _as_html(self) -> str:
        def curve(name: str, unit: float = 1) -> pages.Points:
            return [(point["steps"], point[name] / unit) for point in self.history]

        unit, size = _unit_for(self.totals["ddp_bytes"])
        sent = {self.title: curve("sent_bytes", size), "DDP would send": curve("ddp_bytes", size)}
        sent |= {"The script's collectives": curve("script_bytes", size)} if self.totals["script_bytes"] else {}
        steps = {self.title: (step := self.step_seconds())}
        if (estimate := self.estimate()) is not None:
            steps["DDP, estimated"] = {**step, "compress": 0, "wait": estimate["ddp_wait_seconds_a_step"]}
        labels = ("The model and the data", "Compressing", "Waiting for the link", "The script's collectives")
        bars = {
            name: {label: 1000 * each for label, each in zip(labels, parts.values(), strict=True)}
            for name, parts in steps.items()
        }
        parts = [
            *(pages.table(self._rows()), pages.paragraph(self._basis_of_estimate())),
            *(pages.heading("Training loss"), pages.curves({"On rank 0": curve("loss")}, "loss")),
            *(pages.heading("Bytes that each worker sent over the slow link"), pages.curves(sent, unit)),
            *(pages.heading("Where a step's time went"), pages.stacked_bars(bars, "ms")),
            *([pages.table(self._script_rows())] if self.script_lines else []),
        ]
        return pages.page(f"{Path(sys.argv[0]).name} under {self.title}", parts)


def _unit_for(count: float) -> tuple[str, float]:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    return next(((unit, size) for unit, size in units if count >= size), ("B", 1))


def show_bytes(count: float) -> str:
    unit, size = _unit_for(count)
    return f"{count / size:.{2 * (size > 1)}f} {unit}"


def show_seconds(seconds: float) -> str:
    """
    >>> [show_seconds(each) for each in (0.0123, 45.6, 9000)]
    ['12.30 ms', '45.60 s', '2.50 h']
    """
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} h"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"
