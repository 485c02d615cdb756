"""Every patch of Lightning and every use of its private names. test_private_hooks.py fails when one of them moves.

Installing ``lightning`` brings four packages, each with classes of its own. All are imported here.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

    def start_at(self, progress: Mapping[str, Any], go_to_batch: Callable[[], None]) -> None:
        """From ``on_train_start``: begin the epoch of :func:`progress_before_batch` as usual, and then at its batch.

        Lightning's own way to resume would also repeat or skip hooks, depending on where the checkpoint was saved.
        """
        fit_loop = self._trainer.fit_loop
        loop = fit_loop.epoch_loop

        def start_epoch(start_fetching: Callable[[], None]) -> None:
            del loop.on_run_start
            fetcher = training_fetcher(self._trainer)
            fetched = fetcher.fetched
            start_fetching()
            fetcher.fetched = fetched
            _load_progress(fit_loop, progress)
            go_to_batch()
            fetcher.fetched = max(fetcher.fetched, loop.batch_progress.current.ready)

        _load_progress(fit_loop, progress)
        self._around(loop, "on_run_start", start_epoch)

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


def training_fetcher(trainer: Any) -> Any:
    """The iterator of the training batches. ``iter`` starts it again."""
    return trainer.fit_loop._data_fetcher


@contextmanager
def as_before_batch(trainer: Any) -> Iterator[None]:
    """From ``on_train_batch_start``, by when Lightning has counted the batch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    now = progress.state_dict()
    progress.total.ready, progress.current.ready = progress.total.ready - 1, progress.current.ready - 1
    progress.is_last_batch = False
    try:
        yield
    finally:
        progress.load_state_dict(now)


def progress_before_batch(trainer: Any) -> dict[str, Any]:
    with as_before_batch(trainer):
        counters = {name: each.state_dict() for name, each in _progress_in(trainer.fit_loop)}
    return {"counters": counters, "batches_that_stepped": trainer.fit_loop.epoch_loop._batches_that_stepped}


def _load_progress(fit_loop: Any, progress: Mapping[str, Any]) -> None:
    for name, each in _progress_in(fit_loop):
        each.load_state_dict(progress["counters"][name])
    fit_loop.epoch_loop._batches_that_stepped = progress["batches_that_stepped"]


def _progress_in(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(loop).items():
        bases = {cls.__name__ for cls in type(value).__mro__}
        if "_BaseProgress" in bases:
            yield prefix + name, value
        elif "_Loop" in bases:
            yield from _progress_in(value, f"{prefix}{name}.")


def memory_of_saves(checkpoint_callback: Any) -> dict[str, Any]:
    """What a ``ModelCheckpoint`` decides by, besides its state dict."""
    names = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
    return {name: value for name, value in vars(checkpoint_callback).items() if name in names}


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
