"""Removing what a killed save has left beside a checkpoint, whose name no later save may use again.

A save holds a lock in a hidden folder. The lock ends with its process, so it tells a dead save from another job's.
"""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lightning_demo.checkpoint.folders import remove
from lightning_demo.checkpoint.staging import committed_saves

_UNFINISHED, _LOCK = ".unfinished.", ".lock"
_NO_LOCK = (OSError, NotImplementedError)  # another process has it, or the file system has no locks


class Claim:
    """Says that a save to ``target`` is under way. The save may write to ``path`` first, and then move that file."""

    def __init__(self, target: Path, save_id: str, rank: int) -> None:
        self.path = target.with_name(f"{_UNFINISHED}{save_id}_{rank}") / target.name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path.with_name(_LOCK), thread_local=False)
        with suppress(*_NO_LOCK):
            self._lock.acquire(timeout=0)
        self.path.touch()

    def close(self) -> None:
        self._lock.release()
        remove(self.path.parent)


def remove_leftovers(folder: Path, save_id: str) -> None:
    """Of saves other than this one."""
    for claim in folder.glob(f"{_UNFINISHED}*"):
        if save_id not in claim.name and not claim.is_symlink():
            with suppress(*_NO_LOCK):
                _remove_if_dead(claim)


def _remove_if_dead(claim: Path) -> None:
    names = [each.name for each in claim.iterdir() if each.name != _LOCK]
    if not names:
        return  # its save may be about to take the lock
    with FileLock(claim / _LOCK, timeout=0):
        for name in names:
            parts = claim.with_name(f"{name}.ranks")
            if not (claim.with_name(name).exists() or committed_saves(parts)):
                remove(parts)
    remove(claim)
