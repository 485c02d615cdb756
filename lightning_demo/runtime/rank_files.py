"""A checkpoint's optimizer state as one file for each rank, which needs no gather and no shared disk."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_demo.distributed.topology import Topology
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import engine_of, has_engine

Entry = Mapping[str, Any]


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """A process that is killed while writing leaves the previous file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several machines may write the same file to a shared disk.
    unfinished = path.with_name(f".unfinished.{os.urandom(4).hex()}")
    try:
        write(unfinished)
        with unfinished.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


class RankFiles:
    """The files in a folder. Their names hold the step, so a new save never overwrites what the last one needs."""

    def __init__(self, folder: Path, topology: Topology) -> None:
        self._folder, self._topology, self._rank = folder, topology, topology.world.rank

    def write(self, entries: Sequence[Entry]) -> None:
        """This rank's entry of each optimizer."""
        for number, entry in enumerate(entries):
            write_atomically(self._path(number, entry["step"], self._rank), partial(torch.save, entry))

    def remove_older(self, entries: Sequence[Entry]) -> None:
        """Call it once the files that point to these entries are in place."""
        current = {self._path(number, entry["step"], self._rank) for number, entry in enumerate(entries)}
        for path in set(self._folder.glob(f"*_rank{self._rank}.pt")) - current:
            path.unlink(missing_ok=True)

    def complete(self, number: int, saved: Entry) -> Entry:
        """The entry from the main file, with the ranks' files that this rank needs."""
        if saved.get("partial", True):  # any file here is from another save
            return saved
        ranks, topology = saved["num_ranks"], self._topology
        is_resized = (ranks, saved["num_workers"]) != (topology.world.size, topology.workers)
        wanted = [rank for rank in (range(ranks) if is_resized else [self._rank]) if rank not in saved["ranks"]]
        found = {rank: entry for rank in wanted if (entry := self._read(number, saved["step"], rank))}
        merged = checkpoint.merge([*found.values(), saved])
        # A worker that lacks one of its ranks' files is left out whole.
        for rank in set(wanted) - set(found):
            merged["workers"].pop(rank * saved["num_workers"] // ranks, None)
        return merged

    def _path(self, number: int, step: int | str, rank: int) -> Path:
        return self._folder / f"optimizer{number}_step{step}_rank{rank}.pt"

    def _read(self, number: int, step: int, rank: int) -> Entry | None:
        path = self._path(number, step, rank)
        try:
            entry: Entry = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            if entry["step"] == step and rank in entry["ranks"]:
                return entry
            problem = f"holds step {entry['step']} of rank {min(entry['ranks'])}"
        except Exception as error:  # what a damaged archive raises depends on where it was cut
            problem = f"cannot be read ({type(error).__name__})" if path.exists() else "is missing"
        stale = sorted(other.name for other in self._folder.glob(self._path(number, "*", rank).name) if other != path)
        aside = f" {stale[-1]} is from another step, and is not used." if stale else ""
        warnings.warn(f"{path} {problem}, so rank {rank}'s optimizer state is lost.{aside}", stacklevel=2)
        return None


@contextmanager
def loading_rank_files(items: Iterable[Any], folder: Callable[[], Path]) -> Iterator[None]:
    """While a framework loads the optimizers among these items, add the ranks' files to what it read."""

    def add_files(number: int, topology: Topology, saved: Entry) -> Entry:
        return RankFiles(folder(), topology).complete(saved.get("number", number), saved)

    with ExitStack() as stack:
        for number, engine in enumerate(map(engine_of, filter(has_engine, items))):
            engine.add_rank_files = partial(add_files, number, engine.topology)
            stack.callback(setattr, engine, "add_rank_files", None)
        yield
