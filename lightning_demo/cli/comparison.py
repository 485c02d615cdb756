"""The results of ``lightning-demo compare``, as text, JSON and a page."""

import shlex
from collections.abc import Sequence
from math import isfinite
from statistics import fmean
from typing import Any

from lightning_demo.compare.runs import Run
from lightning_demo.compare.verdict import judge, time_steps
from lightning_demo.options.trial import Trial
from lightning_demo.report import pages
from lightning_demo.units import show_bytes, show_seconds

_MOST_POINTS = 100


class Comparison:
    def __init__(self, command: Sequence[str], ours: Run, ddp: Run, other_seed: Run) -> None:
        self._command, self._ours, self._steps = shlex.join(command), ours, ours.steps
        self._title, self._workers = ours.updates[-1]["method"], ours.updates[-1]["workers"]
        self._trial = Trial(**ours.facts["trial"])
        self._ranks = ours.facts["ranks"] * self._trial.accumulation  # of the real job
        self._runs = {self._title: ours, "DDP": ddp, "DDP, another seed": other_seed}
        self._verdict, self._timing = judge(ours, ddp, other_seed), time_steps(ours, ddp, other_seed)
        totals = {update["engine"]: update for update in ours.updates if "engine" in update}.values()
        sent, under_ddp = (sum(each[name] for each in totals) / self._steps for name in ("sent_bytes", "ddp_bytes"))
        self._bytes = sent, under_ddp, under_ddp

    def as_json(self) -> dict[str, Any]:
        verdict, scores = self._verdict, self._verdict.scores
        runs = [
            {
                "name": name,
                "loss": _finite(scores.values[at]),
                "bytes_a_step": self._bytes[at],
                "seconds_a_step": self._timing.seconds[at],
                "losses": list(map(_finite, run.losses())),
                "validations": [[step, _finite(metric.value)] for step, metric in run.metrics().items()],
            }
            for at, (name, run) in enumerate(self._runs.items())
        ]
        return {
            "command": self._command,
            "steps": self._steps,
            "workers": self._workers,
            "ranks": self._ranks,
            "global_batch": self._ours.global_batch(),
            "verdict": verdict.name,
            "reason": verdict.reason or None,
            "judged_on": scores.metric or "common batches",
            "judged_at_step": scores.step,
            "higher_is_better": scores.is_maximized,
            "gap": _finite(verdict.gap),
            "noise": _finite(verdict.noise),
            "time_ratio": self._timing.ratio,
            "time_noise": _finite(self._timing.noise),
            "runs": runs,
        }

    def as_text(self) -> str:
        width = max(len(self._rows()[0][1]) + 2, 15)
        table = [f"{name:<24}{score:>{width}}{sent:>15}{time:>15}" for name, score, sent, time in self._rows()]
        return "\n".join([*table, "", *self._sentences()])

    def as_html(self) -> str:
        parts = [pages.paragraph(self._command), pages.table(self._rows()), *map(pages.paragraph, self._sentences())]
        metric = self._verdict.scores.metric
        validations = {
            name: [(step, each.value) for step, each in run.metrics().items() if each.name == metric]
            for name, run in self._runs.items()
        }
        if metric is not None and len(validations["DDP"]) > 1:
            parts += [pages.heading("Validation"), pages.curves(validations, metric)]
        curves = {name: _smoothed(run.losses()) for name, run in self._runs.items()}
        second_half = {name: points[len(points) // 2 :] for name, points in curves.items()}
        caution = "This is each worker's own model on its own batches, which can look far better than the agreed model."
        parts += [pages.heading("Training loss"), pages.paragraph(caution), pages.curves(curves, "loss")]
        parts += [pages.heading("The second half"), pages.curves(second_half, "loss")]
        return pages.page(f"{self._title} against DDP", parts)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        scores = self._verdict.scores
        rows = [
            (name, f"{score:#.4g}", show_bytes(sent), show_seconds(seconds))
            for name, score, sent, seconds in zip(
                self._runs, scores.values, self._bytes, self._timing.seconds, strict=True
            )
        ]
        heading = f"{self._steps} steps, {self._workers} workers"
        return [(heading, scores.metric or "loss", "sent a step", "time a step"), *rows]

    def _sentences(self) -> list[str]:
        sent, under_ddp, _ = self._bytes
        return [
            f"Loss: {self._about_loss()}",
            f"Judged: {self._about_scores()}",
            f"Job: {self._about_job()}",
            f"Bytes: {self._title} sends {under_ddp / max(sent, 1):.1f} times fewer than DDP.",
            f"Time: {self._about_time()}",
        ]

    def _about_loss(self) -> str:
        verdict, title = self._verdict, self._title
        score = verdict.scores.metric or "loss"
        figures = f"{score} is {verdict.gap:+.1%} against DDP's, and another seed moves DDP's by {verdict.noise:.1%}."
        if not isfinite(verdict.gap):
            figures = f"{score} is not finite."
        return {
            "same": f"{title} learns as well as DDP. Its {figures}",
            "better": f"{title} learns better than DDP. Its {figures}",
            "worse": f"{title} learns worse than DDP. Its {figures}",
            "too early": f"It is too early to tell: {verdict.reason}. Raise --steps, or give the script the schedule of"
            f" a short run. So far, {title}'s {figures}",
            "unknown": f"There is no verdict, because {verdict.reason}.",
        }[verdict.name]

    def _about_scores(self) -> str:
        scores = self._verdict.scores
        model = f"the model that the workers agreed on after step {scores.step}"
        if scores.metric is not None:
            better = "higher" if scores.is_maximized else "lower"
            return f"{model}, by the script's own {scores.metric}, for which {better} is better."
        other_data = " The seed also draws this script's data, so the third run is scored on its own batches."
        return (
            f"{model}, by its loss on further training batches, which are"
            " the same for all runs. The script logged no validation metric near the end."
            + other_data
            * self._verdict.seed_draws_data
        )

    def _about_job(self) -> str:
        each, batch = self._ranks // self._workers, self._ours.global_batch()
        text = f"{self._workers} workers of {each} {'rank' if each == 1 else 'ranks'} each"
        text += f", at a global batch of {batch:,}." if batch else "."
        if self._trial.accumulation > 1:
            text += " Each worker ran as one process, which accumulated its ranks' batches."
        if self._trial.nodes is None:
            text += " Each device stood for a node. For your real job's size, pass --workers."
        return text

    def _about_time(self) -> str:
        _, ratio, noise = self._timing
        text = f"a step takes {ratio:.2f} ± {noise:.2f} times as long as under DDP"
        text += ", which is no difference beyond the noise." if abs(ratio - 1) <= noise else "."
        machine = "has no slow link" + ", and its ranks share GPUs" * bool(self._trial.shared_gpus)
        return f"{text} This machine {machine}. `lightning-demo plan` predicts the time for your job."


def _smoothed(losses: Sequence[float]) -> list[tuple[int, float]]:
    width = -(-len(losses) // _MOST_POINTS)
    return [(min(at + width, len(losses)), fmean(losses[at : at + width])) for at in range(0, len(losses), width)]


def _finite(number: float) -> float | None:
    return number if isfinite(number) else None
