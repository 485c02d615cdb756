"""Every use of a private name of Lightning's. tests/test_private_hooks.py fails when one of them moves."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from lightning_demo.versions import require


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
        raise importlib.import_module(f"{package}.utilities.exceptions").SIGTERMException

    def remove(self) -> None:
        for owner, name in self._placed:
            vars(owner).pop(name, None)

    def _around(self, owner: Any, name: str, around: Callable[[Callable[[], None]], None]) -> None:
        original = require(type(owner), name)
        setattr(owner, name, lambda *args, **kwargs: around(lambda: original(owner, *args, **kwargs)))
        self._placed.append((owner, name))


def evaluate_without_inference_mode(trainer: Any) -> None:
    """FSDP2 would keep the buffers that it made in that mode, and training cannot use them."""
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def state_dicts(fabric_strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    """What ``fabric.save`` writes for its ``state``."""
    converted: dict[str, Any] = fabric_strategy._convert_stateful_objects_in_state(state, filter=filters or {})
    return converted
