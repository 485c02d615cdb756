"""The one protocol by which every front end saves a checkpoint."""

import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer

from lightning_demo.checkpoint.folders import Folder
from lightning_demo.checkpoint.rank_files import RankFiles
from lightning_demo.checkpoint.shard_files import older_shards, write_shards
from lightning_demo.checkpoint.staging import Staging
from lightning_demo.distributed import context
from lightning_demo.distributed.elastic.process_group import is_leader
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.state_dicts import consolidate
from lightning_demo.sync.checkpoint import KEY, merge
from lightning_demo.sync.engine import Engine, has_engine
from lightning_demo.sync.params import tensors_of

_MOST_GATHERED_PARAMETERS = 1 << 20  # of all workers together, which is at most 16 MiB of state


class SaveInterrupted(RuntimeError):
    """Under ``min_workers``: a worker was lost before its part was complete. All that are left raise it."""


class _Job(Protocol):
    topology: Topology

    @property
    def engines(self) -> list[Engine]: ...

    def begin_save(self) -> bool: ...

    def require(self, occasion: str) -> None: ...


class Save:
    """In this order, so that the previous checkpoint is whole until the new one is:

    1. Build this before any ``state_dict`` is taken. The ranks find out whether all of them are saving.
    2. Take each optimizer's state with :meth:`gathered_state` or :meth:`state_for_rank_file`.
    3. :meth:`write_parts` writes the rank files and the shards, under new names.
    4. The framework writes its main files, which point to those parts, into the folder from :meth:`stage`.
    5. :meth:`commit` moves them into place, once every rank has got that far.
    6. :meth:`finish` removes the parts of older saves.
    """

    def __init__(self, job: _Job) -> None:
        self._job, self.is_together = job, job.begin_save()
        self._world, self._context = job.topology.world, context.current()
        self.is_after_failure = self._world.watchdog is not None and bool(self._world.watchdog.cause)
        self.is_in_background = False  # from step 4 on
        self.id: str = self.of_rank_0(uuid.uuid4().hex[:8])
        self.shares_rank_0s_disk = False  # known after step 3
        self._entries: list[Any] = []
        self._pointers: list[dict[str, Any]] = []  # what stands for the entries in the main file
        self._staging: Staging | None = None
        self._remove_older_parts: Callable[[], None] = lambda: None

    def of_each_rank(self, item: Any) -> list[Any]:
        """Collective, if the ranks are saving together."""
        return self._world.all_gather_object(item) if self.is_together else [item]

    def of_rank_0(self, item: Any) -> Any:
        return self.of_each_rank(item)[0]

    def is_too_large_to_gather(self) -> bool:
        """Collective, if the ranks are saving together. With one worker, the state is no larger than under DDP."""
        workers = self._job.topology.workers
        numbers = sum(param.numel() for engine in self._job.engines for param in tensors_of(engine.groups))
        return bool(self.of_rank_0(workers > 1 and workers * numbers > _MOST_GATHERED_PARAMETERS))

    @property
    def is_first(self) -> bool:
        """Whether this rank writes the main file. It is the one that has gathered the others' state."""
        return self._world.rank == 0 if self.is_together else is_leader()

    @property
    def may_be_in_background(self) -> bool:
        """Not where it might have to be made again."""
        return self._context is None or self._context.elastic is None

    @property
    def has_rank_files(self) -> bool:
        return bool(self._entries)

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
        return self._set_aside(state_dict) if KEY in state_dict else state_dict

    def with_all_ranks_states(self, contents: dict[str, Any], in_rank_files: bool) -> dict[str, Any]:
        """Complete the optimizers' state dicts that the script has taken itself, each on its own rank."""
        first, *others = self.of_each_rank(list(_paths_to_one_ranks_state(contents)))
        for path in first if others else ():
            if all(path in other for other in others):
                contents = _replaced(contents, path, self._set_aside if in_rank_files else self._gathered)
        return contents

    def _gathered(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        entry = merge(self._world.gather_state(state_dict[KEY]))
        return {**state_dict, KEY: {**entry, "partial": False}}

    def _set_aside(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        pointer = {"workers": {}, "ranks": {}, "partial": False, "number": len(self._entries)}
        pointer |= {"optimizers": {}} if "optimizers" in state_dict[KEY] else {}
        self._entries.append({**state_dict[KEY], "save": self.id})
        self._pointers.append({**self._entries[-1], **pointer})
        return {**state_dict, KEY: self._pointers[-1]}

    def write_parts(self, folder: Folder, sharded: Sequence[Mapping[str, Any]] = ()) -> list[dict[str, str]]:
        """Returns what stands for each of the ``sharded`` state dicts in the main file."""
        folder.make()
        files = RankFiles(folder, self._job.topology)
        pointers = write_shards(sharded, folder, self.id, self._job.topology)
        files.write(self._entries)
        for pointer in self._pointers:
            pointer.update(self.whereabouts(folder))
        if self.is_together:
            self._require("the end of its rank file")
            # Listed now, as a later save may have begun by the time they are removed.
            ranks_on_disk, older = files.survey(self.id)
            self.shares_rank_0s_disk = 0 in ranks_on_disk
            if self._world.rank <= min(ranks_on_disk, default=self._world.rank):  # one for each disk is enough
                self._remove_older_parts = partial(folder.remove, older | older_shards(folder, pointers))
        self._entries, self._pointers = [], []
        return pointers

    def whereabouts(self, folder: Folder) -> dict[str, str]:
        """The keys by which an entry in the main file finds its rank files."""
        return {"save": self.id, "written_to": str(folder.local or "")}

    def stage(self, home: Path, target: Path) -> Path:
        """A new folder in ``home``, whose files :meth:`commit` will move to ``target``."""
        self._staging = Staging(home, target, self.id, self._world.rank)
        return self._staging.path

    def commit(self) -> None:
        if self._staging is not None:
            self._staging.flush()
        self._wait("the end of its main file")
        if self._staging is not None:
            self._staging.commit()

    def finish(self) -> None:
        # In the background, the store may have ended with a rank that has nothing left to do.
        with suppress(RuntimeError) if self.is_in_background else nullcontext():
            self._wait("the end of a save")
            if self._staging is not None:
                self._staging.close()
            self._remove_older_parts()

    def beside(self, path: Any) -> str:
        """Where a partial checkpoint goes, when the job has failed and ``path`` holds its last whole one."""
        warnings.warn(
            f"The job has failed, so this checkpoint is partial. It is written to {path}.partial, and the last whole"
            " checkpoint is kept.",
            stacklevel=2,
        )
        return f"{path}.partial"

    def require_whole(self) -> None:
        """Before anything is replaced. Collective, if the ranks are saving together."""
        elastic = self._context and self._context.elastic
        if self.is_together and elastic and not elastic.is_whole():
            raise SaveInterrupted("A worker was lost during this save, so the last checkpoint is kept. Save again.")

    def _require(self, occasion: str) -> None:
        self._job.require(occasion)
        self.require_whole()

    def _wait(self, occasion: str) -> None:
        if self.is_together and not self.is_in_background:
            self._require(occasion)
        elif self.is_together and self._context is not None:
            self._context.barrier.require_in_background(occasion, self.id)

    def warn_of_partial(self) -> None:
        warnings.warn(
            f"Rank {self._job.topology.world.rank} is saving without the others, so this checkpoint is marked partial:"
            " it resumes, but not bit-exactly. To get a whole one, save on every rank.",
            stacklevel=2,
        )


def _paths_to_one_ranks_state(item: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if type(item) is dict and "param_groups" in item and isinstance(item.get(KEY), dict):
        if item[KEY].get("partial") and len(item[KEY]["ranks"]) == 1:
            yield path
    elif type(item) in (dict, list):
        for key, value in item.items() if type(item) is dict else enumerate(item):
            yield from _paths_to_one_ranks_state(value, (*path, key))


def _replaced(item: Any, path: Sequence[Any], change: Callable[[Any], Any]) -> Any:
    """A copy, as the containers are the script's."""
    if not path:
        return change(item)
    copy = item.copy()
    copy[path[0]] = _replaced(item[path[0]], path[1:], change)
    return copy
