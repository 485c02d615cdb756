"""The verdict of ``lightning-demo compare``, from the records of its three runs."""

import shlex
from collections.abc import Sequence
from math import inf, isfinite
from statistics import fmean
from typing import Any

from lightning_demo.cli.quantities import show_bytes, show_seconds
from lightning_demo.report import pages

Record = dict[str, Any]  # of one step on one rank
Ranks = Sequence[Sequence[Record]]

_LEAST_TOLERANCE = 0.01
_LAST_SHARE = 5  # the loss is that of the last fifth of the steps
_MOST_POINTS = 100


class Comparison:
    def __init__(self, command: Sequence[str], ours: Ranks, ddp: Ranks, other_seed: Ranks) -> None:
        self._command, last = shlex.join(command), ours[0][-1]
        self._title, self._workers = last["method"], last["ranks"]
        runs = {self._title: ours, "DDP": ddp, "DDP, another seed": other_seed}
        self._steps = steps = min(len(rank) for run in runs.values() for rank in run)
        self._curves = {
            name: [fmean(rank[at]["loss"] for rank in run) for at in range(steps)] for name, run in runs.items()
        }
        self._losses = {name: fmean(curve[-max(steps // _LAST_SHARE, 1) :]) for name, curve in self._curves.items()}
        warm = steps // 10  # the first steps compile and allocate
        self._seconds = {
            name: (run[0][steps - 1]["time"] - run[0][warm]["time"]) / max(steps - 1 - warm, 1)
            for name, run in runs.items()
        }
        totals = {record["optimizer"]: record for record in ours[0][:steps] if "optimizer" in record}.values()
        sent, under_ddp = (sum(each[name] for each in totals) / steps for name in ("sent_bytes", "ddp_bytes"))
        self._bytes = dict(zip(runs, (sent, under_ddp, under_ddp), strict=True))

    def as_json(self) -> dict[str, Any]:
        verdict, gap, noise = self._judge()
        runs = [
            {
                **{"name": name, "loss": _finite(self._losses[name]), "bytes_a_step": self._bytes[name]},
                **{"seconds_a_step": self._seconds[name], "losses": list(map(_finite, curve))},
            }
            for name, curve in self._curves.items()
        ]
        facts = {"command": self._command, "steps": self._steps, "workers": self._workers}
        return {**facts, "verdict": verdict, "gap": _finite(gap), "noise": _finite(noise), "runs": runs}

    def as_text(self) -> str:
        table = [f"{name:<24}" + "".join(f"{cell:>15}" for cell in cells) for name, *cells in self._rows()]
        return "\n".join([*table, "", *self._sentences()])

    def as_html(self) -> str:
        width = -(-self._steps // _MOST_POINTS)
        curves = {
            name: [(min(at + width, self._steps), fmean(curve[at : at + width])) for at in range(0, self._steps, width)]
            for name, curve in self._curves.items()
        }
        second_half = {name: points[len(points) // 2 :] for name, points in curves.items()}
        parts = [pages.paragraph(self._command), pages.table(self._rows()), *map(pages.paragraph, self._sentences())]
        parts += [pages.heading("Training loss, averaged over the ranks"), pages.curves(curves, "loss")]
        parts += [pages.heading("The second half"), pages.curves(second_half, "loss")]
        return pages.page(f"{self._title} against DDP", parts)

    def _judge(self) -> tuple[str, float, float]:
        ours, ddp, other_seed = self._losses.values()
        gap, noise = ((each - ddp) / abs(ddp) if ddp else inf for each in (ours, other_seed))
        if not isfinite(noise):
            return "unknown", gap, noise
        is_same = abs(gap) <= max(abs(noise), _LEAST_TOLERANCE)
        return "same" if is_same else "better" if gap < 0 else "worse", gap, abs(noise)

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [
            (name, f"{loss:#.4g}", show_bytes(self._bytes[name]), show_seconds(self._seconds[name]))
            for name, loss in self._losses.items()
        ]
        return [(f"{self._steps} steps, {self._workers} workers", "final loss", "sent a step", "time a step"), *rows]

    def _sentences(self) -> list[str]:
        (verdict, gap, noise), title = self._judge(), self._title
        figures = f"Its loss is {gap:+.1%} against DDP's, and another seed moves DDP's by {noise:.1%}."
        loss = {
            "same": f"{title} learns as well as DDP. {figures}",
            "better": f"{title} learns better than DDP. {figures}",
            "worse": f"{title} learns worse than DDP. {figures if isfinite(gap) else 'Its loss is not finite.'}",
            "unknown": "There is no verdict, because DDP's own loss is zero or not finite.",
        }[verdict]
        sent, under_ddp, _ = self._bytes.values()
        return [
            f"Loss: {loss}",
            f"Bytes: {title} sends {under_ddp / max(sent, 1):.1f} times fewer than DDP.",
            f"Time: a step takes {self._seconds[title] / self._seconds['DDP']:.2f} times as long as under DDP on this"
            " machine, which has no slow link. `lightning-demo plan` predicts it for yours.",
        ]


def _finite(number: float) -> float | None:
    return number if isfinite(number) else None
