"""The callback by which a trial follows a Lightning ``Trainer``'s validations."""

from collections.abc import Callable
from typing import Any

from typing_extensions import override

from lightning_demo.compare import nodes, patches
from lightning_demo.compare.recording import recorder
from lightning_demo.lightning_patches import Callback


class FinalValidation(Callback):
    """It records each validation, and has one follow the trial's last step."""

    def __init__(self) -> None:
        self._before: dict[str, Any] = {}
        self._restore_schedule: Callable[[], None] | None = None

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.automatic_optimization:
            recorder().accumulation = nodes.current_trial().accumulation

    @override
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._restore_schedule is not None:
            self._restore_schedule()
        elif recorder().is_at_last_step:
            self._restore_schedule = patches.validate_after_this_batch(trainer)

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.callback_metrics)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        logged = {
            name: value for name, value in trainer.callback_metrics.items() if value is not self._before.get(name)
        }
        self._before = {}
        watchers = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
        if not trainer.sanity_checking:
            recorder().after_validation(logged, {each.monitor: each.mode for each in watchers if hasattr(each, "mode")})
