"""What ``prepare`` returns for a model and for an optimizer."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from accelerate_plugin.session import Session
from lightning_demo.optim.rank_parameters import shares_nothing
from lightning_demo.replicas import unheld
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import engine_of
from lightning_demo.torch_patches import module_state

UNEVEN_INPUTS = "Every rank must take every step, so lightning-demo cannot join uneven inputs. Keep even_batches=True."


class _NoReducer:
    def prepare_for_backward(self, outputs: Any) -> None:
        """``Accelerator.trigger_sync_in_backward`` calls this."""


class Replica(DistributedDataParallel):
    """DDP's type, ``.module`` and state-dict keys, on which scripts and ``unwrap_model`` rely, with no reducer."""

    def __init__(self, module: Module, device: torch.device) -> None:
        Module.__init__(self)
        self.module, self.device = module, device
        self.training = module.training
        self.reducer = _NoReducer()
        self.require_backward_grad_sync, self.require_forward_param_sync = True, False
        unheld.follow_no_sync(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device.type != "cpu":  # DDP does, and scripts with an unprepared data loader rely on it
            args, kwargs = send_to_device((args, kwargs), self.device)
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> "Replica":
        Module.train(self, mode)
        return self

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("There is no gradient all-reduce for a DDP communication hook to change. Remove it.")

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(UNEVEN_INPUTS)

    join_hook = join

    def __getstate__(self) -> dict[str, Any]:
        return module_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Module.__setstate__(self, state)


class PreparedOptimizer(AcceleratedOptimizer):
    session: Session

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            super().step(closure)
            return
        with self.session.job.stepping(self.optimizer):
            super().step(closure)
        self.session.savings.collect([self.optimizer])

    @property
    def step_was_skipped(self) -> bool:
        """The weights move unless every rank overflowed. Schedulers follow this, so it is the same on all ranks."""
        if shares_nothing(self.optimizer):
            return bool(super().step_was_skipped)
        return driver_of(engine_of(self.optimizer)).outcome.was_skipped()
