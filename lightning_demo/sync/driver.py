"""Running an engine from its optimizer's step hooks, and in the steps that the optimizer skips."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import Optimizer

from lightning_demo import torch_patches
from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.enclosure import Enclosure
from lightning_demo.sync.engine import Engine, Outcome, set_engine
from lightning_demo.sync.params import tensors_of

_drivers: "WeakKeyDictionary[Engine, Driver]" = WeakKeyDictionary()


def driver_of(engine: Engine) -> "Driver":
    if engine not in _drivers:
        _drivers[engine] = Driver(engine)
    return _drivers[engine]


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._reference = ref(engine)
        self._hooks = ExitStack()
        self._is_open = False
        self._enclosure: Enclosure | None = None
        self.outcome = Outcome()  # of the last step
        self.is_managed = False  # by a front end, which wraps each step in :meth:`under_scaler`

    @property
    def _engine(self) -> Engine:
        return cast(Engine, self._reference())

    def hand_over(self, topology: Topology) -> None:
        """To a front end. Collective."""
        self._engine.connect(topology)
        self.is_managed = True

    def attach(self) -> None:
        """From now on, each step of the optimizer ends with one of the engine."""
        optimizer = self._engine.optimizer
        set_engine(optimizer, self._engine)
        self._hooks.enter_context(torch_patches.register_first_step_post_hook(optimizer, self._after_optimizer_step))
        if self._engine.own is not None:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_own_step))

    def detach(self) -> None:
        self._hooks.close()

    @torch.no_grad()
    def step(self, overflowed: bool = False, scaled: bool = False) -> None:
        """``scaled``: a loss scaler is in use. ``overflowed``: it found this rank's gradients unusable."""
        self._open_step()
        self._is_open = False
        self.outcome = self._engine.step(overflowed, scaled)
        torch_patches.mark_stepped(self._engine.optimizer)

    @contextmanager
    def enclosing(self, enclosure: Enclosure | None) -> Iterator[None]:
        """Wrap a step."""
        self._enclosure = enclosure
        try:
            yield
        finally:
            self._enclosure = None

    def sit_out(self) -> None:
        """Join the other workers in a step without a gradient. The script may be between a forward and a backward."""
        params = tensors_of(self._engine.groups)
        with ExitStack() as stack:
            stack.enter_context(torch_patches.unseen_by_autograd(params))
            for param in params:
                stack.callback(setattr, param, "grad", param.grad)
                param.grad = None
            self.step()

    @contextmanager
    def under_scaler(self, scaler: "torch.amp.GradScaler | None") -> Iterator[None]:
        """Wrap a framework's ``scaler.step(optimizer); scaler.update()``.

        A scaler skips the step on the rank that overflowed, and the others would wait for its packet. That rank now
        joins the step without a gradient. All scalers may then back off together, as under DDP.
        """
        if scaler is None or not scaler.is_enabled():
            yield
            return
        steps, scale = self._engine.steps, scaler.get_scale()
        yield
        if self._engine.steps == steps:
            self.step(overflowed=True, scaled=True)
        if self.outcome.overflowed_elsewhere():
            torch_patches.back_off(scaler, scale)

    def _open_step(self) -> None:
        """Before the step's first collective."""
        if self._is_open:
            return
        watchdog = self._engine.topology.world.watchdog
        if watchdog is not None:
            watchdog.begin_step()
        self._engine.begin_step(self._enclosure)
        self._is_open = True

    @torch.compiler.disable
    def _before_own_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        own = self._engine.own
        if own is None or torch_patches.is_nested_step(optimizer):
            return None
        return own.begin_step(args, kwargs, self._open_step)

    @torch.compiler.disable
    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._engine.own is None:
            self.step(*torch_patches.unscale(optimizer))
        elif not torch_patches.is_nested_step(optimizer):
            self.step(*torch_patches.scaler_verdict(optimizer))  # a fused optimizer has unscaled for itself
