"""Accelerate and the transformers ``Trainer`` under ``min_workers``."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher

from accelerate_plugin import patches
from lightning_demo.distributed.elastic.process_group import current_world, is_joining, is_leader, making_elastic_groups
from lightning_demo.job.loop import LoopJob
from lightning_demo.membership.membership import Membership
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions


def making_groups(options: Options, job_options: JobOptions) -> AbstractContextManager[None]:
    """Wrap the making of Accelerate's state."""
    if job_options.min_workers is not None:
        patches.replace_main_process(_is_main)
    return making_elastic_groups(options, job_options)


def _is_main(as_usual: bool) -> bool:
    return as_usual if current_world() is None else is_leader()


def refuse_dispatcher(prepared: Any) -> None:
    if isinstance(prepared, DataLoaderDispatcher) and current_world() is not None:
        raise ValueError(
            "Under min_workers, each rank must load its own batches, but Accelerate would have rank 0 load them for"
            " all. Set dispatch_batches=False, in DataLoaderConfiguration or in the Trainer's accelerator_config."
        )


class AcceleratorState:
    """What ``save_state`` has besides the models and the optimizers, for a worker that joins."""

    def __init__(self, accelerator: Any, job: LoopJob) -> None:
        self._accelerator: Any = weakref.proxy(accelerator)
        job.carried.append(self)
        if job.membership is not None:
            job.membership.save_last = self._save_last

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        stateful, loaders = patches.prepared_besides(accelerator)
        return {
            "stateful": [each.state_dict() for each in stateful],
            "epochs": [getattr(each, "iteration", 0) for each in loaders],
            "step": accelerator.step,
            "saves": accelerator.project_configuration.iteration,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        accelerator = self._accelerator
        stateful, loaders = patches.prepared_besides(accelerator)
        for each, saved in zip(stateful, state["stateful"], strict=True):
            each.load_state_dict(saved)
        for loader, epoch in zip(loaders, state["epochs"], strict=False):
            loader.iteration = epoch
        accelerator.step, accelerator.project_configuration.iteration = state["step"], state["saves"]

    def _save_last(self, name: str, is_apart: bool) -> Any:
        project = self._accelerator.project_configuration
        project.automatic_checkpoint_naming &= not is_apart  # the job ends here
        return self._accelerator.save_state(str(Path(project.project_dir or ".", name)))


class _Admitted(Exception):
    """Ends a joining Trainer's first start, which only served to set up its model and its optimizer."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state = state


class TrainerLoop:
    """Its points are at the start of each step."""

    position = None

    def __init__(self, trainer: Any, job: Callable[[], LoopJob]) -> None:
        self._trainer, self._job = trainer, job
        self._has_reported = self._is_admitted = False

    def train(self, run: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A joining Trainer resumes from a folder that says only how far the job is. It gets the rest at its point."""
        trainer = self._trainer
        patches.replace_main_process(_is_main)
        with self._as_first_callback():
            if not is_joining():
                return run(resume_from_checkpoint, *args, **kwargs)
            try:
                return run(None, *args, **kwargs)
            except _Admitted as admitted:
                state, self._is_admitted = admitted.state, True
            trainer.args.ignore_data_skip = trainer.args.eval_on_start = False
            with TemporaryDirectory() as folder:
                replace(trainer.state, **state["state"]).save_to_json(str(Path(folder, "trainer_state.json")))
                return run(folder, *args, **kwargs)

    def read_up_to(self, position: None) -> None:
        """The Trainer skips the data itself, as when it resumes."""

    def describe(self) -> dict[str, Any]:
        names = ("max_steps", "num_train_epochs", "lr_scheduler_type", "eval_steps", "save_steps", "logging_steps")
        return {name: str(getattr(self._trainer.args, name)) for name in names}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        exportable = [each for each in trainer.callback_handler.callbacks if callable(getattr(each, "state", None))]
        own = ("is_local_process_zero", "is_world_process_zero")
        return {
            "state": {name: value for name, value in asdict(trainer.state).items() if name not in own},
            "scheduler": trainer.lr_scheduler.state_dict(),
            "callbacks": {type(each).__name__: each.state().get("attributes", {}) for each in exportable},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trainer.lr_scheduler.load_state_dict(state["scheduler"])
        for callback in self._trainer.callback_handler.callbacks:
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}))

    @property
    def _membership(self) -> Membership:
        membership = self._job().membership
        assert membership is not None
        return membership

    def _begin(self) -> None:
        trainer, membership, job = self._trainer, self._membership, self._job()
        membership.save_last = self._save_last
        # The Trainer then divides by the tokens of all ranks, which has counted each rank's share already.
        counts_tokens = getattr(trainer.args, "average_tokens_across_devices", False)
        membership.samples.is_on &= not (counts_tokens and getattr(trainer, "model_accepts_loss_kwargs", False))
        self._has_reported = trainer.state.is_world_process_zero
        if not job.models:  # in a second train(), which does not prepare a wrapped model again
            trainer.accelerator.prepare_model(trainer.model_wrapped)
        job.optimizers = job.optimizers or patches.prepared_optimizers(trainer.accelerator)
        if membership.world.is_joining and not self._is_admitted:
            raise _Admitted(membership.get_admitted(self))

    def _pass_point(self) -> None:
        self._membership.pass_point(self)
        self.follow_leader()

    def follow_leader(self) -> None:
        """The Trainer's own callbacks open their progress bar and their loggers only on the first rank."""
        trainer = self._trainer
        trainer.state.is_world_process_zero = is_leader()
        if trainer.state.is_world_process_zero and not self._has_reported:
            self._has_reported, handler = True, trainer.callback_handler
            for callback in handler.callbacks:
                if type(callback).__module__.startswith("transformers."):
                    callback.on_train_begin(trainer.args, trainer.state, trainer.control, model=handler.model)

    def _save_last(self, name: str, is_apart: bool) -> Path:
        trainer = self._trainer
        if is_apart:  # the job ends here
            trainer.args.output_dir = str(Path(trainer.args.output_dir, name))
        trainer.args.save_only_model = False
        return patches.save_trainer_checkpoint(trainer)

    @contextmanager
    def _as_first_callback(self) -> Iterator[None]:
        from transformers import TrainerCallback

        loop = self

        class Points(TrainerCallback):
            def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
                loop._begin()

            def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
                loop._pass_point()

            def on_log(self, *args: Any, **kwargs: Any) -> None:
                loop.follow_leader()

        callback = Points()
        self._trainer.callback_handler.callbacks.insert(0, callback)
        try:
            yield
        finally:
            self._trainer.remove_callback(callback)
