"""What a run is, and the file that keeps the finished ones."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

Scores = dict[str, Any]


@dataclass(frozen=True)
class Run:
    task: str = "transformer"
    real: bool = False  # a process a worker, under Fabric; otherwise simulated
    steps: int = 500
    workers: int = 4
    batch: int = 8  # for each worker
    split: bool = False  # each worker has its own part of the data
    width: int = 64
    layers: int = 2
    context: int = 32
    optimizer: str = "adamw"
    lr: float = 3e-3
    clip: bool = True  # to a norm of 1, unless the optimizer is SGD
    method: str = "ddp"  # or "demo", "mtdao", "powersgd"
    options: str = "{}"  # the method's, as JSON
    seed: int = 0
    device: str = "cpu"

    def under(self, method: str, **options: Any) -> "Run":
        return replace(self, method=method, options=json.dumps(options, sort_keys=True))

    def but(self, **fields: Any) -> "Run":
        return replace(self, **fields)

    def among(self, workers: int) -> "Run":
        """The same batches, dealt to another number of workers. That makes no difference to DDP."""
        return replace(self, workers=workers, batch=self.workers * self.batch // workers)

    def at(self, lr: float) -> "Run":
        return replace(self, lr=float(f"{lr:.3g}"))

    def on(self, device: str) -> "Run":
        """Real ranks stay on the CPU, as they would need a GPU each."""
        return self if self.real or device == "cpu" else replace(self, device=device)

    def dropout_seed(self, rank: int) -> int:
        return self.seed * self.workers + rank

    @property
    def keywords(self) -> dict[str, Any]:
        return json.loads(self.options)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in asdict(self).items() if value != getattr(Run, name))


def record(path: Path, run: Run, scores: Scores) -> None:
    """Append a line in one write, so that processes may share the file. A run that diverged has a loss of null."""
    shown = {
        name: (float(f"{value:.6g}") if math.isfinite(value) else None) if isinstance(value, float) else value
        for name, value in scores.items()
    }
    with path.open("a") as file:
        file.write(json.dumps({"run": {**asdict(run), "options": run.keywords}, **shown}) + "\n")


class Results:
    """The finished runs. Those that were asked for in vain gather in ``missing``, in order."""

    def __init__(self, path: Path, stand_in: Callable[[Run], Run] | None = None) -> None:
        self._stand_in = stand_in or (lambda run: run)
        self._scores: dict[Run, Scores] = {}
        self.missing: dict[Run, None] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            scores = json.loads(line)
            fields = scores.pop("run")
            self._scores[Run(**fields).under(fields["method"], **fields["options"])] = scores

    def mean(self, run: Run | None, seeds: int = 1, name: str = "loss") -> float | None:
        values = self.each(run, seeds, name)
        return values and sum(values) / seeds

    def each(self, run: Run | None, seeds: int = 1, name: str = "loss") -> list[float] | None:
        if run is None or not self._has(runs := [run.but(seed=seed) for seed in range(seeds)]):
            return None
        return [math.inf if (value := self._scores[self._stand_in(each)][name]) is None else value for each in runs]

    def tuned(self, run: Run, rates: Sequence[float]) -> Run | None:
        return self.best([run.at(lr) for lr in rates])

    def best(self, runs: Sequence[Run]) -> Run | None:
        """The one with the lowest loss on seed 0."""
        return min(runs, key=self.mean) if self._has(runs) else None

    def _has(self, runs: Iterable[Run]) -> bool:
        missing = dict.fromkeys(run for run in map(self._stand_in, runs) if run not in self._scores)
        self.missing |= missing
        return not missing
