"""Fabric's hooks, for either package's ``DDPStrategy``."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

from lightning_utilities.core.rank_zero import rank_zero_info
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.runtime import sharding
from lightning_demo.runtime.loop import LoopJob
from lightning_demo.runtime.rank_files import loading_rank_files
from lightning_demo.runtime.savings import ClosingReport, Savings
from lightning_demo.runtime.scaling import scaled_step
from lightning_demo.runtime.shard_files import read_shards
from lightning_demo.strategies import patches
from lightning_demo.strategies.common import Arguments, required
from lightning_demo.strategies.saving import Save, rank_folder_to_load

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object


class _SyncControl:
    """For ``fabric.no_backward_sync``: a backward pass communicates only within a node."""

    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled and hasattr(module, "no_sync") else nullcontext()


class FabricHooks(_Base):
    def __init__(self, method: str, /, **keywords: Any) -> None:
        self._arguments = Arguments.of(method, keywords, "precision")
        super().__init__(**self._arguments.launch)
        self._backward_sync_control = _SyncControl()  # type: ignore[assignment]
        self._savings = Savings()
        self._job: LoopJob | None = None
        self._save: Save | None = None
        self._skips_barrier = False
        self._loaded_path: Any = None
        self._mesh: DeviceMesh | None = None

    @property
    def device_mesh(self) -> DeviceMesh:
        """With ``shard``: for ``fully_shard(module, mesh=device_mesh["shard"])`` before ``fabric.setup``."""
        return required(self._mesh)

    @override
    def setup_environment(self) -> None:
        with self._arguments.connecting(self.root_device):
            super().setup_environment()
        self._job = LoopJob(self._arguments.options, self._arguments.job, self.local_rank, self._scaler)
        self._mesh = self._arguments.mesh(self)
        ClosingReport(self._savings)

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        return self._arguments.building(super().module_init_context(empty_init))

    @override
    def module_to_device(self, module: Module) -> None:
        if self._mesh is None:  # the whole model may not fit; setup_module moves its shards
            super().module_to_device(module)

    @override
    def setup_module(self, module: Module) -> Module:  # type: ignore[override]
        if self._mesh is not None:
            sharding.shard(module, self._mesh, self._arguments.job)
            super().module_to_device(module)
        return self._arguments.set_up_model(self._launched_job, module)

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        rank_zero_info(self._launched_job.take_over(optimizer))
        return optimizer

    @override
    def backward(self, tensor: Tensor, module: Module | None, *args: Any, **kwargs: Any) -> None:
        super().backward(tensor, module, *args, **kwargs)
        self._launched_job.after_backward()

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with scaled_step(optimizer, self._scaler()):
            output = super().optimizer_step(optimizer, **kwargs)
        self._launched_job.stepped(optimizer)
        self._savings.collect([optimizer])
        return output

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # The one that ends a save would hang if this rank saved alone.
        skips, self._skips_barrier = self._skips_barrier, False
        if not skips:
            if self._job is not None:
                self._job.before_barrier()
            super().barrier(*args, **kwargs)

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # Outside a save this is `optimizer.state_dict()`, which scripts call on one rank: it must not be a collective.
        return optimizer.state_dict() if self._save is None else self._save.optimizer_state(optimizer)

    @override
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if self._job is None:
            super().save_checkpoint(path, state, storage_options, filter)
            return
        self._save = save = Save(self._job)
        try:
            save.write(self, patches.state_dicts(self, state, filter), path, storage_options)
        finally:
            self._save = None
        self._skips_barrier = not save.is_together

    @override
    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loaded_path = path
        items = state.values() if isinstance(state, dict) else [state]
        with loading_rank_files(items, lambda: rank_folder_to_load(path)):
            return super().load_checkpoint(path, state, *args, **kwargs)

    @override
    def load_module_state_dict(self, module: Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        weights = read_shards(state_dict, rank_folder_to_load(self._loaded_path), module)
        super().load_module_state_dict(module, cast(dict[str, Any], weights), strict)

    @property
    def _launched_job(self) -> LoopJob:
        if self._job is None:
            raise RuntimeError("Call fabric.launch() before setting up models and optimizers.")
        return self._job

    def _scaler(self) -> Any:
        return getattr(self.precision, "scaler", None)
