"""What the start-up hook does during a trial: at start-up, and after the import of each of some modules."""

import os
import sqlite3
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from lightning_demo.compare.overlay import Overlay
from lightning_demo.options.trial import Trial


class TrialHooks:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._overlay = Overlay(os.path.join(trial.folder, "files"), [trial.folder, *trial.writable])

    def install(self) -> dict[str, Callable[[ModuleType], None]]:
        """Returns what is to be done for each module."""
        self._overlay.install()
        sqlite3.connect = self._overlay.redirected(sqlite3.connect, self._database, name="database")
        hosts = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
        hosts_of_fabric = ("lightning.fabric.fabric", "lightning_fabric.fabric")
        return {
            "torch": self._after_torch,
            "safetensors": self._after_safetensors,
            "safetensors.torch": self._after_safetensors_for_torch,
            **dict.fromkeys(hosts, lambda module: self._extend(module.Trainer, "save_checkpoint")),
            **dict.fromkeys(hosts_of_fabric, lambda module: self._extend(module.Fabric, "save")),
        }

    def _database(self, path: Any) -> Any:
        return path if str(path).startswith((":memory:", "file:")) else self._overlay.to_write(path, keeps=True)

    def _after_torch(self, torch: Any) -> None:
        from lightning_demo.compare import recording

        # These open their files in C++.
        for owner in (torch, torch.serialization):
            owner.save = self._overlay.redirected(owner.save, self._overlay.to_write, place=1, name="f")
        recording.Recorder(self._trial).install()
        recording.shift_seeds(self._trial.seed_offset)

    def _after_safetensors(self, module: Any) -> None:
        module.serialize_file = self._overlay.redirected(module.serialize_file, self._overlay.to_write, 1, "filename")

    def _after_safetensors_for_torch(self, module: Any) -> None:
        module.load_file = self._overlay.redirected(module.load_file, self._overlay.to_read, name="filename")

    def _extend(self, host: Any, saving: str) -> None:
        """Lightning's checkpoints may go to a URL, which the overlay cannot follow. So none is written or removed."""
        original = host.__init__

        @wraps(original)
        def build(instance: Any, *args: Any, **kwargs: Any) -> None:
            chosen = os.environ.pop("LT_STRATEGY", None) or kwargs.get("strategy", "auto")  # `fabric run` sets it
            original(instance, *args, **{**kwargs, "strategy": self._strategy(chosen)})
            instance.strategy.remove_checkpoint = _nothing

        host.__init__ = build
        setattr(host, saving, _nothing)

    def _strategy(self, chosen: Any) -> Any:
        """For the one that the script has chosen."""
        from lightning_demo.lightning_patches import start_method_of
        from lightning_demo.strategies.classes import PUBLIC

        is_name = isinstance(chosen, str)
        method, keywords = (chosen.partition("_")[0], {}) if is_name else getattr(chosen, "_choice", ("", {}))
        start_method = start_method_of(chosen)
        if self._trial.is_ddp:
            # Our methods allow unused parameters, so the script may rely on that.
            names = {"popen": "ddp_find_unused_parameters_true", "spawn": "ddp_spawn"}
            return names.get(start_method, "ddp_fork") if method in PUBLIC else chosen
        method, keywords = self._trial.choose(method if method in PUBLIC else "demo", keywords)
        return PUBLIC[method](**{**keywords, "start_method": start_method})


def _nothing(*_: Any, **__: Any) -> None:
    pass
