"""Every patch of Lightning and every use of its private names. test_private_hooks.py fails when one of them moves.

Installing ``lightning`` brings four packages, each with classes of its own. All are imported here.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_utilities.core import rank_zero

from lightning_demo.versions import require

# Importing a package claims Lightning's messages for its logger. They stay with the one that the script chose.
_chosen_log = getattr(rank_zero, "log", None)
_script_has_chosen = any(name in sys.modules for name in ("lightning", "pytorch_lightning", "lightning_fabric"))
import_module("pytorch_lightning")

import lightning.fabric as fabric  # noqa: E402
import lightning.pytorch as pl  # noqa: E402
import lightning_fabric as standalone_fabric  # noqa: E402
import pytorch_lightning as standalone_pl  # noqa: E402

if _script_has_chosen and _chosen_log is not None:
    rank_zero.log = _chosen_log

if TYPE_CHECKING:
    Callback = pl.Callback
else:

    class Callback(pl.Callback, standalone_pl.Callback):
        """A Trainer only takes callbacks of its own package."""


# Were one of these renamed, our override would never run, and DDP would train in our place.
require(pl.strategies.DDPStrategy, "configure_ddp")
require(standalone_pl.strategies.DDPStrategy, "configure_ddp")
require(fabric.strategies.DDPStrategy, "setup_module")


class AnyPackageStrategy:
    """A strategy of ``lightning.pytorch`` that the other three packages accept, and that then changes its class."""

    _precision = None  # Fabric reads this before it sets the accelerator

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for package in (standalone_pl, fabric, standalone_fabric):  # they check the type before that
            package.strategies.Strategy.register(cls)

    def _become(self, cls: type[Any], *args: Any, **kwargs: Any) -> None:
        vars(self).clear()
        self.__class__ = cls
        cls.__init__(self, *args, **kwargs)


class _SyncControl:
    def __init__(self, no_sync: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._no_sync = no_sync

    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return self._no_sync(module) if enabled else nullcontext()


def allow_no_backward_sync(fabric_strategy: Any, no_sync: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Fabric's own control insists on a DDP wrapper, which a model has only if its worker has several ranks."""
    fabric_strategy._backward_sync_control = _SyncControl(no_sync)


class TrainerPatches:
    """Instance attributes that hide a Trainer's methods during one fit. No public hook runs at these places."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._placed: list[tuple[Any, str]] = []

    def around_end_of_batch(self, around: Callable[[Callable[[], None]], None]) -> None:
        """That part of the loop runs any validation that is due, and is followed by the test of ``should_stop``."""
        self._around(self._trainer.fit_loop.epoch_loop, "on_advance_end", around)

    def around_end_of_epoch(self, around: Callable[[Callable[[], None]], None]) -> None:
        self._around(self._trainer.fit_loop, "on_advance_end", around)

    def on_sigterm(self, handler: Callable[[], None]) -> None:
        """Also removes the broadcast by which Lightning passes the signal on, at the start of every batch."""
        self._around(self._trainer._signal_connector, "_sigterm_notifier_fn", lambda _: handler())
        if hasattr(self._trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"):
            self._around(self._trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)

    def on_requeue_signal(self, handler: Callable[[], None]) -> Callable[[], None]:
        """Returns Lightning's own handler, which saves a checkpoint and has SLURM requeue the job."""
        connector, name = self._trainer._signal_connector, "_slurm_sigusr_handler_fn"
        original = getattr(connector, name)
        self._around(connector, name, lambda _: handler())
        return lambda: original("agreed by all ranks", None)

    def exit_as_on_sigterm(self) -> NoReturn:
        connector = self._trainer._signal_connector
        connector.received_sigterm = True
        package = type(connector).__module__.partition(".trainer.")[0]
        raise import_module(f"{package}.utilities.exceptions").SIGTERMException

    def remove(self) -> None:
        for owner, name in self._placed:
            vars(owner).pop(name, None)

    def _around(self, owner: Any, name: str, around: Callable[[Callable[[], None]], None]) -> None:
        original = require(type(owner), name)
        setattr(owner, name, lambda *args, **kwargs: around(lambda: original(owner, *args, **kwargs)))
        self._placed.append((owner, name))


def start_method_of(strategy: Any) -> str:
    """Of a strategy, or of its name in the registry."""
    if not isinstance(strategy, str):
        return getattr(strategy, "_start_method", "popen")
    return "spawn" if "_spawn" in strategy else "fork" if "_fork" in strategy or "_notebook" in strategy else "popen"


def evaluate_without_inference_mode(trainer: Any) -> None:
    """FSDP2 would keep the buffers that it made in that mode, and training cannot use them."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def forget_training_loaders(trainer: Any) -> None:
    """Lightning makes them again when it next needs them."""
    trainer.fit_loop._combined_loader = None


def state_dicts(fabric_strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    """What ``fabric.save`` writes for its ``state``."""
    converted: dict[str, Any] = fabric_strategy._convert_stateful_objects_in_state(state, filter=filters or {})
    return converted
