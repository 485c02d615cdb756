"""What a job adds to an optimizer's checkpoint entry, and takes from one that is loaded."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_demo.sync.engine import Engine

Entry = Mapping[str, Any]

_of_optimizer: "WeakKeyDictionary[Optimizer, JobParts]" = WeakKeyDictionary()


def job_parts_of(engine: Engine) -> "JobParts":
    if engine.optimizer not in _of_optimizer:
        _of_optimizer[engine.optimizer] = JobParts()
    return _of_optimizer[engine.optimizer]


class JobParts:
    """What is given for a save counts until the engine's next step."""

    def __init__(self) -> None:
        self.add_rank_files: Callable[[Entry], Entry] = lambda entry: entry
        self.loaded_extras: Entry | None = None  # this rank's, until the job takes them
        self._extras: tuple[int, Entry] = 0, {}
        self._gathered: tuple[int, Entry] = 0, {}

    def after_load(self, extras: Entry | None) -> None:
        self.loaded_extras, self._gathered = extras, (0, {})

    def set_extras(self, extras: Entry, step: int) -> None:
        """What the job keeps for this rank. If it has yet to take those of a load, they are saved again."""
        self._extras = step, self.loaded_extras or extras

    def extras(self, step: int) -> Entry:
        return self._extras[1] if self._extras[0] == step else {}

    def set_gathered(self, entry: Entry, step: int) -> None:
        """For the next ``state_dict``: the other ranks' entries, or where they are."""
        self._gathered = step, entry

    def take_gathered(self, step: int) -> Entry:
        (given_at, entry), self._gathered = self._gathered, (0, {})
        return entry if given_at == step else {}
