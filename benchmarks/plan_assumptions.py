"""What `lightning-demo plan` assumes of the loss, the topk and the period, worked out from the loss suite's results.

After measuring those anew, copy the output to lightning_demo/cli/assumptions.py.
"""

import json
from math import log
from pathlib import Path
from statistics import fmean, median, median_high
from typing import Any

RESULTS = Path(__file__).parent / "results" / "loss.jsonl"
Record = dict[str, Any]


def derive(path: Path = RESULTS) -> dict[str, Any]:
    lines = map(json.loads, path.read_text().splitlines())
    records = [{**each["run"], **each} for each in lines if not (each["run"]["real"] or each["run"]["seed"])]

    def select(among: list[Record] = records, **fields: Any) -> list[Record]:
        return [each for each in among if all(each[name] == value for name, value in fields.items())]

    def over(record: Record, method: str) -> float:
        """Its loss over that of a method's defaults on the same job, on as many workers if that was run."""
        job = {name: record[name] for name in ("task", "optimizer", "lr", "steps", "split", "width")}
        others = select(method=method, options={}, **job)
        return record["loss"] / (select(others, workers=record["workers"]) or others)[0]["loss"] - 1

    def median_over(method: str, among: list[Record]) -> float:
        return round(median(over(each, method) for each in among), 3)

    def mean_shortfall(among: list[Record]) -> float:
        """A lower loss on one task does not make up for a higher one on another."""
        return round(fmean(max(over(each, "ddp"), 0) for each in among), 3)

    transformer = select(task="transformer", optimizer="adamw", width=64)
    short, long = (min(each["loss"] for each in select(transformer, method="ddp", steps=n)) for n in (500, 2000))
    defaults = {method: select(method=method, options={}) for method in ("demo", "mtdao")}
    return {
        "STEPS_FOR_LOSS": round(log(2000 / 500) / log(short / long), 1),
        "LOSS_OVER_DDP": {method: mean_shortfall(select(runs, workers=16)) for method, runs in defaults.items()},
        "LOSS_OF_OVERLAP": median_over("demo", select(method="demo", options={"overlap": True})),
        "LOSS_OF_HALVING_TOPK": round(median_over("demo", select(transformer, options={"topk": 16})) / 2, 3),
        "GAIN_OF_TOPK": {k: -median_over("demo", select(method="demo", options={"topk": k})) for k in (256, 1024)},
        "USUAL_TOPK": median_high(each["demo/topk"] for each in defaults["demo"]),
        "USUAL_PERIOD": int(fmean(each["mtdao/period"] for each in defaults["mtdao"])),
    }


if __name__ == "__main__":
    for name, value in derive().items():
        print(f"{name} = {value}")
