"""The Trainer's hooks, for either package's ``DDPStrategy``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo import lightning_patches
from lightning_demo.callbacks import CommSavings
from lightning_demo.checkpoint.shard_files import read_shards
from lightning_demo.distributed import context
from lightning_demo.distributed.elastic.process_group import current_world, is_joining
from lightning_demo.job import request
from lightning_demo.job.job import Job
from lightning_demo.lightning_patches import pl
from lightning_demo.replicas import sharding, unheld
from lightning_demo.strategies.common import CommonHooks
from lightning_demo.strategies.schedule import KeepSchedule
from lightning_demo.strategies.stops import Stops
from lightning_demo.strategies.sync_callback import SyncCallback

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class TrainerHooks(CommonHooks, _Base):
    def __init__(self, method: str, /, **keywords: Any) -> None:
        self._job: Job | None = None  # from the start of a fit, and kept for saves after it
        super().__init__(method, "precision_plugin", keywords)
        self._sync_callback = SyncCallback()
        self._schedule = KeepSchedule()
        self._stops: Stops | None = None

    @override
    def connect(self, model: "pl.LightningModule") -> None:
        super().connect(model)
        callbacks = model.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, CommSavings) for callback in callbacks):
            callbacks.insert(0, CommSavings())  # before the progress bar, which shows what it logs
        callbacks[:] = [
            self._sync_callback,
            self._schedule,
            *(callback for callback in callbacks if not isinstance(callback, SyncCallback | KeepSchedule)),
        ]

    @override
    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        return self._schedule.with_planned_length(self.lightning_module.trainer, dataloader)

    @override
    def setup_environment(self) -> None:
        with self._connecting():
            super().setup_environment()
        if self._job_options.shard and self._is_spawned:
            raise ValueError("A spawned Trainer cannot hand sharded weights back. To use shard, remove start_method.")

    @override
    def setup(self, trainer: "pl.Trainer") -> None:
        if self._mesh is not None:
            lightning_patches.evaluate_without_inference_mode(trainer)
        if self._mesh is None or trainer.state.fn == "fit":
            super().setup(trainer)
            return
        # DDPStrategy's would broadcast the shards as if they were whole.
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.setup_precision_plugin()

    @override
    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._building(super().tensor_init_context(empty_init))

    @override
    def model_to_device(self) -> None:
        if self._mesh is not None:
            module = self.lightning_module
            assert module is not None
            if not (module.automatic_optimization or sharding.is_sharded(module)):
                raise ValueError(
                    "Under manual optimization, shard cannot tell where a forward pass ends. In configure_model, call"
                    " fully_shard(network, mesh=self.trainer.strategy.device_mesh['shard']) on each network."
                )
            sharding.shard(module, self._mesh, self._job_options, _STEPS)
        super().model_to_device()

    @override
    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        assert self.model is not None
        request.cancel()
        self._job = Job(self._options, self._job_options, self.local_rank, self._scaler)
        ours = context.current()
        if ours is not None:
            self._stops = Stops(self.lightning_module.trainer, ours)
        if self._leadership is not None:
            self._leadership.loggers = self.lightning_module.trainer.loggers
        self.model = self._set_up_model(self._job, self.model)

    @property
    @override
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        # Here rather than in setup_optimizers, as a callback may also replace them.
        if self._job is not None:
            for line in self._job.replace_optimizers(optimizers):
                rank_zero_info(line)
        super(TrainerHooks, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._job is not None:  # here, so that the hooks at the start of a batch still see the agreed weights
            self._sync_callback.is_in_step = True
            if self._job.membership is not None:
                self._job.membership.samples.count(args[:1])
            self._job.note_forward_pass()
            self._job.restore_local()
        return super().training_step(*args, **kwargs)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with nullcontext() if self._job is None else self._job.stepping(optimizer):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self.lightning_module is not None
        with super().block_backward_sync(), unheld.no_sync(self.lightning_module):
            yield

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        super().pre_backward(closure_loss)
        if self._job is not None:
            self._job.before_backward(closure_loss)

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        super().post_backward(closure_loss)
        if self._job is not None:
            self._job.after_backward()

    @override
    def on_train_end(self) -> None:
        super().on_train_end()
        if self._job is not None:  # the script's own hooks have run by now, and may have written to the weights
            self._job.swap_in_average("the end of its hooks")

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._job is None and self._mesh is not None:
            raise RuntimeError("With shard, a Trainer saves only during or after fit(). Call fit() first.")
        if self._job is not None:
            self._begin_save(self._job)  # this is a save's first call
        return super().lightning_module_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._optimizer_state(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        save, self._save = self._save, None
        if save is None or self._job is None:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if not self._job.try_save(lambda: self._write(save, checkpoint, filepath, storage_options)):
            assert self.lightning_module is not None
            self.lightning_module.trainer.save_checkpoint(
                filepath, "optimizer_states" not in checkpoint, storage_options
            )
        if self._sync_callback.is_in_step:
            self._job.restore_local()

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._takes_barrier():
            super().barrier(*args, **kwargs)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        elastic = current_world()
        if elastic is not None and not elastic.may_write():
            return
        if not (self._always_has_parts or self._writer.has_parts(filepath)):
            super().remove_checkpoint(filepath)
        elif self.local_rank == 0:
            self._writer.remove(filepath)

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super().load_checkpoint(self._begin_load(checkpoint_path), *args, **kwargs)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        weights = read_shards(checkpoint["state_dict"], self._folder_to_load(), self.lightning_module)
        super().load_model_state_dict({**checkpoint, "state_dict": weights}, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not is_joining():
            with self._loading(self.optimizers):
                super().load_optimizer_state_dict(checkpoint)

    @override
    def teardown(self) -> None:
        if self._stops is not None:
            self._stops.remove()
        self._stops = None
        self._sync_callback.end()
        if self._job is not None:
            self._job.release()
        super().teardown()
        self._writer.wait()

    def _scaler(self) -> Any:
        return getattr(self.precision_plugin, "scaler", None)
