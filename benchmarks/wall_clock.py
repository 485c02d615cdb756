"""The time to DDP's loss on slow links: DeMo and MT-DAO beside DDP and torch's own ways of sending less.

The hosts are network namespaces: see hosts.py for what that needs. A run that is in the results file is not repeated,
so the command resumes. It wants two idle cores.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple, get_args

from hosts import Refused, Wire, two_hosts
from link_job import Run, measure
from wall_clock_results import FIXED_PERIOD, LEAN, LOCAL_MUON, Entry, Results, Stage, label_of

DENSE = {"dense_steps": 10}  # of plain DDP, with which both of these hooks are meant to begin
CURVES_WIRE = Wire(100)


class Design(NamedTuple):
    candidates: list[Run]  # DDP comes first
    schedules: Sequence[int]  # DDP gets the first. The others get each in turn, until they reach its loss
    stretch: Run
    wires: Sequence[Wire]  # for the stretches

    def stretch_like(self, run: Run) -> Run:
        """What DeMo and MT-DAO send changes as a run goes, so only a whole run shows their pace."""
        if run.method in ("demo", "mtdao"):
            return replace(run, steps=self.schedules[0], warm_up=self.stretch.warm_up, evaluations=0)
        return replace(self.stretch, method=run.method, options=run.options)

    def brief(self) -> "Design":
        """The defaults and each peer's usual settings, at 100 Mbit/s and 1 Gbit/s."""
        usual = [{}, {"rank": 8, **DENSE}, {"period": 8, **DENSE}]
        candidates = [run for run in self.candidates if run.options in usual]
        return self._replace(candidates=candidates, wires=[Wire(1000)])


def design(size: str) -> Design:
    """With the large batch, the model takes several times as long as any optimizer's step, as it does on a GPU."""
    ranks, periods = {"quick": ((8,), (8,)), "tiny": ((4, 8, 16), (8, 16, 32)), "large": ((8,), (8, 32))}[size]
    settings = [
        *((method, {}) for method in ("ddp", "fp16")),
        *(("powersgd", {"rank": rank, **DENSE}) for rank in ranks),
        *(("post_local", {"period": period, **DENSE}) for period in periods),
        *((method, options) for method in ("demo", "mtdao") for options in ({}, {"overlap": True})),
        ("demo", LOCAL_MUON),
        ("mtdao", LEAN),
        ("mtdao", FIXED_PERIOD),
    ]
    base, schedules = {
        "quick": (Run("ddp", 0, evaluations=2, width=16, layers=1), (20,)),
        "tiny": (Run("ddp", 0, evaluations=20), (600, 750, 1000, 1400)),
        "large": (Run("ddp", 0, evaluations=10, batch=16, lr=4e-3), (240, 320, 440)),  # DDP's best of four rates
    }[size]
    candidates = [replace(base, method=method, options=options) for method, options in settings]
    # A stretch holds whole periods of post-local SGD.
    stretch = replace(base, method="no_exchange", warm_up=12, steps=44, evaluations=0)
    wires = [Wire(100), Wire(1000), Wire(100, 50)]
    return Design(candidates, schedules, stretch, wires[:1] if size == "quick" else wires)


class Benchmark:
    def __init__(self, design: Design, results: Results, methods: Sequence[str] | None) -> None:
        self.design, self.results, self.methods = design, results, methods

    def curve(self) -> None:
        """Whole runs. Their losses hold for any link."""
        waiting = self.design.candidates
        for steps in self.design.schedules:
            self._run("curve", CURVES_WIRE, [replace(run, steps=steps) for run in waiting])
            tried = [run for run in waiting if any(self.results.select("curve", like=run))]
            waiting = [run for run in tried if self.results.crossing(self.results.best_curve(run))[0] == inf]

    def stretch(self) -> None:
        runs = [self.design.stretch, *map(self.design.stretch_like, self.design.candidates)]
        for wire in self.design.wires:
            self._run("stretch", wire, runs)

    def _run(self, stage: Stage, wire: Wire, runs: Sequence[Run]) -> None:
        done = [entry.run for entry in self.results.select(stage, wire if stage == "stretch" else None)]
        runs = [run for run in runs if run not in done and run.method in (self.methods or [run.method])]
        if not runs:
            return
        print(f"{stage}, {wire}: {len(runs)} runs to go", flush=True)
        with two_hosts(wire) as hosts:
            for number, (run, record) in enumerate(zip(runs, measure(hosts, runs), strict=True), 1):
                entry = Entry(stage, wire, run, record)
                self.results.add(entry)
                loss = f", loss {record['curve'][-1][2]:.4f}" if record["curve"] else ""
                pace = f"{run.steps} steps of {1000 * record['step_seconds']:.0f} ms"
                busy = ". The machine was busy: delete its line, and run it again" * entry.was_disturbed
                print(f"  {number}/{len(runs)} {label_of(run)}: {pace}{loss}{busy}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file to add to; wall_clock_report.py reads it")
    parser.add_argument("--stages", nargs="+", choices=get_args(Stage), default=get_args(Stage))
    methods = ["no_exchange", *dict.fromkeys(run.method for run in design("quick").candidates)]
    parser.add_argument("--methods", nargs="+", choices=methods, help="leave the others for later")
    parser.add_argument("--batch", choices=["large", "tiny"], default="large", help="16 or 4 sequences on each host")
    parser.add_argument("--brief", action="store_true", help="only the defaults and their peers, on two links")
    parser.add_argument("--quick", action="store_true", help="a tiny model and one link, to see that it all runs")
    args = parser.parse_args()
    plan, results = design("quick" if args.quick else args.batch), Results(args.results)
    if any((entry.run.width, entry.run.batch) != (plan.stretch.width, plan.stretch.batch) for entry in results.entries):
        parser.error(f"{args.results} holds runs of another model or batch. Name a new file.")
    benchmark = Benchmark(plan.brief() if args.brief else plan, results, args.methods)
    for stage in args.stages:
        getattr(benchmark, stage)()


if __name__ == "__main__":
    try:
        main()
    except Refused as error:
        sys.exit(str(error))
