"""A Trainer that resumes on another number of ranks keeps the number of steps in an epoch.

The last step, ``estimated_stepping_batches`` and all that goes by epochs follow from that number, so they stay too.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from typing_extensions import override

from lightning_demo import lightning_patches
from lightning_demo.job import schedules
from lightning_demo.lightning_patches import Callback, pl
from lightning_demo.strategies.resized_loader import ResizedLoader, resized

_KEY = "demo_schedule"  # not a callback's state, for which DDP would ask for the callback
_FIX = "Resume on as many ranks as before, or set max_steps and use schedulers whose interval is 'step'."


@dataclass
class _Plan:
    """The lists have an entry for each training loader. A length that is not known is None."""

    world_size: int
    accumulation: int
    limits: list[int | None]  # max_epochs and max_steps
    epoch_steps: int | None
    batches: list[int | None]  # in an epoch
    data_batches: list[int | None]  # in a pass over the data
    samples: list[int | None]
    captured_counts: list[int]

    def in_batches_of(self, accumulation: int, batches: int) -> int:
        """The number of batches that makes as many steps."""
        return batches if accumulation == self.accumulation else math.ceil(batches / self.accumulation) * accumulation

    def has_data_of(self, loader: Any, number: int, world_size: int) -> bool:
        """The same dataset, or one that the script has split among the ranks itself."""
        before, now, samples = self.data_batches[number], _length(loader), _samples(loader)
        if not before or not now:
            return False
        rounding = max(world_size, self.world_size)
        is_split = abs(now * world_size - before * self.world_size) < rounding
        return is_split or (samples is not None and samples == self.samples[number])


class KeepSchedule(Callback):
    def __init__(self) -> None:
        self._plan: _Plan | None = None
        self._accumulation = 1  # as the Trainer was given it, since a callback may change it from epoch to epoch
        self._loaders_seen = 0
        self._has_resumed = False
        self._unplanned: _Unplanned | None = None

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._accumulation, self._loaders_seen = trainer.accumulate_grad_batches, 0

    @override
    def on_save_checkpoint(self, trainer: "pl.Trainer", pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._plan is not None:
            checkpoint[_KEY] = asdict(self._plan)

    @override
    def on_load_checkpoint(self, trainer: "pl.Trainer", pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        self._plan, self._has_resumed = _Plan(**checkpoint[_KEY]) if _KEY in checkpoint else None, True
        self._unplanned = _Unplanned(checkpoint, progress) if self._plan is None else None
        if self._plan is None or not _is_resized(self._plan, trainer):
            return
        # The script's setup() may have asked for estimated_stepping_batches, which makes the loaders.
        lightning_patches.forget_training_loaders(trainer)
        self._loaders_seen = 0
        done = progress["current"]["ready"]
        shift = self._plan.in_batches_of(self._accumulation, done) - done
        progress["current"] = {name: count + shift for name, count in progress["current"].items()}
        if trainer.max_steps != -1:
            _close_finished_epoch(checkpoint["loops"]["fit_loop"]["epoch_progress"], progress)

    def with_planned_length(self, trainer: "pl.Trainer", loader: Any) -> Any:
        """Lightning passes its loaders through here, in the same order each time."""
        plan = self._plan
        if not trainer.training or plan is None or not plan.batches or not _is_resized(plan, trainer):
            return loader
        # Lightning puts what we return into the script's own CombinedLoader, so it may come back.
        loader = _unwrapped(loader)
        number = self._loaders_seen % len(plan.batches)
        self._loaders_seen += 1
        if not plan.has_data_of(loader, number, trainer.world_size):
            return loader
        batches = plan.in_batches_of(self._accumulation, plan.batches[number] or 0)
        limit = trainer.limit_train_batches
        if batches == len(loader) or (isinstance(limit, int) and limit <= min(batches, len(loader))):
            return loader
        return resized(loader, batches, lambda: trainer.current_epoch)

    @override
    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        before, now = self._plan, self._current_plan(trainer)
        if self._has_resumed and before is not None and _is_resized(before, trainer):
            _report(trainer, before, now)
        elif self._has_resumed and self._unplanned is not None and _goes_by_epochs(trainer):
            self._unplanned.warn_if_resized(trainer)
        self._plan, self._has_resumed = now, False

    @override
    def on_train_epoch_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            self._plan = self._current_plan(trainer)

    def _current_plan(self, trainer: "pl.Trainer") -> _Plan:
        loaders = pl.utilities.CombinedLoader(trainer.train_dataloader).flattened
        batches = trainer.num_training_batches
        return _Plan(
            world_size=trainer.world_size,
            accumulation=self._accumulation,
            limits=[trainer.max_epochs, trainer.max_steps],
            epoch_steps=math.ceil(batches / self._accumulation) if math.isfinite(batches) else None,
            batches=[_length(loader) for loader in loaders],
            data_batches=[_length(_unwrapped(loader)) for loader in loaders],
            samples=[_samples(loader) for loader in loaders],
            captured_counts=schedules.captured_counts(_schedulers_of(trainer)),
        )


class _Unplanned:
    """What a checkpoint of DDP or of an earlier release shows of its run."""

    def __init__(self, checkpoint: dict[str, Any], progress: dict[str, Any]) -> None:
        entries = [state["demo"] for state in checkpoint.get("optimizer_states", ()) if "demo" in state]
        self._world_size = entries[0].get("num_ranks") if entries else None
        self._epoch = checkpoint["epoch"]
        self._earlier_batches = progress["total"]["ready"] - progress["current"]["ready"]

    def warn_if_resized(self, trainer: "pl.Trainer") -> None:
        batches = trainer.num_training_batches
        if self._world_size not in (None, trainer.world_size):
            cause = f"The checkpoint comes from {self._world_size} ranks and this run has {trainer.world_size}"
        elif self._world_size is None and math.isfinite(batches) and not self._had_epochs_of(batches):
            cause = f"The checkpoint's epochs did not have this run's {batches} batches, as on another number of ranks"
        else:
            return
        rank_zero_warn(
            f"{cause}. It does not record its schedule, so the run may take more or fewer steps than its learning"
            f" rates were planned for. {_FIX}"
        )

    def _had_epochs_of(self, batches: float) -> bool:
        """A save after the end of fit() already has the next epoch's number."""
        return self._earlier_batches in (self._epoch * batches, (self._epoch - 1) * batches)


def _close_finished_epoch(epochs: dict[str, Any], batches: dict[str, Any]) -> None:
    """With max_steps, Lightning would go back into an epoch that has ended, and count that as another one."""
    if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
        for counts in (epochs["total"], epochs["current"]):
            counts["completed"] = counts["processed"]
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _report(trainer: "pl.Trainer", before: _Plan, now: _Plan) -> None:
    ranks = f"The checkpoint comes from {before.world_size} ranks and this run has {now.world_size}"
    if now.epoch_steps is None or now.epoch_steps != before.epoch_steps:
        if _goes_by_epochs(trainer):
            change = (
                "The training data has no length, so the schedule cannot be kept if that changes an epoch's steps"
                if now.epoch_steps is None
                else f"The training data or its limit has changed too, so an epoch now has {now.epoch_steps} steps"
            )
            rank_zero_warn(
                f"{ranks}. {change}. The run may take more or fewer steps than its learning rates were planned for."
                f" {_FIX}"
            )
    elif now.batches != now.data_batches:
        last = trainer.estimated_stepping_batches
        knows_end = trainer.lightning_module.automatic_optimization and math.isfinite(last)
        share = max((ours or 0) / (data or 1) for ours, data in zip(now.batches, now.data_batches, strict=True))
        rank_zero_info(
            f"To keep the schedule on {now.world_size} ranks, an epoch still has {now.epoch_steps} steps, which now"
            f" cover {share:.0%} of the data{f', and the run ends at step {last}' if knows_end else ''}."
        )
    if now.limits == before.limits and schedules.were_rebuilt(_schedulers_of(trainer), before.captured_counts):
        rank_zero_warn(
            f"{ranks}, and the script has built its LambdaLR differently, so the learning rates leave the saved"
            " schedule. Take the schedule's length from trainer.estimated_stepping_batches in configure_optimizers."
        )


def _is_resized(plan: _Plan, trainer: "pl.Trainer") -> bool:
    """By this restart, or by an earlier one."""
    return plan.world_size != trainer.world_size or plan.batches != plan.data_batches


def _goes_by_epochs(trainer: "pl.Trainer") -> bool:
    """Whether the learning rates or their end depend on the length of an epoch."""
    return any(trainer.max_epochs != -1 or config.interval == "epoch" for config in trainer.lr_scheduler_configs)


def _schedulers_of(trainer: "pl.Trainer") -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _unwrapped(loader: Any) -> Any:
    return loader.loader if isinstance(loader, ResizedLoader) else loader


def _samples(loader: Any) -> int | None:
    return _length(getattr(loader, "dataset", None))


def _length(items: Any) -> int | None:
    try:
        return len(items)
    except (TypeError, NotImplementedError):
        return None
