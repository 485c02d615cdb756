"""Draw the loss over DDP's against ``topk``, from the results that ``loss.py topk`` kept."""

import argparse
from pathlib import Path

from losses.runs import Results
from losses.studies import CURVES, TOPKS, runs_on_curve
from losses.tables import Cells
from matplotlib.figure import Figure

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results" / "loss.jsonl")
    parser.add_argument("--picture", type=Path, default=HERE.parent / "docs" / "topk.png")
    args = parser.parse_args()
    cells, figure = Cells(Results(args.results)), Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for study in CURVES:
        ddp, runs = runs_on_curve(cells, study)
        baseline, *losses = (cells.mean(run, 1, "loss") for run in (ddp, *runs))
        if None in (baseline, *losses):
            parser.error(f"{study.title} lacks some runs. Run python benchmarks/loss.py topk first.")
        gaps = [100 * (loss / baseline - 1) for loss in losses]
        axes.plot([*map(str, TOPKS), "Everything"], gaps, marker="o", label=study.title)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="topk, of the 4096 values in a tile", ylabel="Held-out loss over DDP's (%)")
    axes.legend(frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
