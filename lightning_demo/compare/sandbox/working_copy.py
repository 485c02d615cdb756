"""A cheap copy of some folders, in which a script finds all of their files and can write beside them."""

import os
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

# For each folder that is added. What is over these limits is a link, which can be read but not written to.
_MOST_ENTRIES, _MOST_ENTRIES_OF_A_FOLDER = 20_000, 2_000
_MOST_BYTES, _MOST_BYTES_OF_A_FILE = 1 << 30, 1 << 26


class WorkingCopy:
    """A path's copy is at the same path below ``root``, so that ``../data`` still leads to the data.

    The ``writable`` paths are not copied: their links lead to the real ones. Nor is ``left_out``, which holds ``root``.
    """

    def __init__(self, root: Path, writable: Sequence[Path], left_out: Path) -> None:
        self._root, self._linked = root, (*writable, left_out)
        self._bytes_left = 0

    def add(self, folder: Path) -> Path:
        """Returns the path to use in its place. It need not exist, but must be absolute and free of links."""
        if any(map(folder.is_relative_to, self._linked)):
            return folder
        for parent in reversed(folder.parents):
            self._expand(parent)
        waiting, entries_left, self._bytes_left = deque([folder]), _MOST_ENTRIES, _MOST_BYTES
        while waiting and entries_left > 0:  # breadth first, as data sets lie deeper than outputs
            path = waiting.popleft()
            if path != folder and not self._is_worth_copying(path):
                continue
            for entry in self._expand(path):
                entries_left -= 1
                if entry not in self._linked and not os.path.islink(entry):
                    waiting.append(entry) if os.path.isdir(entry) else self._copy_if_small(entry)
        return self._copy_of(folder)

    def _copy_of(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _expand(self, folder: Path) -> list[Path]:
        """Make its copy a real folder of links. Returns its entries."""
        copy, entries = self._copy_of(folder), []
        if not os.path.isdir(folder):
            return []
        with suppress(PermissionError):
            entries = list(folder.iterdir())
        if copy.is_symlink():
            copy.unlink()
        if not copy.exists():
            copy.mkdir()
            for entry in entries:  # a relative link goes on to point within the copy
                (copy / entry.name).symlink_to(entry.readlink() if os.path.islink(entry) else entry)
        return entries

    def _copy_if_small(self, file: Path) -> None:
        copy = self._copy_of(file)
        if not (copy.is_symlink() and os.path.isfile(file) and os.access(file, os.R_OK)):
            return
        size = file.stat().st_size
        if size <= min(_MOST_BYTES_OF_A_FILE, self._bytes_left):
            self._bytes_left -= size
            copy.unlink()
            shutil.copy2(file, copy)

    def _is_worth_copying(self, folder: Path) -> bool:
        """Not a data set of many files, a Python environment, a repository's history or the kernel's own."""
        if folder.name == ".git" or folder.parts[1] in ("proc", "sys", "dev") or not os.access(folder, os.R_OK):
            return False
        with os.scandir(folder) as entries:
            names = {entry.name for entry in islice(entries, _MOST_ENTRIES_OF_A_FOLDER)}
        return len(names) < _MOST_ENTRIES_OF_A_FOLDER and names.isdisjoint(("pyvenv.cfg", "conda-meta"))
