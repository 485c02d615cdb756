"""The transformers ``Trainer``, which trains through its ``Accelerator`` but saves and logs by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from accelerate_plugin import checkpoints, elastic, trainer_schedule
from accelerate_plugin.accelerator import extend_accelerator
from accelerate_plugin.patches import Original, wrap
from accelerate_plugin.session import Session, job_of, require_session, session_of
from lightning_demo.distributed.elastic.process_group import current_world, is_joining
from lightning_demo.options.trial import Trial
from lightning_demo.replicas import sharding


def extend_trainer(module: ModuleType) -> None:
    wrap(module.Trainer, save_optimizer_and_scheduler=_save, load_optimizer_and_scheduler=_load, save_model=_save_model)
    wrap(module.Trainer, move_model_to_device=_move, evaluate=_average_first, log=_log, train=_train)
    wrap(module.Trainer, load_from_checkpoint=_load_model, create_accelerator_and_postprocess=_keep_plugin)


def _keep_plugin(original: Original, trainer: Any) -> None:
    """``hyperparameter_search`` makes a new Accelerator for each trial."""
    if Trial.current() is not None:
        trainer.args.push_to_hub = False
    old = session_of(getattr(trainer, "accelerator", None))
    original(trainer)
    if old is not None and not old.is_from_environment:
        extend_accelerator(Session(trainer.accelerator, old.options, old.job_options))


def _save(original: Original, trainer: Any, output_dir: str) -> None:
    if job_of(trainer.accelerator) is None:
        original(trainer, output_dir)
        return
    save = checkpoints.FolderSave(trainer.accelerator, trainer.args.save_on_each_node)
    save.write_ours(output_dir)
    trainer_schedule.save_plan(trainer, output_dir)
    original(trainer, output_dir)
    save.complete(output_dir)


def _move(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    session = session_of(trainer.accelerator)
    if session is None or not session.shards:  # the whole model may not fit; prepare() moves its shards
        original(trainer, *args, **kwargs)


def _save_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not sharding.is_sharded(trainer.model):
        return _average_first(original, trainer, *args, **kwargs)
    job = job_of(trainer.accelerator)
    if job and job.holds_shards_alone():
        return original(trainer, *args, **kwargs)
    if job:
        job.swap_in_average("a call to save_model()")
    with sharding.whole_weights(trainer.model):
        return original(trainer, *args, **kwargs)


def _average_first(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    job = job_of(trainer.accelerator)
    if job:
        job.swap_in_average()
    return original(trainer, *args, **kwargs)


def _load_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if not is_joining():  # which gets its state from the job
        original(trainer, *args, **kwargs)


def _load(original: Original, trainer: Any, checkpoint: str | None) -> None:
    if is_joining():
        return
    if checkpoint is None or session_of(trainer.accelerator) is None:
        original(trainer, checkpoint)
        return
    if str(trainer.args.device) == "cpu:0":
        _teach_torch_numbered_cpus()
    with checkpoints.loading(trainer.accelerator, lambda: checkpoint):
        original(trainer, checkpoint)


@cache
def _teach_torch_numbered_cpus() -> None:
    """Older versions of Accelerate call the device "cpu:0", to which the Trainer then cannot load."""
    torch.serialization.register_package(997, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


def _log(original: Original, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
    session = session_of(trainer.accelerator)
    if session is not None:
        session.savings.add_logged(logs)
        if {"loss", "train_loss"} & logs.keys():
            logs.update(session.savings.figures())
    return original(trainer, logs, *args, **kwargs)


def _train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    session = session_of(trainer.accelerator)
    if session is None:
        return original(trainer, *args, **kwargs)
    with _averaging_at_epoch_ends(trainer), trainer_schedule.keeping_steps(trainer, *args, **kwargs):
        if current_world() is None:
            result = original(trainer, *args, **kwargs)
        else:
            loop = elastic.TrainerLoop(trainer, lambda: require_session(trainer.accelerator).job)
            result = loop.train(partial(original, trainer), *args, **kwargs)
    job = job_of(trainer.accelerator)
    if job:
        job.finish("the end of training")
        session.savings.collect(job.optimizers)
    session.report.show()
    return result


@contextmanager
def _averaging_at_epoch_ends(trainer: Any) -> Iterator[None]:
    """Ahead of the script's callbacks, which may export the model on one rank there or at the end of training."""
    from transformers import TrainerCallback

    class Average(TrainerCallback):
        def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
            job = job_of(trainer.accelerator)
            if job and job.takes_local_steps:
                job.swap_in_average()

    callback = Average()
    trainer.callback_handler.callbacks.insert(0, callback)
    try:
        yield
    finally:
        trainer.remove_callback(callback)
