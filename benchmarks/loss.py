"""Run what is missing from the tables of docs/measurements.md, and redraw them.

Every finished run is a line of the results file, so it can be stopped and started again. Delete a line to repeat its
run. A result does not follow a change of the defaults or of the code.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from losses import papers, studies
from losses.runs import Results, Run
from losses.tables import Cells, markdown, redrawn

HERE = Path(__file__).parent
PAGES = [HERE.parent / "docs" / "measurements.md"]
BY_DEFAULT = [table.__name__ for table in (*studies.TABLES, *papers.TABLES)]
TABLES = {table.__name__: table for page in (studies, papers) for table in (*page.TABLES, *page.ON_REQUEST)}


def shrunk(run: Run) -> Run:
    steps = 32 if run.keywords.get("diagnostics") else 4  # they are taken at an averaging
    return run.but(task="shakespeare", steps=steps, workers=2, batch=2, width=32, layers=1, lr=0.01, seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", metavar="table", help=f"Of {', '.join(TABLES)}. By default, {', '.join(BY_DEFAULT)}."
    )
    parser.add_argument("--device", default="cpu", help="With cuda, the default is the table of the large model.")
    parser.add_argument("--only", choices=["real", "simulated", "draw"], help="Leave the other runs out.")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=HERE / "results" / "loss.jsonl")
    parser.add_argument("--quick", action="store_true", help="Tiny runs, by default of two tables. Nothing is kept.")
    args = parser.parse_args()
    if unknown := [name for name in args.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]!r}; choose from {', '.join(TABLES)}")
    names = args.tables or (["large"] if args.device != "cpu" else ["example", "tuning"] if args.quick else BY_DEFAULT)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "loss.jsonl" if args.quick else args.results

        def draw() -> tuple[dict[str, str], list[Run]]:
            results = Results(path, lambda run: (shrunk(run) if args.quick else run).on(args.device))
            tables = {name: markdown(TABLES[name](Cells(results))) for name in names}
            missing = [run for run in results.missing if args.only in (None, "real" if run.real else "simulated")]
            return tables, missing

        failed = _work(args, path, lambda: draw()[1])
        tables = draw()[0]
    for name, table in tables.items():
        print(f"\n{name}\n{table}")
        for page in () if args.quick else PAGES:
            page.write_text(redrawn(page.read_text(encoding="utf-8"), name, table), encoding="utf-8")
    if failed:
        sys.exit("These runs failed:\n" + "\n".join(map(str, failed)))


def _work(args: argparse.Namespace, path: Path, find_missing: Callable[[], list[Run]]) -> list[Run]:
    if not find_missing():
        return []
    from losses import jobs  # Lightning takes seconds to import

    return jobs.work(path, args.cores, find_missing)


if __name__ == "__main__":
    main()
