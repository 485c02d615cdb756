"""The transformers ``Trainer`` writes over a checkpoint of the same step in place, and begins with the weights."""

from types import ModuleType
from typing import Any

from accelerate_plugin import checkpoints
from accelerate_plugin.patches import Original, trainer_checkpoint_folder, wrap
from accelerate_plugin.session import job_of


def extend_saves(module: ModuleType) -> None:
    wrap(module.Trainer, save_checkpoint=_save_checkpoint)


def _save_checkpoint(original: Original, trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
    job = job_of(trainer.accelerator)
    if job is None:
        original(trainer, model, trial, *args, **kwargs)
        return

    def write() -> None:
        if trainer.args.should_save:
            checkpoints.mark_as_being_replaced(trainer_checkpoint_folder(trainer, trial))
        original(trainer, model, trial, *args, **kwargs)

    while not job.try_save(write):
        pass
