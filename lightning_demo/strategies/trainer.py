"""The Trainer's hooks, for either package's ``DDPStrategy``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo._lightning import pl
from lightning_demo.callbacks import CommSavings
from lightning_demo.comm.link import Link
from lightning_demo.optim import replicas
from lightning_demo.optim.demo.optimizer import DeMo
from lightning_demo.optim.scaling import scaled_step
from lightning_demo.strategies.common import check_device, split_arguments, take_over_and_tell

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object


class TrainerHooks(_Base):
    def __init__(self, **keywords: Any) -> None:
        self._options, launch = split_arguments(keywords, "precision_plugin")
        super().__init__(**launch)
        self._trainer: pl.Trainer | None = None

    @override
    def connect(self, model: "pl.LightningModule") -> None:
        super().connect(model)
        self._trainer = model.trainer
        callbacks = model.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, CommSavings) for callback in callbacks):
            callbacks.insert(0, CommSavings())  # before the progress bar, which shows what it logs

    @override
    def setup_environment(self) -> None:
        check_device(self.root_device)
        super().setup_environment()

    @override
    def configure_ddp(self) -> None:
        assert self.model is not None
        replicas.replicate(self.model)

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        # Here rather than in setup_optimizers, as a callback may also replace them.
        for optimizer in optimizers:
            is_ours = isinstance(optimizer, DeMo) and optimizer._engine.is_managed
            # With no optimizer configured, Lightning puts in one that has no groups.
            if optimizer.param_groups and not is_ours:
                take_over_and_tell(optimizer, self._options)
        super(TrainerHooks, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with scaled_step(optimizer, getattr(self.precision_plugin, "scaler", None)):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    def on_validation_start(self) -> None:
        self._share_buffers()

    @override
    def on_train_end(self) -> None:
        self._share_buffers()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, DeMo) and self._is_interrupted:
            return optimizer.state_dict()
        return super().optimizer_state(optimizer)  # which calls consolidate_state_dict

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_interrupted:
            super().barrier(*args, **kwargs)

    @override
    def teardown(self) -> None:
        if self.model is not None:
            replicas.release(self.model)
        for optimizer in self.optimizers:
            if isinstance(optimizer, DeMo):
                optimizer._engine.release_buffers()  # so that moving the state to the CPU frees the device
        super().teardown()

    @property
    def _is_interrupted(self) -> bool:
        """After an exception the other ranks may be anywhere, and a collective would hang and hide the error."""
        return self._trainer is not None and self._trainer.interrupted

    def _share_buffers(self) -> None:
        """DDP sends rank 0's buffers before every forward pass. Once before they are judged gives the same."""
        assert self.model is not None
        Link().broadcast_changed(self.model.buffers())
