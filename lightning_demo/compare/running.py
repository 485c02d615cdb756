"""Running the user's command for one trial, from outside its processes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from lightning_demo.compare.runs import Run
from lightning_demo.compare.sandbox.base import Sandbox
from lightning_demo.compare.sandbox.choice import scratch_folder
from lightning_demo.options.job import SWITCH_VARIABLE
from lightning_demo.options.trial import TRIAL_VARIABLE, Trial

_POLL_SECONDS, _SECONDS_FOR_THE_LAST_RANK, _SECONDS_BETWEEN_LINES = 0.1, 60, 60
# Trackers that would send a run to a server.
_OFFLINE = {"WANDB_MODE": "disabled", "COMET_MODE": "offline", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"}
# In a cluster's shell, these would have the command wait for ranks that nobody starts.
_PLACE_IN_A_CLUSTER = "RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE SLURM_NTASKS SLURM_STEP_NUM_TASKS"


class RunFailed(Exception):
    pass


def run_trial(
    command: Sequence[str], trial: Trial, sandbox: type[Sandbox], writable: Sequence[Path], title: str, log: Path
) -> Run:
    """It returns once the model has been scored, or the command has ended well."""
    folder = Path(trial.folder)
    with scratch_folder() as scratch, log.open("wb") as file:
        if not any(map(scratch.is_relative_to, writable)):
            guarded = scratch.with_name("guarded")
            guarded.touch()
            trial = replace(trial, guarded_file=str(guarded))
        try:
            process = sandbox(scratch, [*writable, folder.parent, log.resolve()]).start(
                command, _environment(trial), file
            )
        except OSError as error:
            raise RunFailed(f"{command[0]} could not be started: {error}.") from None
        try:
            return _follow(process, trial, title)
        finally:
            _stop(process, trial)


def _environment(trial: Trial) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _PLACE_IN_A_CLUSTER.split()}
    environment |= _OFFLINE | trial.as_environment()
    environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{trial.folder}/mlflow.db"
    # Under DDP too, since it also has Accelerate connect processes on CPUs. The plugin then does nothing.
    if environment.get(SWITCH_VARIABLE, "").strip().lower() in ("", "ddp"):
        environment[SWITCH_VARIABLE] = "demo"
    return environment


def _follow(process: "subprocess.Popen[bytes]", trial: Trial, title: str) -> Run:
    run, progress, deadline = Run(trial.steps), _Progress(title, trial.steps), None
    try:
        while True:
            status = process.poll()
            run.read(Path(trial.folder))
            progress.show(run)
            if run.ranks:
                _check(run, trial)
            if run.is_complete or status == 0:
                return run
            if status is not None:
                raise RunFailed(f"The command ended with status {status} after {run.steps_taken} optimizer steps.")
            if run.has_a_rank_finished:  # a rank whose script skipped a step would wait for it for ever
                deadline = deadline or time.monotonic() + _SECONDS_FOR_THE_LAST_RANK
                if time.monotonic() > deadline:
                    return run
            time.sleep(_POLL_SECONDS)
    finally:
        progress.end()


def _check(run: Run, trial: Trial) -> None:
    laid_out, update = Trial(**run.facts["trial"]), next(iter(run.updates), None)
    if (trial.nodes or trial.per_node) and run.facts["ranks"] != laid_out.processes:
        raise RunFailed(
            f"The command started {run.facts['ranks']} processes in a way that --workers cannot change. Start the"
            " script with torchrun or accelerate launch, or let Lightning start the processes."
        )
    if run.facts["ranks"] < 2 or (update is not None and update.get("workers") == 1):
        raise RunFailed("The command trains with a single worker. Pass --workers with the number of your job's nodes.")
    if run.facts["accumulation"] != laid_out.accumulation:
        raise RunFailed(
            "--accumulate needs a Trainer of Lightning or transformers, as only those take the steps themselves. Leave"
            " it out. Or pass --per-node 1, and have the script take a whole node's batch in each step."
        )
    if update is not None and "method" in update and trial.is_ddp:
        raise RunFailed("The script builds one of our optimizers itself, so it cannot run under DDP. Use torch's.")
    if update is not None and "method" not in update and not trial.is_ddp:
        raise RunFailed(
            "The method did not take over the script's optimizer. It must belong to a model that goes through"
            " Lightning, accelerator.prepare() or DistributedDataParallel."
        )


class _Progress:
    """A terminal shows each step on one line. A file gets a line for each tenth, and for each minute."""

    def __init__(self, title: str, steps: int) -> None:
        self._title, self._steps, self._began = title, steps, time.monotonic()
        self._shown: tuple[int, int] | None = None

    def show(self, run: Run) -> None:
        seconds, steps = int(time.monotonic() - self._began), run.steps
        is_terminal = sys.stderr.isatty()
        mark = (steps, seconds) if is_terminal else (10 * steps // self._steps, seconds // _SECONDS_BETWEEN_LINES)
        if mark != self._shown:
            self._shown = mark
            loss = f", loss {run.ranks[0].steps[steps - 1]['loss']:.4g}" if steps else ""
            line = f"{self._title}: step {steps} of {self._steps}{loss}, {seconds} s"
            print(f"\r{line}\x1b[K" if is_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        print(end="\n" * sys.stderr.isatty(), file=sys.stderr)


def _stop(process: "subprocess.Popen[bytes]", trial: Trial) -> None:
    """End the command and all that it started, and wait, as the next run needs their memory and their ports."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    while left := _processes_of(trial):
        for each in left:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        time.sleep(_POLL_SECONDS)


def _processes_of(trial: Trial) -> list[psutil.Process]:
    """They have inherited the name of its folder, even those in a session of their own, as torchrun's ranks are."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if json.dumps(trial.folder) in process.environ().get(TRIAL_VARIABLE, ""):
                found.append(process)
    return found
