"""A transformers ``Trainer`` that resumes on another number of processes keeps its number of steps.

It would work that number out anew from ``num_train_epochs``, and rebuild its scheduler with it.
"""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from accelerate_plugin.schedule import read_plan, write_plan
from lightning_demo.job import schedules

_plans: "WeakKeyDictionary[Any, dict[str, Any]]" = WeakKeyDictionary()


def save_plan(trainer: Any, folder: str) -> None:
    if trainer.args.should_save and trainer in _plans:
        write_plan(folder, _plans[trainer])


@contextmanager
def keeping_steps(trainer: Any, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> Iterator[None]:
    """Wrap ``train``, and pass its arguments."""
    from transformers import TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint

    args, folder = trainer.args, resume_from_checkpoint
    folder = get_last_checkpoint(args.output_dir) if folder is True else folder
    saved = read_plan(folder) if folder else {}
    max_steps, epochs = args.max_steps, args.num_train_epochs
    is_resized = "steps" in saved and (saved["world_size"] != args.world_size or saved["is_kept"])
    counts_epochs = max_steps <= 0
    is_kept = bool(is_resized and counts_epochs and saved["epochs"] and saved["samples"] == _samples(trainer))
    kept_steps = math.ceil(saved["steps"] * (epochs / saved["epochs"])) if is_kept else None

    class Record(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            plan = _plans[trainer] = {
                "world_size": args.world_size,
                "epochs": epochs if counts_epochs else None,
                "steps": kept_steps or trainer.state.max_steps,
                "samples": _samples(trainer),
                "is_kept": is_kept,
                "captured_counts": schedules.captured_counts([trainer.lr_scheduler]),
            }
            if not (folder and trainer.is_world_process_zero()):
                return
            if is_resized:
                _report(trainer, saved, plan)
            elif counts_epochs and "steps" not in saved:
                _warn_if_unplanned_steps_differ(trainer, _state_in(folder))

    if is_kept and _state_in(folder)["global_step"] >= kept_steps:
        args.num_train_epochs = 0  # the Trainer compares with max_steps only after it has taken a step
    elif is_kept:
        args.max_steps = kept_steps
    callback = Record()
    trainer.add_callback(callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)
        if is_kept:
            args.max_steps, args.num_train_epochs = max_steps, epochs


def _report(trainer: Any, before: dict[str, Any], now: dict[str, Any]) -> None:
    cause = f"The checkpoint comes from {before['world_size']} processes and this run has {now['world_size']}"
    if now["is_kept"]:
        print(
            f"To keep the schedule on {now['world_size']} processes, the run ends at step {now['steps']}, as"
            f" {now['epochs']:g} epochs would have when it began."
        )
    elif now["epochs"] and now["epochs"] == before["epochs"] and now["steps"] != before["steps"]:
        _warn_of_steps(f"{cause}, and the training data has changed too", before["steps"], now["steps"])
    has_same_end = trainer.state.max_steps == before["steps"]
    if has_same_end and schedules.were_rebuilt([trainer.lr_scheduler], before["captured_counts"]):
        warnings.warn(
            f"{cause}, and the script has built its scheduler differently, so the learning rates leave the saved"
            f" schedule. Build it for {now['steps']} steps, or let the Trainer build it.",
            stacklevel=2,
        )


def _warn_if_unplanned_steps_differ(trainer: Any, saved: dict[str, Any]) -> None:
    """A checkpoint of DDP or of an earlier release does not say whether the processes or the settings have changed."""
    state = trainer.state
    if saved["num_train_epochs"] == state.num_train_epochs and saved["max_steps"] != state.max_steps:
        cause = "An epoch has another number of steps than in the checkpoint, as on another number of processes"
        _warn_of_steps(cause, saved["max_steps"], state.max_steps)


def _warn_of_steps(cause: str, before: int, now: int) -> None:
    warnings.warn(
        f"{cause}. The run now ends at step {now} instead of {before}, and its learning rates change to match. To keep"
        f" the saved schedule, set max_steps={before}.",
        stacklevel=2,
    )


def _state_in(folder: str) -> dict[str, Any]:
    state: dict[str, Any] = json.loads(Path(folder, "trainer_state.json").read_text())
    return state


def _samples(trainer: Any) -> int | None:
    from transformers.trainer_utils import has_length

    return len(trainer.train_dataset) if has_length(trainer.train_dataset) else None
