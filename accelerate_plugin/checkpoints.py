"""A checkpoint folder.

Accelerate and the Trainer write rank 0's optimizer alone. Every other rank adds a file under ``demo_ranks``.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import load_state_dict
from torch.nn import Module

from accelerate_plugin.patches import prepared_optimizers
from accelerate_plugin.schedule import loop_plan, write_plan
from accelerate_plugin.session import job_of, require_session
from lightning_demo.checkpoint.folders import Folder, remove, write_atomically
from lightning_demo.checkpoint.saving import Save
from lightning_demo.checkpoint.shard_files import has_shards, read_shards
from lightning_demo.checkpoint.staging import committed_saves, finish_saves
from lightning_demo.optim.state_dicts import add_to_next_entry
from lightning_demo.replicas.sharding import is_sharded

_RANK_FOLDER = "demo_ranks"
_SHARDS_FILE = "demo_shards.json"  # for each model, where its weights are
_REPLACING_MARK = ".being_replaced"  # by a save that cannot write its files beside the old ones first
_TOTALS_FILE = "demo_savings.pt"  # written last, so it also shows that a save was completed


class FolderSave(Save):
    """``on_each_node``: every node's first rank writes the framework's files."""

    def __init__(self, accelerator: Any, on_each_node: bool) -> None:
        super().__init__(require_session(accelerator).job)
        self._accelerator, self._optimizers = accelerator, prepared_optimizers(accelerator)
        self._has_rank_file = self.is_together and (not self.is_first or on_each_node)
        self._writes_main_files = accelerator.is_local_main_process if on_each_node else self.is_first
        if self._optimizers and not self.is_together:
            self.warn_of_partial()

    def write_ours(self, folder: str | Path, weights: list[Any] | None = None, main_folder: str = "") -> None:
        """If the models' ``weights`` are sharded, they are written here and taken from Accelerate."""
        for optimizer in self._optimizers if self._has_rank_file else ():
            self.state_for_rank_file(optimizer)
        sharded = weights if weights and any(map(has_shards, weights)) else []
        pointers = self.write_parts(_parts_in(folder), sharded)
        sharded.clear()
        for number, optimizer in enumerate(self._optimizers if self.is_together else ()):
            # So that the framework's file points to the ranks' files.
            add_to_next_entry(optimizer, {**self.whereabouts(_parts_in(folder)), "number": number})
        if main_folder and self._writes_main_files:
            write_plan(main_folder, loop_plan(self._accelerator))
        if main_folder and self._writes_main_files and (pointers or Path(folder, _SHARDS_FILE).exists()):
            write_atomically(Path(main_folder, _SHARDS_FILE), lambda to: to.write_text(json.dumps(pointers)))

    def complete(self, folder: str | Path) -> None:
        """Call it once the framework has written its files."""
        self.commit()
        savings = require_session(self._accelerator).savings
        savings.collect(self._optimizers)
        if self._accelerator.is_local_main_process:
            write_atomically(Path(folder, _TOTALS_FILE), lambda path: torch.save(savings.totals(), path))
            Path(folder, _REPLACING_MARK).unlink(missing_ok=True)
        self.finish()
        for optimizer in self._optimizers:
            add_to_next_entry(optimizer, {})

    def number_after_the_newest(self) -> None:
        """Among automatically named checkpoints, the highest number is taken for the newest.

        Accelerate counts from 0 again in each run. A new save would then be the first to be removed, and never loaded.
        """
        project = self._accelerator.project_configuration
        newest = max(_numbered(project.project_dir), default=-1)
        project.iteration = max(project.iteration, max(self.of_each_rank(newest)) + 1)

    def keep_newest(self, project_dir: str, limit: int | None) -> None:
        """Among automatically named checkpoints. Accelerate would remove the old ones before it writes the new one."""
        # A node with a disk of its own has rank files there, whoever writes the main files.
        numbered = _numbered(project_dir) if self._accelerator.is_local_main_process else {}
        # One node's mark shows that all have written their files.
        found = self.of_each_rank([number for number, folder in numbered.items() if _is_complete(folder)])
        complete = sorted({number for each in found for number in each})
        kept = complete if limit is None else complete[-max(limit, 1) :]
        for number in numbered.keys() - kept:
            remove(numbered[number])


def holds_checkpoint(folder: str | Path) -> bool:
    return any(Path(folder).glob("optimizer*"))


def mark_as_being_replaced(folder: Path) -> None:
    if holds_checkpoint(folder):
        (folder / _REPLACING_MARK).touch()


def finish_interrupted_save(accelerator: Any, folder: str | Path) -> None:
    home = Path(folder).expanduser()
    finish_saves(home, home, {each for found in _gather(accelerator, committed_saves(home)) for each in found})


def newest_completed(accelerator: Any) -> str | None:
    """Among automatically named checkpoints. Accelerate would take the newest, even if its save was cut short."""
    numbered = _numbered(accelerator.project_dir)
    # One node's mark shows that all have written their files.
    newest = max(_gather(accelerator, max((n for n in numbered if _is_complete(numbered[n])), default=-1)))
    return None if newest < 0 else str(Path(accelerator.project_dir, "checkpoints", f"checkpoint_{newest}"))


def _gather(accelerator: Any, item: Any) -> list[Any]:
    job = job_of(accelerator)
    return job.gather_if_all_arrive("a load", item) if job else [item]


def _numbered(project_dir: str) -> dict[int, Path]:
    folders = Path(project_dir, "checkpoints").glob("checkpoint_*")
    by_ending = {each.name.removeprefix("checkpoint_"): each for each in folders}
    return {int(ending): each for ending, each in by_ending.items() if ending.isdecimal()}


def _is_complete(folder: Path) -> bool:
    is_from_ddp = any(folder.glob("*")) and not (folder / _RANK_FOLDER).exists()
    return is_from_ddp or (folder / _TOTALS_FILE).exists()


def _parts_in(folder: str | Path) -> Folder:
    return Folder(Path(folder, _RANK_FOLDER))


def load_shards(models: list[Module], folder: str | Path) -> None:
    """If the weights were saved in shards, or are to go into shards, load them in Accelerate's place."""
    path = Path(folder, _SHARDS_FILE)
    pointers = json.loads(path.read_text()) if path.exists() else []
    if pointers:
        if len(pointers) != len(models):
            raise ValueError(
                f"{folder} holds {len(pointers)} model(s), but {len(models)} were prepared. Prepare as many."
            )
        for pointer, model in zip(pointers, models, strict=True):
            model.load_state_dict(read_shards(pointer, _parts_in(folder), model))
        models.clear()
    elif any(map(is_sharded, models)):  # safetensors' own loader cannot look into shards
        for number, model in enumerate(models):
            _load_whole(model, Path(folder), f"_{number}" if number else "")
        models.clear()


def _load_whole(model: Module, folder: Path, suffix: str) -> None:
    path = folder / f"model{suffix}.safetensors"
    saved = load_state_dict(str(path if path.exists() else folder / f"pytorch_model{suffix}.bin"))
    # Of tied weights, the file has one.
    own = model.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): value for name, value in saved.items() if name in own}
    model.load_state_dict({name: by_tensor[id(value)] for name, value in own.items() if id(value) in by_tensor} | saved)


@contextmanager
def loading(accelerator: Any, folder: Callable[[], str | Path]) -> Iterator[None]:
    """While the framework loads the optimizers, add the ranks' files to what it read."""
    job, optimizers = job_of(accelerator), prepared_optimizers(accelerator)
    with job.rank_files.loading(optimizers, lambda: _parts_in(folder())) if job else nullcontext():
        yield
    if any(_gather(accelerator, Path(folder(), _REPLACING_MARK).exists())):
        raise RuntimeError(
            f"Another run began to save over {folder()} and did not finish, so its weights and its optimizer state may"
            " come from different runs. Resume from another checkpoint."
        )
    totals = Path(folder(), _TOTALS_FILE)
    if totals.exists():
        require_session(accelerator).savings.restore(torch.load(totals, weights_only=True))
