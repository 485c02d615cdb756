"""A checkpoint's optimizer state as one file for each rank, which needs no gather and no shared disk."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_demo.distributed.topology import Topology
from lightning_demo.runtime.folders import Folder
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import Engine, engine_of, has_engine

Entry = Mapping[str, Any]


class RankFiles:
    """The files in a folder. Their names hold the step, so a new save never overwrites what the last one needs."""

    def __init__(self, folder: Folder, topology: Topology) -> None:
        self._folder, self._topology, self._rank = folder, topology, topology.world.rank

    def write(self, entries: Sequence[Entry]) -> None:
        """This rank's entry of each optimizer."""
        for number, entry in enumerate(entries):
            self._folder.save(_name(number, entry["step"], self._rank), entry)

    def older(self, entries: Sequence[Entry]) -> set[str]:
        """This rank's files from other saves, and those of ranks that the job no longer has."""
        names, size = self._folder.names(_name("*", "*", "*")), self._topology.world.size
        ranks = {name: int(name.rpartition("_rank")[2].removesuffix(".pt")) for name in names}
        current = {_name(number, entry["step"], self._rank) for number, entry in enumerate(entries)}
        return {name for name, rank in ranks.items() if rank == self._rank or rank >= size} - current

    def complete(self, number: int, saved: Entry, needs_all: bool = False) -> Entry:
        """The entry from the main file, with the ranks' files that this rank needs."""
        if saved.get("partial", True):  # any file here is from another save
            return saved
        ranks, topology = saved["num_ranks"], self._topology
        needs_all |= (ranks, saved["num_workers"]) != (topology.world.size, topology.workers)
        wanted = [rank for rank in (range(ranks) if needs_all else [self._rank]) if rank not in saved["ranks"]]
        found = {rank: entry for rank in wanted if (entry := self._read(number, saved["step"], rank))}
        merged = checkpoint.merge([*found.values(), saved])
        # A worker that lacks one of its ranks' files is left out whole.
        for rank in set(wanted) - set(found):
            merged["workers"].pop(rank * saved["num_workers"] // ranks, None)
        return merged

    def _read(self, number: int, step: int, rank: int) -> Entry | None:
        name = _name(number, step, rank)
        try:
            entry: Entry = self._folder.load(name)
            if entry["step"] == step and rank in entry["ranks"]:
                return entry
            problem = f"holds step {entry['step']} of rank {min(entry['ranks'])}"
        except Exception as error:  # what a damaged archive raises depends on where it was cut
            problem = f"cannot be read ({type(error).__name__})" if self._folder.names(name) else "is missing"
        stale = [other for other in self._folder.names(_name(number, "*", rank)) if other != name]
        aside = f" {stale[-1]} is from another step, and is not used." if stale else ""
        warnings.warn(
            f"{self._folder / name} {problem}, so rank {rank}'s optimizer state is lost.{aside}", stacklevel=2
        )
        return None


def _name(number: int | str, step: int | str, rank: int | str) -> str:
    return f"optimizer{number}_step{step}_rank{rank}.pt"


@contextmanager
def loading_rank_files(items: Iterable[Any], folder: Callable[[], Folder]) -> Iterator[None]:
    """While a framework loads the optimizers among these items, add the ranks' files to what it read."""

    def add_files(number: int, engine: Engine, saved: Entry) -> Entry:
        # Without two hops, the workers take on what each tile's owner had kept.
        changes_exchange = saved.get("settings", {}).get("exchange", "auto") != engine.rule.settings()["exchange"]
        return RankFiles(folder(), engine.topology).complete(saved.get("number", number), saved, changes_exchange)

    with ExitStack() as stack:
        for number, engine in enumerate(map(engine_of, filter(has_engine, items))):
            engine.add_rank_files = partial(add_files, number, engine)
            stack.callback(setattr, engine, "add_rank_files", None)
        yield
