"""Replacing a checkpoint's files on all nodes or on none, although each node may have a disk of its own.

Every rank first writes into a staging folder. Once all have done so, each leaves a mark and moves its files into place.
If a job dies in between, a mark on any disk tells the next load to finish the move on all of them.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lightning_demo.checkpoint.folders import flush_to_disk, remove

_STAGING, _MARK = ".saving_", ".committed_"
_MARKED_BY_FORMAT_1 = ".saved_"


class Staging:
    """``home`` holds the staging folders and the marks. The files belong in ``target``, on the same disk."""

    def __init__(self, home: Path, target: Path, save_id: str, rank: int) -> None:
        self.path, self._mark, self._target = home / f"{_STAGING}{save_id}_{rank}", home / f"{_MARK}{save_id}", target
        for stale in (*home.glob(f"{_STAGING}*"), *home.glob(f"{_MARK}*")):
            if save_id not in stale.name:
                remove(stale)
        self.path.mkdir(parents=True, exist_ok=True)

    def flush(self) -> None:
        for path in filter(Path.is_file, self.path.rglob("*")):
            flush_to_disk(path)

    def commit(self) -> None:
        """Call it once every rank has flushed."""
        self._mark.touch()
        _move_in(self.path, self._target)

    def close(self) -> None:
        """Call it once every rank has committed."""
        self._mark.unlink(missing_ok=True)


def committed_saves(home: Path) -> list[str]:
    """Those that this disk shows to have been cut short while their files were moved into place."""
    return [mark.name.removeprefix(_MARK) for mark in home.glob(f"{_MARK}*")]


def finish_saves(home: Path, target: Path, committed: Collection[str], only: str | None = None) -> None:
    """``only`` is the name of the checkpoint's one file, if ``target`` holds other files too."""
    prefixes = (_MARKED_BY_FORMAT_1, *(f"{_STAGING}{save_id}_" for save_id in committed))
    for staged in home.glob(".*"):
        if staged.name.startswith(prefixes) and not staged.is_symlink():
            _move_in(staged, target, only)


def _move_in(staged: Path, target: Path, only: str | None = None) -> None:
    """Several ranks may do this at once. A checkpoint that is being loaded may replace no file but its own."""
    for parent, _, names in os.walk(staged):
        for path in (Path(parent, name).relative_to(staged) for name in names):
            if only in (None, str(path)) and (target / path).parent.resolve().is_relative_to(target.resolve()):
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    os.replace(staged / path, target / path)
    shutil.rmtree(staged, ignore_errors=True)
