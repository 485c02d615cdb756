"""Tables and a picture from the results of wall_clock.py, which it can also put into the docs."""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from math import inf
from pathlib import Path
from statistics import fmean

from hosts import Wire
from link_job import Run
from wall_clock_results import DEFAULT_PATH, FIXED_PERIOD, LEAN, TOLERANCE, Entry, Results, label_of, name_of

from lightning_demo.cli import forecast, models
from lightning_demo.cli.explanation import title
from lightning_demo.cli.forecast import Cluster
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.units import show_bytes

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT

ROOT = Path(__file__).parents[1]
DDP, DEMO, MTDAO, ALONE = (Run(method, 0) for method in ("ddp", "demo", "mtdao", "no_exchange"))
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


def markdown(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (columns, ["---"] * len(columns), *rows))
    return "\n".join(lines).replace(" --- ", "---")


def print_table(heading: str, columns: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{heading}\n\n{markdown(columns, rows)}")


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


def sooner(results: Results, entry: Entry) -> float:
    """How many times sooner than DDP a whole run reached the target, or 0."""
    return results.crossing(results.best_curve(DDP))[1] / results.crossing(entry)[1]


def whole_runs(results: Results) -> str:
    rows = []
    for entry in headline(results):
        seconds = results.crossing(entry)[1]
        times = show(seconds, "{:.1f} s"), f"{sooner(results, entry):.1f}×" if seconds < inf else ""
        rows.append((label_of(entry.run), show_bytes(entry.record["step_bytes"]), pace(entry), *times))
    return markdown(("Method", "Bytes a step", "Time a step", "Time to the target", "Sooner than DDP"), rows)


def curves(results: Results) -> None:
    rows = []
    for first in {label_of(entry.run): entry for entry in reversed(results.entries) if entry.stage == "curve"}.values():
        best, loss = results.best_curve(first.run), first.record["curve"][-1][2]
        against = f"{loss:.4f} ({loss / results.ddp_loss - 1:+.1%})"
        rows.append((label_of(first.run), against, best.run.steps, show(results.crossing(best)[0], "{:.0f}")))
    columns = ("Method", "Loss on DDP's schedule", "Schedule used", "Steps to the target")
    print_table("Losses", columns, sorted(rows, key=lambda row: float(row[3].replace("–", "inf"))))


def links(results: Results, wires: Sequence[Wire]) -> str:
    fastest = [results.fastest(wire) for wire in wires]

    def cell(entry: Entry) -> str:
        settings = label_of(entry.run).removeprefix(name_of(entry.run))
        return f"{show(results.seconds_to_target(entry), '{:.1f} s')} ({pace(entry)}{settings})"

    names = sorted(fastest[0], key=lambda name: results.seconds_to_target(fastest[0][name]))
    return markdown(["Method", *wires], ([name, *(cell(each[name]) for each in fastest)] for name in names))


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
    alone = list(results.select("stretch", like=ALONE))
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
            if entry is None or entry.record.get("raised_topk"):  # the forecast is for the first topk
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


def section(results: Results, wires: Sequence[Wire]) -> str:
    """What docs/measurements.md shows between its two marks."""
    ddp, alone = results.best_curve(DDP), fmean(map(step_ms, results.select("stretch", like=ALONE)))
    notes = [f"Each host has one core of an {ddp.record['processor']}, on which a step alone takes {alone:.0f} ms."]
    if any(entry.run.options == LEAN for entry in results.entries):
        notes.append("The *lean* MT-DAO averages only the weights, in bf16.")
    if any(entry.was_disturbed for entry in results.entries):
        notes.append("A † marks a run during which the machine was busy.")
    notes.append(f"These are whole runs at {ddp.wire}.")
    other_links = (
        "Losses do not depend on the link. The next table therefore gives the time to the target from the same curves,"
        " at the time a step that was measured on each link, which is in brackets."
    )
    other_wires = [wire for wire in wires if wire != ddp.wire] or wires
    return "\n\n".join([wrap(" ".join(notes)), whole_runs(results), wrap(other_links), links(results, other_wires)])


def summary(results: Results) -> str:
    """The README's paragraph."""
    demo, mtdao = (sooner(results, results.best_curve(each)) for each in (DEMO, MTDAO))
    peers = [entry for entry in headline(results) if entry.run.method not in ("demo", "mtdao", "ddp")]
    return wrap(
        f"At {results.best_curve(DDP).wire}, DeMo [came within {TOLERANCE:.0%} of DDP's final loss]"
        f"(docs/measurements.md#on-a-slow-link) {demo:.1f} times sooner than DDP, and MT-DAO {mtdao:.1f} times sooner."
        f" The best of torch's own ways of sending less did so {sooner(results, peers[0]):.1f} times sooner."
    )


def wrap(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def publish(results: Results, wires: Sequence[Wire], root: Path) -> None:
    texts = {root / "docs/measurements.md": section(results, wires), root / "README.md": summary(results)}
    draw(results, root / "docs/wall_clock.png")
    for path, text in texts.items():
        before, _, after = re.split(r"(?s)(?<=<!-- wall clock -->\n)(.*?)(?=\n<!-- end -->)", path.read_text("utf-8"))
        path.write_text(before + text + after, "utf-8")
    (root / DEFAULT_PATH.relative_to(ROOT)).write_bytes(results.path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=DEFAULT_PATH, help="default: the published ones")
    parser.add_argument("--picture", type=Path, help="a file to draw in; needs pip install '.[benchmarks]'")
    parser.add_argument("--publish", action="store_true", help="replace the results in the docs and the README")
    args = parser.parse_args()
    results = Results(args.results)
    if not any(results.select("stretch", like=DDP)):
        parser.error(f"{args.results} has no stretch of DDP. Let wall_clock.py finish first.")
    wires = list(dict.fromkeys(entry.wire for entry in results.select("stretch")))
    print(f"\nTime to the target (and a step), from the curves and the stretches\n\n{links(results, wires)}")
    print(f"\n{results.best_curve(DDP).wire}\n\n{whole_runs(results)}")
    curves(results)
    overlap(results, wires)
    predictions(results, wires)
    if args.picture:
        draw(results, args.picture)
    if args.publish:
        publish(results, wires, ROOT)


if __name__ == "__main__":
    main()
