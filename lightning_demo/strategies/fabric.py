"""Fabric's hooks, for either package's ``DDPStrategy``."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.optim import replicas
from lightning_demo.optim.demo.optimizer import DeMo
from lightning_demo.optim.scaling import scaled_step
from lightning_demo.savings import ClosingReport, Savings
from lightning_demo.strategies.common import check_device, split_arguments, take_over_and_tell

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object


class _NothingToSkip:
    """For ``fabric.no_backward_sync``: a backward pass never communicates."""

    def no_backward_sync(self, module: Module, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()


class FabricHooks(_Base):
    def __init__(self, **keywords: Any) -> None:
        self._options, launch = split_arguments(keywords, "precision")
        super().__init__(**launch)
        self._backward_sync_control = _NothingToSkip()  # type: ignore[assignment]
        self._savings = Savings()

    @override
    def setup_environment(self) -> None:
        check_device(self.root_device)
        super().setup_environment()
        ClosingReport(self._savings)

    @override
    def setup_module(self, module: Module) -> Module:  # type: ignore[override]
        replicas.replicate(module)
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        take_over_and_tell(optimizer, self._options)
        return optimizer

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        with scaled_step(optimizer, getattr(self.precision, "scaler", None)):
            output = super().optimizer_step(optimizer, **kwargs)
        self._savings.collect([optimizer])
        return output

    @override
    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # This is also `optimizer.state_dict()`, which scripts call on one rank: it must not be a collective.
        return optimizer.state_dict()

    @override
    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        for item in state.values():
            if isinstance(item, DeMo):
                item.consolidate_state_dict()
        super().save_checkpoint(path, state, *args, **kwargs)
