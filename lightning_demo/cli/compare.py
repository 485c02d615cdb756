"""``lightning-demo compare``: the user's own command under DDP, under a method, and under DDP on another seed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from lightning_demo.cli.comparison import Comparison, Record
from lightning_demo.cli.quantities import BadInput
from lightning_demo.options.job import METHODS, SWITCH_VARIABLE, split_options
from lightning_demo.options.trial import TRIAL_VARIABLE, Trial

_LEAST_STEPS = 10
_POLL_SECONDS, _SECONDS_FOR_THE_LAST_RANK = 0.2, 3
_OTHER_SEED = 0x5EED
_LOG_LINES_SHOWN = 25
_MISSING_FILE_ADVICE = " If it did not find a file that it had just written, pass that folder as --writable."
# Trackers that would send a run to a server.
_OFFLINE = {"WANDB_MODE": "disabled", "COMET_MODE": "offline", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"}


class _Failed(Exception):
    pass


def compare(args: Namespace) -> int:
    command = args.launch[1:] if args.launch[:1] == ["--"] else args.launch
    if not command:
        raise BadInput("Give your launch command after --, as in: lightning-demo compare -- python train.py")
    if args.steps < _LEAST_STEPS:
        raise BadInput(f"--steps must be {_LEAST_STEPS} or more.")
    options = _options(args.option, args.method)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the script is stopped too
    output, writable = _new_folder(Path(args.output)), [os.path.abspath(each) for each in args.writable]
    runs: list[list[list[Record]]] = []
    # The method goes first, as it is the most likely to be refused.
    for title, log, method, offset in (
        ("lightning-demo", "method", args.method, 0),
        ("DDP", "ddp", "ddp", 0),
        ("DDP, another seed", "ddp_other_seed", "ddp", _OTHER_SEED),
    ):
        with tempfile.TemporaryDirectory(prefix="compare", ignore_cleanup_errors=True) as folder:
            trial = Trial(folder, args.steps, method, options, offset, writable)
            try:
                runs.append(_run(command, trial, f"[{len(runs) + 1}/3] {title}", output / f"{log}.log"))
            except _Failed as error:
                lines = (output / f"{log}.log").read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
                advice = _MISSING_FILE_ADVICE * any("No such file" in line for line in lines)
                print(*lines, f"\n{error} Its output is in {output / log}.log.{advice}", sep="\n", file=sys.stderr)
                return 1
    comparison = Comparison(command, *runs)
    (output / "compare.json").write_text(json.dumps(comparison.as_json(), indent=2) + "\n", encoding="utf-8")
    (output / "compare.html").write_text(comparison.as_html(), encoding="utf-8", errors="replace")
    print(f"\n{comparison.as_text()}\n\nThe curves are in {output / 'compare.html'}.")
    return 0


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


def _run(command: Sequence[str], trial: Trial, title: str, log: Path) -> list[list[Record]]:
    """Each rank's records."""
    Path(trial.folder, "tmp").mkdir()
    environment = os.environ | _OFFLINE | {TRIAL_VARIABLE: json.dumps(vars(trial)), "TMPDIR": f"{trial.folder}/tmp"}
    environment |= {"MLFLOW_TRACKING_URI": f"sqlite:///{trial.folder}/mlflow.db"}
    # Under DDP too, since it also has Accelerate connect processes on CPUs. The plugin then does nothing.
    if environment.get(SWITCH_VARIABLE, "").strip().lower() in ("", "ddp"):
        environment[SWITCH_VARIABLE] = "demo"
    with log.open("wb") as file:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
        except OSError as error:
            raise _Failed(f"{command[0]} could not be started: {error}.") from None
    try:
        ranks = _follow(process, trial, title)
    finally:
        _stop(process, Path(trial.folder))
    if (steps := max(map(len, ranks), default=0)) < trial.steps and (process.returncode or steps < _LEAST_STEPS):
        advice = "" if process.returncode else " It must train with Lightning or Accelerate, in this environment."
        raise _Failed(f"The command ended with status {process.returncode} after {steps} optimizer steps.{advice}")
    return ranks


def _follow(process: "subprocess.Popen[bytes]", trial: Trial, title: str) -> list[list[Record]]:
    records, began, shown, deadline = _Records(Path(trial.folder)), time.monotonic(), -1, None
    while True:
        has_ended, ranks = process.poll() is not None, records.read()
        steps = max(map(len, ranks), default=0)
        if steps:
            _check(ranks[0][-1], trial)
        # A terminal shows each step on one line, and a file gets a line for each tenth.
        if (mark := steps if sys.stderr.isatty() else 10 * steps // trial.steps) != shown:
            loss, shown = f", loss {ranks[0][-1]['loss']:.4g}" if steps else "", mark
            line = f"{title}: step {steps} of {trial.steps}{loss}, {time.monotonic() - began:.0f} s"
            print(
                f"\r{line}\x1b[K" if sys.stderr.isatty() else line,
                end="\n" * (not sys.stderr.isatty()),
                file=sys.stderr,
                flush=True,
            )
        if steps == trial.steps:  # a rank whose loss scaler skipped a step never gets there
            deadline = deadline or time.monotonic() + _SECONDS_FOR_THE_LAST_RANK
        if has_ended or (deadline and (min(map(len, ranks)) == steps or time.monotonic() > deadline)):
            print(end="\n" * sys.stderr.isatty(), file=sys.stderr)
            return ranks
        time.sleep(_POLL_SECONDS)


def _check(record: Record, trial: Trial) -> None:
    if record["ranks"] < 2:
        raise _Failed(
            "The command trains in one process, and each worker needs its own. Launch it on 2 or more devices."
        )
    if "method" in record and trial.is_ddp:
        raise _Failed("The script builds one of our optimizers itself, so it cannot run under DDP. Use torch's.")
    if "method" not in record and not trial.is_ddp:
        raise _Failed("The script's optimizer goes through neither Lightning nor accelerator.prepare().")


class _Records:
    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, dict[Path, tuple[int, list[Record]]]()

    def read(self) -> list[list[Record]]:
        for path in self._folder.glob("*.jsonl"):
            offset, records = self._read.get(path, (0, []))
            with path.open("rb") as file:
                file.seek(offset)
                lines = [line for line in file if line.endswith(b"\n")]
            records += map(json.loads, lines)
            self._read[path] = offset + sum(map(len, lines)), records
        return [records for _, (_, records) in sorted(self._read.items()) if records]


def _stop(process: "subprocess.Popen[bytes]", folder: Path) -> None:
    """torchrun starts each rank in a session of its own, and passes SIGTERM on to those that have yet to step."""
    if process.poll() is None:
        process.terminate()
        for path in folder.glob("*.jsonl"):
            with suppress(ProcessLookupError):
                os.kill(int(path.stem), signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_FOR_THE_LAST_RANK)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
