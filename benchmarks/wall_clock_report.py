"""Tables and a picture from the results of wall_clock.py. docs/measurements.md shows the whole runs."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from math import inf
from pathlib import Path
from statistics import fmean

from hosts import Wire
from link_job import Run
from wall_clock_results import DEFAULT_PATH, FIXED_PERIOD, TOLERANCE, Entry, Results, label_of, name_of

from lightning_demo.cli import forecast, models
from lightning_demo.cli.explanation import title
from lightning_demo.cli.forecast import Cluster
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.units import show_bytes

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT

DDP = Run("ddp", 0)
# Colours that stay apart for colour-blind readers.
COLOURS = {
    "DeMo": "#0072B2",
    "DeMo, local_muon": "#E69F00",
    "MT-DAO": "#009E73",
    "MT-DAO, lean": "#56B4E9",
    "DDP": "#000000",
    "DDP, fp16 hook": "#888888",
    "PowerSGD": "#D55E00",
    "Post-local SGD": "#CC79A7",
}


def print_table(heading: str, columns: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{heading}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(map(str, row))} |".replace(" --- ", "---"))


def show(number: float, form: str) -> str:
    return "–" if number == inf else form.format(number)


def headline(results: Results) -> list[Entry]:
    """Each method's whole run with its best settings, soonest first."""
    runs = [results.best_curve(entry.run) for entry in results.select("curve")]
    in_order = sorted(runs, key=lambda entry: (results.crossing(entry)[1], entry.record["curve"][-1][2]))
    first = {name_of(entry.run): entry for entry in reversed(in_order)}
    return sorted((first[name] for name in COLOURS if name in first), key=in_order.index)


def pace(entry: Entry) -> str:
    return f"{step_ms(entry):.0f} ms" + "†" * entry.was_disturbed


def whole_runs(results: Results) -> None:
    ddp, rows = results.best_curve(DDP), []
    for entry in headline(results):
        seconds = results.crossing(entry)[1]
        sooner = show(seconds, "{:.1f} s"), f"{results.crossing(ddp)[1] / seconds:.1f}×" if seconds < inf else ""
        rows.append((label_of(entry.run), show_bytes(entry.record["step_bytes"]), pace(entry), *sooner))
    columns = ("Method", "Bytes a step", "Time a step", "Time to the target", "Sooner than DDP")
    print_table(str(ddp.wire), columns, rows)


def curves(results: Results) -> None:
    rows = []
    for first in {label_of(entry.run): entry for entry in reversed(results.entries) if entry.stage == "curve"}.values():
        best, loss = results.best_curve(first.run), first.record["curve"][-1][2]
        against = f"{loss:.4f} ({loss / results.ddp_loss - 1:+.1%})"
        rows.append((label_of(first.run), against, best.run.steps, show(results.crossing(best)[0], "{:.0f}")))
    columns = ("Method", "Loss on DDP's schedule", "Schedule used", "Steps to the target")
    print_table("Losses", columns, sorted(rows, key=lambda row: float(row[3].replace("–", "inf"))))


def links(results: Results, wires: Sequence[Wire]) -> None:
    fastest = [results.fastest(wire) for wire in wires]

    def cell(entry: Entry) -> str:
        settings = label_of(entry.run).removeprefix(name_of(entry.run))
        return f"{show(results.seconds_to_target(entry), '{:.1f} s')} ({pace(entry)}{settings})"

    rows = ([name, *(cell(each[name]) for each in fastest)] for name in fastest[0])
    print_table("Time to the target (and a step), from the curves and the stretches", ["Method", *wires], rows)


def overlap(results: Results, wires: Sequence[Wire]) -> None:
    def cell(wire: Wire, name: str) -> str:
        plain, hidden = (results.fastest(wire)[each] for each in (name, f"{name}, overlap"))
        waits = " → ".join(f"{1000 * each.record['step_wait_seconds']:.1f}" for each in (plain, hidden))
        return f"{waits} ms | {step_ms(plain) / step_ms(hidden):.2f}×" + "†" * (
            plain.was_disturbed or hidden.was_disturbed
        )

    if not any("overlap" in entry.run.options for entry in results.select("stretch")):
        return
    columns = ["Link", "DeMo waits", "Its steps are faster by", "MT-DAO waits", "Its steps are faster by"]
    print_table("Overlap", columns, ([wire, cell(wire, "DeMo"), cell(wire, "MT-DAO")] for wire in wires))


def predictions(results: Results, wires: Sequence[Wire]) -> None:
    """`plan` is given the link as it was set up, and the time of a step with no exchange."""
    alone = list(results.select("stretch", like=Run("no_exchange", 0)))
    params = models.from_count(
        sum(param.numel() for param in GPT(alone[0].run.width, alone[0].run.layers).parameters())
    )
    rows: dict[str, list[str]] = {}
    step_time = fmean(entry.record["step_seconds"] for entry in alone)
    for wire in wires:
        cluster = Cluster(2, 1, wire.megabits * 1e6, wire.round_trip_ms / 1000, step_time, "cpu")
        demo = forecast.demo(params, cluster, DeMoOptions())
        mtdao = forecast.mtdao(params, cluster, MTDAOOptions(**FIXED_PERIOD))
        for each in (forecast.ddp(params, cluster), *demo, *mtdao):
            name = title(each) + ", fixed period" * (each.method == "mtdao")
            entry = results.fastest(wire).get(name)
            if entry is None:
                continue
            record = entry.record
            row = rows.setdefault(name, [name, f"{each.sent_bytes / record['step_bytes'] - 1:+.0%}"])
            row.append(f"{each.seconds / record['step_seconds'] - 1:+.0%}" + "†" * entry.was_disturbed)
    columns = ["Method", f"Bytes, {wires[0]}", *(f"Time, {wire}" for wire in wires)]
    print_table("The error of plan", columns, rows.values())


def step_ms(entry: Entry) -> float:
    return 1000 * entry.record["step_seconds"]


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.2, 3.8), layout="constrained")
    axes, target = figure.subplots(), (1 + TOLERANCE) * results.ddp_loss
    entries = headline(results)
    for entry in entries:
        _, seconds, losses = zip(*entry.record["curve"], strict=True)
        reached, colour = results.crossing(entry)[1], COLOURS[name_of(entry.run)]
        width = 2.4 if entry.run.method in ("demo", "mtdao") else 1.3
        label = f"{label_of(entry.run)}: {show(reached, '{:.0f} s')}"
        axes.plot(seconds, losses, color=colour, linewidth=width, label=label)
        axes.plot(reached, target, "o", color=colour, markersize=5)
    axes.axhline(target, color="#888888", linestyle=":", linewidth=1, zorder=0)
    axes.set(xlabel="Wall clock, seconds", ylabel="Validation loss", xlim=(0, None))
    axes.set_title(f"A small GPT on two CPU hosts, {entries[0].wire} apart", loc="left", fontsize=11)
    heading = f"Within {TOLERANCE:.0%} of DDP's final loss (dotted) after"
    axes.legend(title=heading, frameon=False, alignment="left", fontsize=9, title_fontsize=9, labelspacing=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=DEFAULT_PATH, help="default: the published ones")
    parser.add_argument("--picture", type=Path, help="a file to draw in; needs pip install '.[benchmarks]'")
    args = parser.parse_args()
    results = Results(args.results)
    if not any(results.select("stretch", like=DDP)):
        parser.error(f"{args.results} has no stretch of DDP. Let wall_clock.py finish first.")
    wires = list(dict.fromkeys(entry.wire for entry in results.select("stretch")))
    links(results, wires)
    whole_runs(results)
    curves(results)
    overlap(results, wires)
    predictions(results, wires)
    if args.picture:
        draw(results, args.picture)


if __name__ == "__main__":
    main()
