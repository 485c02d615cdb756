"""Cells and tables in Markdown, and their places in the docs."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from losses.runs import Results, Run

Rows = Iterable[Sequence[str]]  # the first is the head

NOT_RUN = "not run"


class Measured(str):
    """A cell that holds a result."""


class Cells:
    """A cell for a run that is not there, or whose tuned rate is not yet known, says so."""

    def __init__(self, results: Results) -> None:
        self.tuned, self.best, self.mean, self.each = results.tuned, results.best, results.mean, results.each

    def rate(self, run: Run | None) -> str:
        return NOT_RUN if run is None else f"{run.lr:g}"

    def value(self, run: Run | None, seeds: int = 1, name: str = "loss", form: str = "{:.3f}") -> str:
        return _shown(self.mean(run, seeds, name), form)

    def spread(self, run: Run | None, seeds: int) -> str:
        """The range of the seeds' losses, over their mean."""
        losses = self.each(run, seeds)
        return _shown(losses and 100 * (max(losses) - min(losses)) * seeds / sum(losses), "{:.1f}%")

    def saving(self, run: Run | None, name: str = "saving") -> str:
        value = self.mean(run, 1, name)
        return _shown(value, "{:.1f}×" if value and value < 20 else "{:,.0f}×")

    def gap(self, run: Run | None, baseline: Run | None, seeds: int = 1, name: str = "loss") -> str:
        """The loss over the baseline's, seed by seed: the mean and, for several seeds, half their range."""
        ours, theirs = self.each(run, seeds, name), self.each(baseline, seeds, name)
        if ours is None or theirs is None:
            return NOT_RUN
        gaps = [100 * (a / b - 1) for a, b in zip(ours, theirs, strict=True)]
        spread = f" ± {(max(gaps) - min(gaps)) / 2:.1f}" * (seeds > 1)
        return _shown(sum(gaps) / seeds, "{:+.1f}" + spread + "%")


def _shown(value: float | None, form: str) -> str:
    if value is None:
        return NOT_RUN
    return Measured(form.format(value).replace("-", "−") if math.isfinite(value) else "diverged")


def as_code(options: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}={value!r}`".replace("'", '"') for name, value in options.items()) or "The defaults"


def markdown(rows: Rows) -> str:
    """A row is left out until its first result is in."""
    head, *body = rows
    body = [row for row in body if NOT_RUN not in row or any(isinstance(cell, Measured) for cell in row)]
    lines = [re.sub(" +", " ", f"| {' | '.join(row)} |") for row in (head, *body)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) + "\n"


def redrawn(page: str, name: str, table: str) -> str:
    """The page with a new table under the line ``<!-- table: name -->``, if it has one."""
    return re.sub(rf"(<!-- table: {name} -->\n)(\|.*\n)*", lambda match: match[1] + table, page)
