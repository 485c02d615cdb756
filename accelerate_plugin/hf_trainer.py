"""The transformers ``Trainer``, which trains through its ``Accelerator`` but saves and logs by itself."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from accelerate_plugin import private
from accelerate_plugin.checkpoints import loading_workers, save_workers
from accelerate_plugin.patching import wrap
from accelerate_plugin.session import session_of

Original = Callable[..., Any]


def extend_trainer(module: ModuleType) -> None:
    for name, around in (
        (private.TRAINER_SAVE, _save),
        (private.TRAINER_LOAD, _load),
        ("log", _log),
        ("train", _train),
    ):
        wrap(module.Trainer, name, around)


def _save(original: Original, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if session_of(trainer.accelerator) is not None:
        save_workers(trainer.accelerator, output_dir)


def _load(original: Original, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or session_of(trainer.accelerator) is None:
        original(trainer, checkpoint)
        return
    with loading_workers(trainer.accelerator, lambda: checkpoint):
        original(trainer, checkpoint)


def _log(original: Original, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    if (session := session_of(trainer.accelerator)) is not None and {"loss", "train_loss"} & logs.keys():
        logs.update(session.savings.figures())
    return original(trainer, logs, *args, **kwargs)


def _train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if (session := session_of(trainer.accelerator)) is not None:
        session.report.show()
    return result
