"""One save by a Trainer or a Fabric."""

from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_demo.optim import checkpoint
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.runtime.job import Job
from lightning_demo.runtime.rank_files import RankFiles, write_atomically
from lightning_demo.runtime.shard_files import has_shards, remove_older_shards, write_shards


def rank_folder(path: Any) -> Path:
    return Path(f"{path}.ranks").expanduser()


def rank_folder_to_load(path: Any) -> Path:
    """``last.ckpt`` may be a link to another checkpoint."""
    folder = rank_folder(path)
    return folder if folder.exists() else rank_folder(Path(str(path)).expanduser().resolve())


class Save:
    """Build it before the model's ``state_dict`` is taken."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.is_together = job.begin_save()
        self._uses_rank_files = self.is_together and (job.job_options.rank_files or job.job_options.shard)
        self._entries: list[Any] = []

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not isinstance(optimizer, WorkerOptimizer):
            return optimizer.state_dict()
        if not self.is_together:
            self._job.warn_of_partial_save()
        elif not self._uses_rank_files:
            optimizer.consolidate_state_dict()
        state_dict = optimizer.state_dict()
        if self._uses_rank_files:
            entry = state_dict[checkpoint.KEY]
            pointer = {"workers": {}, "ranks": {}, "partial": False, "number": len(self._entries)}
            state_dict[checkpoint.KEY] = {**entry, **pointer}
            self._entries.append(entry)
        return state_dict

    def write(self, strategy: Any, contents: dict[str, Any], path: Any, storage_options: Any) -> None:
        if not self._uses_rank_files:
            if strategy.is_global_zero:
                _write(strategy.checkpoint_io, contents, path, storage_options)
            return
        if not _is_local(path):
            raise ValueError(f"rank_files and shard write to each node's file system, but the path is {path}.")
        folder, topology = rank_folder(path), self._job.topology
        sharded = {key: value for key, value in contents.items() if has_shards(value)}
        pointers = dict(zip(sharded, write_shards(list(sharded.values()), folder, topology), strict=True))
        files = RankFiles(folder, topology)
        files.write(self._entries)
        self._job.require("the end of its rank file")
        if strategy.local_rank == 0:
            _write(strategy.checkpoint_io, contents | pointers, path, storage_options)
        self._job.require("the end of a save")
        files.remove_older(self._entries)
        remove_older_shards(folder, pointers.values())


def _write(io: Any, contents: dict[str, Any], path: Any, storage_options: Any) -> None:
    # Lightning's own writer goes through the system's temporary folder, and from another disk that is a plain copy.
    if type(io).__name__ == "TorchCheckpointIO" and _is_local(path):
        write_atomically(Path(path).expanduser(), lambda to: io.save_checkpoint(contents, to, storage_options))
    else:
        io.save_checkpoint(contents, path, storage_options=storage_options)


def _is_local(path: Any) -> bool:
    return isinstance(path, str | Path) and "://" not in str(path)
