"""Lightning under ``min_workers``: who writes, and a Trainer's loop as one that workers can join."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_demo import lightning_patches
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.membership import data
from lightning_demo.membership.membership import Membership


class Leadership:
    """Has ``rank_zero_only`` mean the leader. ``loggers`` are those that it will then write to."""

    def __init__(self, world: ElasticWorld) -> None:
        self._world, self._has_led = world, world.is_leader
        self.loggers: list[Any] = []
        world.on_new_leader = self._follow
        self._follow()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it means nothing in another process

    def _follow(self) -> None:
        world = self._world
        if world.is_leader and not self._has_led:
            self._has_led = True
            self._set_aside_csv_files()
        rank_zero_only.rank = 0 if world.is_leader else world.place.rank or world.place.size  # type: ignore[attr-defined]

    def _set_aside_csv_files(self) -> None:
        """A ``CSVLogger`` begins by deleting the file that the last leader has written."""
        for logger in self.loggers:
            if any(cls.__name__ == "CSVLogger" for cls in type(logger).__mro__):
                with suppress(OSError):
                    path = Path(logger.log_dir, "metrics.csv")
                    path.rename(path.with_stem(time.strftime("metrics-until-%Y%m%d-%H%M%S")))


class TrainerLoop:
    """Its points are at the start of each training batch."""

    def __init__(self, trainer: Any, membership: Membership) -> None:
        self._trainer, self._membership = trainer, membership
        self._patches = lightning_patches.TrainerPatches(trainer)
        membership.save_last, membership.before_admission = self._save_last, self._flush_loggers
        self.position: Sequence[int] = (0, 0)  # the epoch and its batch
        self._reader: data.Reader | None = None

    def begin(self) -> None:
        """As training starts."""
        if self._membership.world.is_joining:
            state = self._membership.get_admitted(self)
            self._patches.start_at(state["progress"], partial(self._go_to_batch, *state["position"]))

    def end(self) -> None:
        self._patches.remove()

    def pass_point(self, batch: int) -> None:
        self.position = self._trainer.current_epoch, batch
        self._membership.pass_point(self)

    def read_up_to(self, position: Sequence[int]) -> None:
        """Only in the first epoch, as a later one's data may depend on the hooks at its start."""
        epoch, batch = position
        if epoch == 0 and not data.can_skip(self._trainer.train_dataloader):
            self._reader = self._reader or data.Reader(lightning_patches.training_fetcher(self._trainer))
            self._reader.read_up_to(batch)

    def describe(self) -> dict[str, Any]:
        trainer = self._trainer
        limits = {name: getattr(trainer, name) for name in ("max_epochs", "max_steps", "val_check_interval")}
        if trainer.max_steps < 0:  # or the ranks' epochs need not end together
            limits["the number of batches"] = trainer.num_training_batches
        return {"the LightningModule": type(trainer.lightning_module).__name__, **limits}

    def state_dict(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        of_module = self._checkpoint_for_hooks()
        module.on_save_checkpoint(of_module)
        return {
            "position": self.position,
            "progress": lightning_patches.progress_before_batch(trainer),
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "saves": [lightning_patches.memory_of_saves(each) for each in trainer.checkpoint_callbacks],
            "metrics": dict(trainer.callback_metrics),
            "module": {name: value for name, value in of_module.items() if name != "state_dict"},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(saved)
        for callback, memory in zip(trainer.checkpoint_callbacks, state["saves"], strict=True):
            vars(callback).update(memory)
        for callback in trainer.callbacks:
            if state["callbacks"].get(callback.state_key):
                callback.load_state_dict(state["callbacks"][callback.state_key])
        trainer.callback_metrics.update(state["metrics"])
        trainer.lightning_module.on_load_checkpoint(self._checkpoint_for_hooks() | state["module"])

    def _go_to_batch(self, epoch: int, batch: int) -> None:
        loader, fetcher = self._trainer.train_dataloader, lightning_patches.training_fetcher(self._trainer)
        if data.can_skip(loader):
            fetcher.combined_loader.reset()  # or persistent workers would keep their sampler
            with data.skipping(loader, batch):
                iter(fetcher)
        else:
            (self._reader if self._reader and epoch == 0 else data.Reader(fetcher)).read_up_to(batch)

    def _checkpoint_for_hooks(self) -> dict[str, Any]:
        trainer = self._trainer
        weights = trainer.lightning_module.state_dict()
        return {"epoch": trainer.current_epoch, "global_step": trainer.global_step, "state_dict": weights}

    def _flush_loggers(self) -> None:
        """The worker that joins may be the next to write."""
        for logger in self._trainer.loggers:
            logger.save()

    def _save_last(self, name: str, is_apart: bool) -> Path | str:
        """``ckpt_path="last"`` finds it, unless other workers may have gone further."""
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        path = f"{folder}/{'' if is_apart else 'last-'}{name}.ckpt"
        with lightning_patches.as_before_batch(trainer):
            trainer.save_checkpoint(path)
        return path
