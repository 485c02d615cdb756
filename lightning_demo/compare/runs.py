"""What the ranks of one run have recorded."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from lightning_demo.compare.metrics import Metric
from lightning_demo.options.trial import HELD_STEPS, PREFETCHED_STEPS

Record = dict[str, Any]

_RECENT = 0.8  # of the steps: a validation before that says little about the final model


@dataclass
class Rank:
    facts: Record = field(default_factory=dict)  # about the process and the job
    steps: list[Record] = field(default_factory=list)
    metrics: dict[int, Metric] = field(default_factory=dict)  # by step
    has_final_validation: bool = False

    def add(self, record: Record) -> None:
        if "loss" in record:
            self.steps.append(record)
        elif "validated_at" in record:
            self.has_final_validation |= record["is_final"]
            if record["metric"] is not None:
                self.metrics.setdefault(record["validated_at"], Metric(*record["metric"]))
        else:
            self.facts = record


class Run:
    def __init__(self, steps_asked_for: int) -> None:
        self._asked_for = steps_asked_for
        self._ranks: dict[str, Rank] = {}
        self._bytes_read: dict[Path, int] = {}

    def read(self, folder: Path) -> None:
        """Whatever is new."""
        for path in folder.glob("*.jsonl"):
            offset = self._bytes_read.get(path, 0)
            with path.open("rb") as file:
                file.seek(offset)
                lines = [line for line in file if line.endswith(b"\n")]
            self._bytes_read[path] = offset + sum(map(len, lines))
            for line in lines:
                self.add(path.stem, json.loads(line))

    def add(self, process: str, record: Record) -> None:
        self._ranks.setdefault(process, Rank()).add(record)

    @property
    def ranks(self) -> list[Rank]:
        return sorted((rank for rank in self._ranks.values() if rank.steps), key=lambda rank: rank.facts["rank"])

    @property
    def facts(self) -> Record:
        return self.ranks[0].facts

    @property
    def steps_taken(self) -> int:
        """By every rank, and with those in which the weights were held."""
        return min((len(rank.steps) for rank in self.ranks), default=0)

    @property
    def steps(self) -> int:
        """In which the model learnt."""
        return min(self.steps_taken, self._asked_for)

    @property
    def updates(self) -> list[Record]:
        """Rank 0's steps of learning, except those that a loss scaler skipped."""
        return [record for record in self.ranks[0].steps[: self._asked_for] if "rate" in record]

    @property
    def has_a_rank_finished(self) -> bool:
        return any(len(rank.steps) >= self._asked_for + HELD_STEPS for rank in self.ranks)

    @property
    def is_complete(self) -> bool:
        if not self.ranks or len(self.ranks) < self.facts["ranks"]:
            return False
        is_validated = all(rank.has_final_validation for rank in self.ranks) and self.steps in self.ranks[0].metrics
        return is_validated or self.steps_taken >= self._asked_for + HELD_STEPS

    def losses(self) -> list[float]:
        """Each step's, as the mean over the ranks."""
        return self._mean_losses(0, self.steps)

    def held_losses(self) -> list[float]:
        """Of the agreed model on the common batches. Empty unless the run got through half of them."""
        losses = self._mean_losses(self._asked_for + PREFETCHED_STEPS, self.steps_taken)
        return losses if 2 * len(losses) >= HELD_STEPS - PREFETCHED_STEPS else []

    def metrics(self) -> dict[int, Metric]:
        """By step. A rank may have logged the figure of its own part of the data, so these are means."""
        means = {}
        for step, metric in self.ranks[0].metrics.items():
            logged = (rank.metrics[step] for rank in self.ranks if step in rank.metrics)
            means[step] = metric._replace(value=fmean(each.value for each in logged if each.name == metric.name))
        return means

    def recent_metrics(self) -> dict[int, Metric]:
        return {step: metric for step, metric in self.metrics().items() if step >= _RECENT * self.steps}

    def step_seconds(self) -> list[float]:
        """Without the first tenth, which compiles and allocates, and without steps that follow a validation."""
        first, steps = self.ranks[0], range(max(self.steps // 10, 1), self.steps)
        timed = [at for at in steps if at not in first.metrics] or steps
        return [first.steps[at]["time"] - first.steps[at - 1]["time"] for at in timed]

    def global_batch(self) -> int | None:
        """The samples of a step on all ranks together, if they come from a ``DataLoader``."""
        return round(median(sum(rank.steps[at]["samples"] for rank in self.ranks) for at in range(self.steps))) or None

    def _mean_losses(self, start: int, stop: int) -> list[float]:
        ranks = self.ranks
        return [sum(rank.steps[at]["loss"] for rank in ranks) / len(ranks) for at in range(start, stop)]
