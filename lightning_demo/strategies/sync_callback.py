"""The callback that runs before all others. A strategy's own hooks come after the user's, which is too late."""

from typing import Any, cast

from torch.optim.swa_utils import AveragedModel
from typing_extensions import override

from lightning_demo.distributed import context
from lightning_demo.job.job import Job
from lightning_demo.lightning_patches import Callback, pl
from lightning_demo.strategies.elastic import TrainerLoop


class SyncCallback(Callback):
    def __init__(self) -> None:
        self.is_in_step = False
        self._loop: TrainerLoop | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"is_in_step": False, "_loop": None}

    def end(self) -> None:
        if self._loop is not None:
            self._loop.end()
        self.is_in_step, self._loop = False, None

    @override
    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        job = _job(trainer)
        # Under manual optimization, another forward pass may follow a step at once.
        job.shows_agreed_after_step = pl_module.automatic_optimization
        if _runs_whole_epochs(trainer):
            count = {"the number of batches": trainer.num_training_batches}
            differences = job.topology.world.differences(count)
            if differences:
                raise RuntimeError(
                    f"The ranks' epochs would not end together: {differences}. Give every rank the same number, or"
                    " set limit_train_batches to the smallest."
                )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for held in vars(callback).values():
                if isinstance(held, AveragedModel | type(pl_module)) and held is not pl_module:
                    job.buffers.share(held)
        if job.takes_local_steps and pl_module.automatic_optimization and trainer.estimated_stepping_batches > 0:
            job.expect_steps(trainer.estimated_stepping_batches)
        if job.membership is not None:
            self._loop = TrainerLoop(trainer, job.membership)
            self._loop.begin()

    @override
    def on_train_batch_start(self, trainer: "pl.Trainer", pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._loop is not None:
            self._loop.pass_point(batch_idx)

    @override
    def on_train_batch_end(self, trainer: "pl.Trainer", *_: Any, **__: Any) -> None:
        self.is_in_step = False
        _job(trainer).show_agreed_weights()

    @override
    def on_validation_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            _job(trainer).swap_in_average("validation")

    @override
    def on_train_epoch_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if _runs_whole_epochs(trainer):
            _job(trainer).require("the end of its epoch")
        if _job(trainer).takes_local_steps:
            _job(trainer).swap_in_average()

    @override
    def on_train_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        _job(trainer).finish("the end of training")

    @override
    def on_exception(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", exception: BaseException) -> None:
        stops, ours = cast(Any, trainer.strategy)._stops, context.current()
        if stops is not None and not stops.is_exiting and ours is not None:
            ours.watchdog.report(exception)


def _job(trainer: "pl.Trainer") -> Job:
    job: Job = cast(Any, trainer.strategy)._job
    return job


def _runs_whole_epochs(trainer: "pl.Trainer") -> bool:
    """With a step limit, the ranks' steps pair up even if their epochs do not, as under DDP."""
    return trainer.max_steps < 0
