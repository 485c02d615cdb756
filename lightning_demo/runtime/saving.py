"""The one protocol by which every front end saves a checkpoint."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_demo.optim.state_dicts import consolidate
from lightning_demo.runtime.job import Job
from lightning_demo.runtime.rank_files import RankFiles
from lightning_demo.runtime.shard_files import remove_older_shards, write_shards
from lightning_demo.sync.checkpoint import KEY
from lightning_demo.sync.engine import has_engine


class Save:
    """In this order, so that the previous checkpoint is whole until the new one is:

    1. Build this before any ``state_dict`` is taken. The ranks find out whether all of them are saving.
    2. Take each optimizer's state with :meth:`gathered_state` or :meth:`state_for_rank_file`.
    3. :meth:`write_parts` writes the rank files and the shards, under new names.
    4. The framework writes its main file, which points to them.
    5. :meth:`finish` removes the parts of older saves.
    """

    def __init__(self, job: Job) -> None:
        self._job, self.is_together = job, job.begin_save()
        self._entries: list[Any] = []
        self._pointers: list[dict[str, str]] = []

    def gathered_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """With the state of every rank that is saving."""
        if has_engine(optimizer) and self.is_together:
            consolidate(optimizer)
        elif has_engine(optimizer):
            self.warn_of_partial()
        return optimizer.state_dict()

    def state_for_rank_file(self, optimizer: Optimizer) -> dict[str, Any]:
        """Keep this rank's state for its file, and return a state dict that points to the ranks' files."""
        state_dict = optimizer.state_dict()
        if KEY not in state_dict:
            return state_dict
        pointer = {"workers": {}, "ranks": {}, "partial": False, "number": len(self._entries)}
        pointer |= {"optimizers": {}} if "optimizers" in state_dict[KEY] else {}
        self._entries.append(state_dict[KEY])
        return {**state_dict, KEY: {**state_dict[KEY], **pointer}}

    def write_parts(self, folder: Path, sharded: Sequence[Mapping[str, Any]] = ()) -> list[dict[str, str]]:
        """Returns what stands for each of the ``sharded`` state dicts in the main file."""
        folder.mkdir(parents=True, exist_ok=True)
        self._pointers = write_shards(sharded, folder, self._job.topology)
        RankFiles(folder, self._job.topology).write(self._entries)
        self.wait("the end of its rank file")
        return self._pointers

    def finish(self, folder: Path) -> None:
        self.wait()
        if self.is_together:
            RankFiles(folder, self._job.topology).remove_older(self._entries)
            remove_older_shards(folder, self._pointers)

    def wait(self, occasion: str = "the end of a save") -> None:
        if self.is_together:
            self._job.require(occasion)

    def warn_of_partial(self) -> None:
        warnings.warn(
            f"Rank {self._job.topology.world.rank} is saving without the others, so this checkpoint is marked partial:"
            " it resumes, but not bit-exactly. To get a whole one, save on every rank.",
            stacklevel=2,
        )
