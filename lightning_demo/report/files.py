"""The report as a page for whoever pays, and as JSON."""

import json
import sys
import warnings
from collections.abc import Iterator
from datetime import datetime
from math import isfinite
from pathlib import Path
from typing import Any

from lightning_demo.report import pages
from lightning_demo.report.report import Report
from lightning_demo.units import BYTES, show_bytes, show_money, show_seconds, unit_for

_MOST_VALIDATION_CURVES = 4
_PARTS_OF_A_STEP = {
    "model": "The model and the data",
    "wait": "Waiting for the link",
    "compress": "Compressing",
    "script": "The script's collectives",
}


def write_files(report: Report, path: str) -> None:
    """A file that cannot be written is no reason to fail a finished run."""
    stem = str(Path(path).expanduser()).removesuffix(".json").removesuffix(".html")
    try:
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{stem}.json").write_text(json.dumps(_as_json(report), indent=2) + "\n", encoding="utf-8")
        Path(f"{stem}.html").write_text(_as_html(report), encoding="utf-8", errors="replace")
    except OSError as error:
        warnings.warn(f"The report could not be written: {error}. Set `report` to another path.", stacklevel=2)


def _as_json(report: Report) -> dict[str, Any]:
    facts, link, started_at = report.facts, report.facts.link, report.facts.started_at
    return {
        "summary": report.summary(),
        "method": report.title,
        "script": sys.argv[0],
        "model": facts.model,
        "parameters": facts.parameters,
        "workers": report.workers,
        "nodes": facts.nodes,
        "started_at": started_at and _iso_time(started_at),
        "resumed_at_step": report.resumed_at,
        "totals": dict(report.totals),
        "savings": report.savings(),
        "savings_with_script": report.savings(with_script=True),
        "bytes_saved": report.bytes_saved(),
        "seconds_a_step": report.step_seconds(),
        "link": link and {"bits_a_second": link[0], "round_trip_seconds": link[1], "is_rough": facts.is_link_rough},
        "price": facts.price,
        "estimate": report.estimate(),
        "script_collectives": [{"line": line, **each} for line, each in report.script_lines.items()],
        "events": [
            {
                "time": _iso_time(event.time),
                "step": event.step,
                "worker": event.worker,
                "change": "left" if event.why else "joined",
                "why": event.why or None,
                "workers": event.workers,
            }
            for event in facts.events
        ],
        "history": [{name: _finite(value) for name, value in point.items()} for point in report.history],
        "validation": {
            name: [{"steps": steps, "value": _finite(value)} for steps, value in points]
            for name, points in report.validation.items()
        },
    }


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _finite(number: float) -> float | None:
    return number if isfinite(number) else None


def _as_html(report: Report) -> str:
    parts = [
        pages.lead(report.summary()),
        *_learning(report),
        *_against_ddp(report),
        *_workers(report),
        *_details(report),
    ]
    return pages.page(f"{report.facts.model or Path(sys.argv[0]).name} under {report.title}", parts)


def _learning(report: Report) -> Iterator[str]:
    """Validation losses share the training loss's plot. Without any, the first other metric gets its own."""
    losses = [name for name in report.validation if "loss" in name.lower()][:_MOST_VALIDATION_CURVES]
    series = {"Training, on the first rank": _curve(report, "loss")}
    series |= {f"Validation ({name})": report.validation[name] for name in losses}
    yield pages.heading("How the model learnt")
    yield pages.curves(series, "loss")
    if report.validation and not losses:
        name = next(iter(report.validation))
        yield pages.curves({f"Validation ({name})": report.validation[name]}, name)
    notes = ["A lower loss is better."]
    if not report.validation:
        notes.append("No validation result was recorded.")
    if report.resumed_at:
        how = "The rank that wrote this began" if report.facts.events else "The run was resumed"
        notes.append(f"{how} at step {report.resumed_at:,}. The plots begin there; the totals do not.")
    yield pages.paragraph(" ".join(notes))


def _against_ddp(report: Report) -> Iterator[str]:
    estimate, steps = report.estimate(), report.totals["steps"]
    if estimate is None:
        return
    ours = report.step_seconds()
    by_method = {
        report.title: ours,
        "DDP, estimated": {**ours, "compress": 0, "wait": estimate["ddp_wait_seconds_a_step"]},
    }
    seconds = [steps * sum(step.values()) for step in by_method.values()]
    sent = [report.workers * report.totals[name] for name in ("sent_bytes", "ddp_bytes")]
    rows = [(f"{steps:,.0f} steps", *by_method), ("Time", *map(show_seconds, seconds))]
    if report.facts.price is not None:
        label = f"Cost, at {show_money(report.facts.price)} for a node and an hour"
        rows.append((label, *(show_money(report.cost_of(each)) for each in seconds)))
    rows.append((f"Traffic between the {report.workers} workers", *map(show_bytes, sent)))
    bars = {
        f"A step under {name}": {label: step[part] for part, label in _PARTS_OF_A_STEP.items()}
        for name, step in by_method.items()
    }
    yield pages.heading("Against DDP")
    yield pages.table(rows)
    yield pages.paragraph(report.basis_of_estimate())
    yield pages.stacked_bars(bars, "the time of a step", show_seconds)


def _workers(report: Report) -> Iterator[str]:
    events = report.facts.events
    if not events:
        return
    points = [(0, events[0].workers + (1 if events[0].why else -1))]
    for event in events:
        points += [(event.step, points[-1][1]), (event.step, event.workers)]
    yield pages.heading("Workers that left and joined")
    yield pages.curves(
        {"In the job": [*points, (max(report.totals["steps"], points[-1][0]), points[-1][1])]}, "workers"
    )
    yield pages.table(report.event_rows())


def _details(report: Report) -> Iterator[str]:
    unit = unit_for(report.totals["ddp_bytes"], BYTES)
    names = {report.title: "sent_bytes", "DDP would send": "ddp_bytes", "The script's collectives": "script_bytes"}
    sent = {label: _curve(report, name, BYTES[unit]) for label, name in names.items() if report.totals[name]}
    yield pages.heading(f"Details of {Path(sys.argv[0]).name}")
    yield pages.table(report.rows())
    if sent:
        yield pages.curves(sent, f"{unit} sent by each worker")
    if report.script_lines:
        yield pages.table(report.script_rows())


def _curve(report: Report, name: str, unit: float = 1) -> pages.Points:
    return [(point["steps"], point[name] / unit) for point in report.history]
