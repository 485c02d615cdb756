"""A checkpoint's optimizer state as one file for each rank, which needs no gather and no shared disk."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor

from lightning_demo.checkpoint.folders import Folder
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.job_parts import job_parts_of
from lightning_demo.optim.migrations import save_id_of
from lightning_demo.optim.rank_parameters import rank_parameters_of
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import Engine, engine_of, has_engine

Entry = Mapping[str, Any]

_PATTERN = "optimizer*_step*_rank*.pt"


class RankFiles:
    """The files in a folder. Their names hold the save's id, so a save never overwrites what another one needs."""

    def __init__(self, folder: Folder, topology: Topology) -> None:
        self._folder, self._topology, self._rank = folder, topology, topology.world.rank

    def write(self, entries: Sequence[Entry]) -> None:
        """This rank's entry of each optimizer."""
        for number, entry in enumerate(entries):
            self._folder.save(_name(number, entry, self._rank), entry)

    def survey(self, save_id: str) -> tuple[list[int], set[str]]:
        """The ranks that have written this save's files to this disk, and the files of other saves."""
        names = set(self._folder.names(_PATTERN))
        current = {name for name in names if f"_{save_id}_rank" in name}
        return sorted(int(name.rpartition("_rank")[2].removesuffix(".pt")) for name in current), names - current

    def complete(self, number: int, saved: Entry, needs_all: bool = False) -> tuple[Entry, list[str]]:
        """The entry from the main file with the ranks' files that this rank needs, and what is wrong with any."""
        ranks, workers, topology = saved["num_ranks"], saved["num_workers"], self._topology
        needs_all |= (ranks, workers) != (topology.world.size, topology.workers)
        wanted = [rank for rank in (range(ranks) if needs_all else [self._rank]) if rank not in saved["ranks"]]
        condense = _Condenser(topology, workers)
        merged = condense(saved) if needs_all else checkpoint.merge([saved])
        problems: dict[int, str] = {}
        for rank in wanted:
            entry = self._read(number, saved, rank)
            if isinstance(entry, str):
                problems[rank] = entry
            else:
                merged = checkpoint.merge([merged, condense(entry) if needs_all else entry])
            del entry  # before the next one is read
        for rank in problems:  # a worker that lacks one of its ranks' files is left out whole
            merged["workers"].pop(rank * workers // ranks, None)
        return merged, list(problems.values())

    def _read(self, number: int, saved: Entry, rank: int) -> Entry | str:
        """The file's entry, or why it cannot be used."""
        name = _name(number, saved, rank)
        path = self._folder / name
        try:
            entry: Entry = self._folder.load(name)
            if (save_id_of(entry), entry["step"]) != (save_id_of(saved), saved["step"]):
                return f"{path} is from another save, at step {entry['step']}"
            return entry if rank in entry["ranks"] else f"{path} holds the state of rank {min(entry['ranks'])}"
        except FileNotFoundError:
            return f"{path} is missing"
        except Exception as error:  # what a damaged archive raises depends on where it was cut
            return f"{path} cannot be read ({type(error).__name__})"


class _Condenser:
    """Lets a rank read every rank's file, with memory that does not grow with their number.

    A worker goes on from its own state or from the workers' mean. So the other workers' tensors all become one running
    mean, and of what else they saved, one worker's is kept.
    """

    def __init__(self, topology: Topology, saved_workers: int) -> None:
        self._rank, self._worker = topology.world.rank, topology.worker % saved_workers
        self._keeps_own = saved_workers == topology.workers
        self._means: dict[tuple[Any, ...], Tensor] = {}
        self._counts: Counter[tuple[Any, ...]] = Counter()

    def __call__(self, entry: Entry) -> dict[str, Any]:
        kept = {**entry, "workers": {}}
        kept["ranks"] = {rank: each if rank in (0, self._rank) else {} for rank, each in entry["ranks"].items()}
        if "optimizers" in entry:  # the first worker's stands in for one that is missing
            kept["optimizers"] = {w: each for w, each in entry["optimizers"].items() if w in (0, self._worker)}
        kept = deepcopy(kept)  # any tensor of a file would keep all of it mapped into memory
        for worker, state in entry["workers"].items():
            is_own = self._keeps_own and worker == self._worker
            kept["workers"][worker] = deepcopy(state) if is_own else self._add_to_means(state, ())
        return kept

    def _add_to_means(self, item: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(item, Mapping):
            return {key: self._add_to_means(value, (*path, key)) for key, value in item.items()}
        if not (isinstance(item, Tensor) and item.is_floating_point()):
            return deepcopy(item)
        key = (*path, item.shape)
        term = item.to("cpu", torch.promote_types(item.dtype, torch.float32), copy=key not in self._means)
        self._counts[key] += 1
        return self._means.setdefault(key, term).lerp_(term, 1 / self._counts[key])


def _name(number: int, entry: Entry, rank: int) -> str:
    parts = f"optimizer{number}", f"step{entry['step']}", save_id_of(entry), f"rank{rank}"
    return "_".join(filter(None, parts)) + ".pt"


class _Job(Protocol):
    def gather_if_all_arrive(self, topic: str, item: Any) -> list[Any]: ...


class RankFileLoader:
    """Adds the ranks' files to each checkpoint entry that one of a job's optimizers loads."""

    def __init__(self, job: _Job, allows_missing: bool) -> None:
        self._job, self._allows_missing = job, allows_missing
        self.last_read: Folder | None = None  # of a checkpoint that the framework has handed to the script

    def serve(self, engine: Engine) -> None:
        """For a script that reads the main file, and calls ``load_state_dict`` itself."""
        job_parts_of(engine).add_rank_files = partial(self._add_files, ref(engine.optimizer), 0, None)

    @contextmanager
    def loading(self, items: Iterable[Any], folder: Callable[[], Folder]) -> Iterator[None]:
        """Wrap a framework's load of the optimizers among these items."""
        optimizers = list(filter(has_engine, items))
        for number, engine in enumerate(map(engine_of, optimizers)):
            job_parts_of(engine).add_rank_files = partial(self._add_files, ref(engine.optimizer), number, folder)
        try:
            yield
        finally:
            for optimizer in optimizers:
                self.serve(engine_of(optimizer))
        for optimizer in optimizers:  # last, as the framework may have given every rank rank 0's
            own = rank_parameters_of(engine_of(optimizer).optimizer)
            if own is not None:
                own.restore_weights()

    def _add_files(
        self, optimizer: "ref[Any]", number: int, folder: Callable[[], Folder] | None, saved: Entry
    ) -> Entry:
        engine = engine_of(optimizer())
        if saved.get("partial", True) or len(saved["ranks"]) == saved["num_ranks"] or "is_completed" in saved:
            return saved  # it points to no files
        # Without two hops, the workers take on what each tile's owner had kept.
        changes_exchange = saved["settings"].get("exchange", "auto") != engine.rule.settings().get("exchange", "auto")
        files = RankFiles(folder() if folder else self._find_folder(saved), engine.topology)
        entry, problems = files.complete(saved.get("number", number), saved, changes_exchange)
        self._stop_unless_whole(problems)
        return {**entry, "is_completed": True}

    def _find_folder(self, saved: Entry) -> Folder:
        """A checkpoint's word on where it was written is followed only on a disk, and only to this save's files."""
        save_id = save_id_of(saved)
        if self.last_read is not None and (save_id is None or self.last_read.names(f"*_{save_id}_rank*")):
            return self.last_read
        written_to = str(saved.get("written_to", ""))
        is_on_disk = os.path.isabs(written_to) and not any(mark in written_to for mark in ("::", "://"))
        return Folder(written_to if is_on_disk else ".")

    def _stop_unless_whole(self, own_problems: list[str]) -> None:
        found = [own_problems]
        with suppress(ReferenceError):  # the script has kept only the optimizer
            found = self._job.gather_if_all_arrive("a load of rank files", own_problems)
        problems = list(dict.fromkeys(problem for each in found for problem in each))
        if problems and not self._allows_missing:
            more = f", and {len(problems) - 1} more file(s) cannot be used" if len(problems) > 1 else ""
            raise RuntimeError(
                f"The checkpoint lacks a part of its optimizer state: {problems[0]}{more}. Keep the rank files with"
                " the checkpoint, and let the framework load it. On another number of workers, every node needs all of"
                " them. To go on without that state, set allow_missing_ranks=True."
            )
        if own_problems:
            warnings.warn(f"{'; '.join(own_problems)}, so that optimizer state is left out.", stacklevel=2)
