"""Writes and removes Lightning's checkpoints, so that at every instant all nodes have one whole checkpoint."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_demo.runtime.folders import Folder, local_path, remove, write_atomically
from lightning_demo.runtime.saving import Save
from lightning_demo.runtime.shard_files import has_shards
from lightning_demo.runtime.staging import committed_saves, finish_saves


def rank_folder(path: Any) -> Folder:
    return Folder(f"{path}.ranks")


class Writer:
    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, ()

    def write_single_file(self, strategy: Any, save: Save, contents: Any, path: Any, options: Any) -> None:
        if save.is_after_failure and rank_folder(path).names("*"):
            path = save.beside(path)
        io, local = strategy.checkpoint_io, local_path(path)
        if strategy.is_global_zero and _is_plain(io) and local:
            # Lightning's own writer goes through the system's temporary folder, and from another disk that is a copy.
            write_atomically(local, lambda to: io.save_checkpoint(contents, to, options))
        elif strategy.is_global_zero:
            io.save_checkpoint(contents, path, storage_options=options)

    def write_with_parts(self, strategy: Any, save: Save, contents: Any, path: Any, options: Any) -> None:
        folder, io, local = rank_folder(path), strategy.checkpoint_io, local_path(path)
        sharded = {key: value for key, value in contents.items() if has_shards(value)}
        contents = contents | dict(zip(sharded, save.write_parts(folder, [*sharded.values()]), strict=True))
        writes = strategy.local_rank == 0 if local else strategy.is_global_zero
        # AsyncCheckpointIO does not say when a file is complete, so our own thread does its work.
        if is_async := any(cls.__name__ == "AsyncCheckpointIO" for cls in type(io).__mro__):
            io, save.is_in_background = io.checkpoint_io, True
            contents = writes and apply_to_collection(contents, Tensor, lambda tensor: tensor.detach().clone())

        def write_main_file() -> None:
            if writes and local and folder.local and _is_plain(io):
                io.save_checkpoint(contents, save.stage(folder.local, local.parent) / local.name, options)
            elif writes:  # another plugin may not write to the path that it is given, so its file cannot be moved
                io.save_checkpoint(contents, path, storage_options=options)
            save.commit()
            save.finish()

        self._run(write_main_file, is_async)

    def remove(self, path: Any) -> None:
        """With its parts, and only once the saves before this call are complete."""

        def remove_both() -> None:
            remove(path)
            remove(f"{path}.ranks")

        self._run(remove_both, in_background=bool(self._pending))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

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
    if (own := local_path(path)) is None:
        return path
    for name, committed in gather((own.name, committed_saves(Path(f"{own}.ranks")))):
        for each in (own, own.with_name(name)):
            finish_saves(Path(f"{each}.ranks"), each.parent, committed)
        path = own.with_name(name) if committed and own.with_name(name).exists() else path
    return path


def _is_plain(io: Any) -> bool:
    return type(io).__name__ == "TorchCheckpointIO"
