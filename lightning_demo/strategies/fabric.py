"""Fabric's hooks, for either package's ``DDPStrategy``."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo import lightning_patches
from lightning_demo.checkpoint.shard_files import read_shards
from lightning_demo.job.loop import LoopJob
from lightning_demo.replicas import sharding, unheld
from lightning_demo.report.savings import ClosingReport, Savings
from lightning_demo.strategies.common import CommonHooks
from lightning_demo.torch_patches import uncompiled

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object


class FabricHooks(CommonHooks, _Base):
    def __init__(self, method: str, /, **keywords: Any) -> None:
        super().__init__(method, "precision", keywords)
        lightning_patches.allow_no_backward_sync(self, _no_sync)
        self._savings = Savings()
        self._job: LoopJob | None = None

    @override
    def setup_environment(self) -> None:
        with self._connecting():
            super().setup_environment()
        self._job = LoopJob(self._options, self._job_options, self.local_rank, self._scaler, savings=self._savings)
        ClosingReport(self._savings)
        if self._job.membership is not None:
            self._job.membership.save_last = self._save_last

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return self._building(super().module_init_context(empty_init))

    @override
    def module_to_device(self, module: Module) -> None:
        if self._mesh is None:  # the whole model may not fit; setup_module moves its shards
            super().module_to_device(module)

    @override
    def setup_module(self, module: Module) -> Module:  # type: ignore[override]
        if self._mesh is not None:
            sharding.shard(module, self._mesh, self._job_options)
            super().module_to_device(module)
        return self._set_up_model(self._launched_job, module)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        rank_zero_info(self._launched_job.take_over(optimizer))
        return optimizer

    @override
    def backward(self, tensor: Tensor, module: Module | None, *args: Any, **kwargs: Any) -> None:
        self._launched_job.before_backward(tensor)
        super().backward(tensor, module, *args, **kwargs)
        self._launched_job.after_backward()

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with self._launched_job.stepping(optimizer):
            output = super().optimizer_step(optimizer, **kwargs)
        self._savings.collect([optimizer])
        return output

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._takes_barrier():
            if self._job is not None:
                self._job.before_barrier()
            super().barrier(*args, **kwargs)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._optimizer_state(optimizer)

    @override
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if self._job is None:
            super().save_checkpoint(path, state, storage_options, filter)
            return

        def write() -> None:
            save = self._begin_save(self._launched_job)
            try:
                self._write(save, lightning_patches.state_dicts(self, state, filter), path, storage_options)
            finally:
                self._save = None

        while not self._job.try_save(write):
            pass

    def _save_last(self, name: str, is_apart: bool) -> Path:
        """The script's own names are unknown, so the things of each kind are numbered."""
        job, path = self._launched_job, Path(f"{name}.ckpt").absolute()
        parts: Any = {"model": job.models, "optimizer": job.optimizers, "stateful": job.in_loop}
        self.save_checkpoint(path, {f"{kind}{at or ''}": each for kind in parts for at, each in enumerate(parts[kind])})
        return path

    @override
    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path = self._begin_load(path)
        items = state.values() if isinstance(state, dict) else [state]
        with self._loading(items):
            return super().load_checkpoint(path, state, *args, **kwargs)

    @override
    def load_module_state_dict(self, module: Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        weights = read_shards(state_dict, self._folder_to_load(), module)
        super().load_module_state_dict(module, cast(dict[str, Any], weights), strict)

    @property
    def _launched_job(self) -> LoopJob:
        if self._job is None:
            raise RuntimeError("Call fabric.launch() before setting up models and optimizers.")
        return self._job

    def _scaler(self) -> Any:
        return getattr(self.precision, "scaler", None)


def _no_sync(module: Any) -> AbstractContextManager[None]:
    return module.no_sync() if hasattr(module, "no_sync") else unheld.no_sync(uncompiled(module))
