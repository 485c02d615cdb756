"""The wall-clock benchmark's file of results, and what follows from them."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hosts import Wire
from link_job import Record, Run

DEFAULT_PATH = Path(__file__).parent / "results" / "wall_clock.jsonl"
TOLERANCE = 0.01  # above DDP's final loss
LEAN = {"wire": "bf16", "momenta_every": "never", "second_moment_every": "never"}  # only the weights are averaged
FIXED_PERIOD = {"sync_every": 32}  # for which `plan` can know MT-DAO's bytes
LOCAL_MUON = {"update": "local_muon"}
MOST_STARVED = 0.2  # of a timed run, spent waiting for a core

Stage = Literal["curve", "stretch"]  # a whole run, or a few timed steps


class Entry(NamedTuple):
    stage: Stage
    wire: Wire
    run: Run
    record: Record

    @property
    def was_disturbed(self) -> bool:
        return self.record.get("step_starved_seconds", 0) > MOST_STARVED * self.record["step_seconds"]


class Results:
    """A line of JSON for each run, added as it ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self.entries = [Entry(each["stage"], Wire(*each["wire"]), Run(**each["run"]), each["record"]) for each in lines]

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(json.dumps(entry._asdict() | {"run": asdict(entry.run), "record": _short(entry.record)}), file=file)

    def select(self, stage: Stage, wire: Wire | None = None, like: Run | None = None) -> Iterator[Entry]:
        for entry in self.entries:
            is_like = like is None or (entry.run.method, entry.run.options) == (like.method, like.options)
            if entry.stage == stage and wire in (None, entry.wire) and is_like:
                yield entry

    @property
    def ddp_loss(self) -> float:
        return self._curves(Run("ddp", 0))[0].record["curve"][-1][2]

    def crossing(self, entry: Entry) -> tuple[float, float]:
        """The step and the second at which a run came within the tolerance, interpolated. Infinite if it never did."""
        target, curve = (1 + TOLERANCE) * self.ddp_loss, entry.record["curve"]
        for before, after in pairwise([curve[0], *curve]):
            if after[2] <= target:
                share = (before[2] - target) / (before[2] - after[2]) if before is not after else 0
                return before[0] + share * (after[0] - before[0]), before[1] + share * (after[1] - before[1])
        return inf, inf

    def best_curve(self, like: Run) -> Entry:
        """The schedule that reaches the target in the fewest steps, or else the one that comes closest."""
        return min(self._curves(like), key=lambda e: (self.crossing(e)[0], e.record["curve"][-1][2]))

    def combined(self, stretch: Entry) -> Entry:
        """The stretch, with the losses of its settings' best curve at its own pace."""
        record, warm_up = stretch.record, stretch.run.warm_up
        curve = [
            [step, record["warm_up_seconds"] + (step - warm_up) * record["step_seconds"], loss]
            for step, _, loss in self.best_curve(stretch.run).record["curve"]
        ]
        return stretch._replace(record=record | {"curve": curve})

    def seconds_to_target(self, stretch: Entry) -> float:
        return self.crossing(self.combined(stretch))[1]

    def fastest(self, wire: Wire) -> dict[str, Entry]:
        """For each name, the stretch with the settings that reach the target first on this link."""
        best: dict[str, Entry] = {}
        for entry in self.select("stretch", wire):
            if entry.run.method != "no_exchange":
                best[name_of(entry.run)] = min(best.get(name_of(entry.run), entry), entry, key=self.seconds_to_target)
        return best

    def _curves(self, like: Run) -> list[Entry]:
        curves = list(self.select("curve", like=like))
        if not curves:
            raise SystemExit(f"{self.path} has no loss curve for {label_of(like)}. Run its `curve` stage first.")
        return curves


def name_of(run: Run) -> str:
    names = {"ddp": "DDP", "fp16": "DDP, fp16 hook", "powersgd": "PowerSGD", "post_local": "Post-local SGD"}
    names |= {"demo": "DeMo", "mtdao": "MT-DAO", "no_exchange": "No exchange"}
    variants = {
        "overlap": "overlap" in run.options,
        "lean": run.options == LEAN,
        "fixed period": run.options == FIXED_PERIOD,
        "local_muon": run.options == LOCAL_MUON,
    }
    return ", ".join([names[run.method], *(name for name, is_it in variants.items() if is_it)])


def label_of(run: Run) -> str:
    settings = (f"{name} {value}" for name, value in run.options.items() if name in ("rank", "period"))
    return ", ".join([name_of(run), *settings])


def _short(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _short(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_short(each) for each in value]
    return round(value, 5) if isinstance(value, float) else value
