"""``lightning-demo compare``: the user's own command under DDP, under a method, and under DDP on another seed."""

import json
import re
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from lightning_demo.cli.comparison import Comparison
from lightning_demo.cli.quantities import BadInput
from lightning_demo.compare.running import RunFailed, run_trial
from lightning_demo.compare.runs import Run
from lightning_demo.compare.sandbox.base import Sandbox
from lightning_demo.compare.sandbox.choice import NoSandbox, choose_sandbox
from lightning_demo.options.job import METHODS, split_options
from lightning_demo.options.trial import FEWER_PROCESSES, HELD_STEPS, Trial

_LEAST_STEPS = 10
_LOG_LINES_SHOWN = 25
# Each run's title, the name of its log, and how its trial differs. The method is the most likely to be refused.
_RUNS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("lightning-demo", "method.log", {}),
    ("DDP", "ddp.log", {"method": "ddp"}),
    ("DDP, another seed", "ddp_other_seed.log", {"method": "ddp", "seed_offset": 0x5EED}),
)


def compare(args: Namespace) -> int:
    command = args.launch[1:] if args.launch[:1] == ["--"] else args.launch
    if not command:
        raise BadInput("Give your launch command after --, as in: lightning-demo compare -- python train.py")
    if args.steps < _LEAST_STEPS:
        raise BadInput(f"--steps must be {_LEAST_STEPS} or more.")
    if args.workers == 1:
        raise BadInput("--workers must be 2 or more, as a single worker exchanges nothing.")
    options, writable = _options(args.option, args.method), list(map(_writable_path, args.writable))
    try:
        sandbox = choose_sandbox(writable)
    except NoSandbox as error:
        print(error, file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the script is stopped too
    output = _new_folder(Path(args.output))
    print(sandbox.description, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="trials", ignore_cleanup_errors=True) as folder:
        layout = {"nodes": args.workers, "per_node": args.per_node, "accumulates": args.accumulate}
        trial = Trial(str(Path(folder).resolve()), args.steps, args.method, options, **layout)
        try:
            comparison = Comparison(command, *_run_all(command, trial, sandbox, writable, output))
        except RunFailed as error:
            print(error, file=sys.stderr)
            return 1
    (output / "compare.json").write_text(json.dumps(comparison.as_json(), indent=2) + "\n", encoding="utf-8")
    (output / "compare.html").write_text(comparison.as_html(), encoding="utf-8", errors="replace")
    print(f"\n{comparison.as_text()}\n\nThe curves are in {output / 'compare.html'}.")
    return 0


def _run_all(
    command: Sequence[str], trial: Trial, sandbox: type[Sandbox], writable: Sequence[Path], output: Path
) -> list[Run]:
    """Three runs of the same length. They start again with fewer steps if the script ends too soon."""
    runs: list[Run] = []
    while len(runs) < len(_RUNS):
        title, log, changes = _RUNS[len(runs)]
        own = replace(trial, folder=tempfile.mkdtemp(dir=trial.folder), **changes)
        try:
            run = run_trial(command, own, sandbox, writable, f"[{len(runs) + 1}/3] {title}", output / log)
            steps = _steps_to_judge(run)
        except RunFailed as error:
            raise RunFailed(_explained(error, output / log, sandbox)) from None
        if steps == run.steps and (steps == trial.steps or not runs):
            runs.append(run)
        else:
            print(f"The script ended after {run.steps_taken} steps, so all runs will take {steps}.", file=sys.stderr)
            runs.clear()
        trial = replace(trial, steps=steps)
    return runs


def _steps_to_judge(run: Run) -> int:
    """The most steps after which this script's model can be scored."""
    if not (run.ranks and run.updates):
        raise RunFailed(
            "The command ended with status 0 after 0 optimizer steps. It must train with Lightning, Accelerate or"
            " DistributedDataParallel, in this environment."
        )
    is_scored = run.recent_metrics() or run.held_losses()
    steps = run.steps if is_scored else run.steps_taken - HELD_STEPS
    if steps < _LEAST_STEPS:
        raise RunFailed(
            f"The command ended after {run.steps_taken} optimizer steps. It must take {_LEAST_STEPS} or more, and"
            f" another {HELD_STEPS} if it logs no validation metric."
        )
    return steps


def _explained(error: RunFailed, log: Path, sandbox: type[Sandbox]) -> str:
    output = log.read_text(errors="replace")
    advice = [
        sandbox.advice if re.search("Permission denied|Read-only file system|readonly database", output) else "",
        FEWER_PROCESSES if "out of memory" in output else "",
    ]
    summary = " ".join(filter(None, (f"{error} Its output is in {log}.", *advice)))
    return "\n".join([*output.splitlines()[-_LOG_LINES_SHOWN:], "", summary])


def _writable_path(text: str) -> Path:
    """A sandbox can only open what exists."""
    path = Path(text).expanduser().resolve()
    try:
        if not path.exists():
            path.mkdir(parents=True)
    except OSError as error:
        raise BadInput(f"--writable {text} does not exist, and cannot be made: {error}") from None
    return path


def _options(pairs: Sequence[str], method: str | None) -> dict[str, Any]:
    try:
        options = {name: _value(text) for name, text in (pair.split("=", 1) for pair in pairs)}
    except (ValueError, yaml.YAMLError):
        raise BadInput(f"--option takes NAME=VALUE, such as topk=32, got {' '.join(pairs)}") from None
    try:
        split_options(METHODS[method or "demo"], options)
    except (TypeError, ValueError) as error:
        raise BadInput(str(error) + " For MT-DAO's options, pass --method mtdao." * (method is None)) from None
    return options


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)  # YAML would take 1e-3 for a string
    return yaml.safe_load(text)


def _new_folder(wanted: Path) -> Path:
    for number in count(1):
        folder = wanted if number == 1 else Path(f"{wanted}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise BadInput(f"--output cannot be made: {error}") from None
    return folder
