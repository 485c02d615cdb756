"""Writes and removes Lightning's checkpoints, so that at every instant all nodes have one whole checkpoint."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_demo.checkpoint.folders import Folder, flush_to_disk, local_path, remove
from lightning_demo.checkpoint.leftovers import Claim, remove_leftovers
from lightning_demo.checkpoint.saving import Save
from lightning_demo.checkpoint.shard_files import has_shards
from lightning_demo.checkpoint.staging import committed_saves, finish_saves


def rank_folder(path: Any) -> Folder:
    return Folder(f"{path}.ranks")


class Writer:
    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()
        self._tidied: set[Path] = set()
        self._written_to: dict[str, Any] = {}  # where that is not the path that this rank was given

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()

    def write_single_file(self, strategy: Any, save: Save, contents: Any, path: Any, options: Any) -> None:
        if save.is_after_failure and self.has_parts(path):
            path = save.beside(path)
        save.require_whole()
        if not save.is_first:
            return
        io, local = strategy.checkpoint_io, local_path(path)
        if local is None or not _is_plain(io):
            io.save_checkpoint(contents, path, storage_options=options)
            return
        # Lightning's own writer goes through the system's temporary folder, and from another disk that is a copy.
        with closing(self._claim(local, save, strategy.global_rank)) as claim:
            io.save_checkpoint(contents, claim.path, options)
            flush_to_disk(claim.path)
            os.replace(claim.path, local)
        remove(f"{local}.ranks")  # of the checkpoint that this one has replaced

    def write_with_parts(self, strategy: Any, save: Save, contents: Any, asked: Any, path: Any, options: Any) -> None:
        """``asked`` is the path by which this rank's script knows the checkpoint."""
        if str(asked) != str(path):
            self._written_to[str(asked)] = path
        folder, io, local = rank_folder(path), strategy.checkpoint_io, local_path(path)
        claim = self._claim(local, save, strategy.global_rank) if local and strategy.local_rank == 0 else None
        sharded = {key: value for key, value in contents.items() if has_shards(value)}
        contents = contents | dict(zip(sharded, save.write_parts(folder, [*sharded.values()]), strict=True))
        # Each disk gets a copy, except under Ray, which would upload all of them to one name.
        needs_copy = claim is not None and not (save.shares_rank_0s_disk or strategy.is_under_ray)
        writes = save.is_first or needs_copy
        # AsyncCheckpointIO does not say when a file is complete, so our own thread does its work.
        is_async = _is_async(io) and save.may_be_in_background
        io = io.checkpoint_io if _is_async(io) else io
        if is_async:
            save.is_in_background = True
            contents = writes and apply_to_collection(contents, Tensor, lambda tensor: tensor.detach().clone())

        def write_main_file() -> None:
            if writes and local and folder.local and _is_plain(io):
                io.save_checkpoint(contents, save.stage(folder.local, local.parent) / local.name, options)
            elif writes:  # another plugin may not write to the path that it is given, so its file cannot be moved
                io.save_checkpoint(contents, path, storage_options=options)
            save.commit()
            save.finish()
            if claim is not None:
                claim.close()

        self._run(write_main_file, is_async)

    def has_parts(self, path: Any) -> bool:
        return bool(rank_folder(self._written_to.get(str(path), path)).names("*"))

    def remove(self, path: Any) -> None:
        """With its parts, and only once the saves before this call are complete."""
        path = self._written_to.pop(str(path), path)

        def remove_both() -> None:
            remove(path)
            remove(f"{path}.ranks")

        self._run(remove_both, in_background=bool(self._pending))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _claim(self, path: Path, save: Save, rank: int) -> Claim:
        if path.parent not in self._tidied:  # once, as a later save may find an earlier one still in the background
            self._tidied.add(path.parent)
            remove_leftovers(path.parent, save.id)
        return Claim(path, save.id, rank)

    def _run(self, work: Callable[[], None], in_background: bool) -> None:
        while self._pending and (self._pending[0].done() or not in_background):
            self._pending.popleft().result()
        if not in_background:
            work()
            return
        self._executor = self._executor or ThreadPoolExecutor(1, "lightning-demo writer")
        earlier = list(self._pending)[-1:]

        def unless_the_earlier_failed() -> None:
            for each in earlier:
                each.result()
            work()

        self._pending.append(self._executor.submit(unless_the_earlier_failed))


def finish_interrupted_save(path: Any, gather: Callable[[Any], Sequence[Any]]) -> Any:
    """Returns the path to load. It has another rank's file name, if that rank found a newer save that was cut short."""
    own = local_path(path)
    if own is None:
        return path
    for name, committed in gather((own.name, committed_saves(Path(f"{own}.ranks")))):
        for each in (own, own.with_name(name)):
            finish_saves(Path(f"{each}.ranks"), each.parent, committed, only=each.name)
        path = own.with_name(name) if committed and own.with_name(name).exists() else path
    return path


def path_beside_rank_0s(own: Any, first: str, keeps_folder: bool) -> Any:
    """Rank 0's path, or with ``keeps_folder`` its file name in this rank's folder."""
    if str(own) == first:
        return own
    return os.path.join(os.path.dirname(own), os.path.basename(first)) if keeps_folder else first


def writes_to_its_path(io: Any) -> bool:
    return _is_plain(io.checkpoint_io if _is_async(io) else io)


def _is_async(io: Any) -> bool:
    return any(cls.__name__ == "AsyncCheckpointIO" for cls in type(io).__mro__)


def _is_plain(io: Any) -> bool:
    return type(io).__name__ == "TorchCheckpointIO"
