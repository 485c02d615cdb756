"""The folder that holds a checkpoint's parts, on a node's disk or at an fsspec URL."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import Path
from typing import Any, BinaryIO

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


def local_path(path: Any) -> Path | None:
    """None for a URL of storage that all nodes share."""
    files, stripped = url_to_fs(str(path))
    return Path(stripped) if isinstance(files, LocalFileSystem) else None


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """A process that is killed while writing leaves the previous file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several machines may write the same file to a shared disk.
    unfinished = path.with_name(f".unfinished.{os.urandom(4).hex()}")
    try:
        write(unfinished)
        flush_to_disk(unfinished)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove(path: Any) -> None:
    """A file or a folder. On a shared disk, another node may be removing it too."""
    files, stripped = url_to_fs(str(path))
    with suppress(OSError):
        local = local_path(path)
        if local is not None and local.is_symlink():
            local.unlink()
        else:
            files.rm(stripped, recursive=True)


class Folder:
    def __init__(self, path: Any) -> None:
        self.local = local_path(path)
        self._url = str(self.local or path)
        self._files, self._path = url_to_fs(self._url)

    def __truediv__(self, name: str) -> str:
        return f"{self._url}/{_checked(name)}"

    def names(self, pattern: str) -> list[str]:
        self._files.invalidate_cache()  # other ranks write here too
        with suppress(FileNotFoundError):
            return sorted(matching((each.rpartition("/")[2] for each in self._files.ls(self._path, False)), pattern))
        return []

    def make(self) -> None:
        self._files.makedirs(self._path, exist_ok=True)

    def save(self, name: str, item: Any) -> None:
        """Under a name that no checkpoint points to yet, as a file that is cut short by a kill stays for a while."""
        try:
            if self.local is not None:
                torch.save(item, self / name)
                flush_to_disk(self.local / name)
            else:
                with self._files.open(f"{self._path}/{name}", "wb") as file:
                    torch.save(item, file)
        except BaseException:
            self.remove([name])  # closing the file has uploaded what there was of it
            raise

    def open(self, name: str) -> BinaryIO:
        return self._files.open(f"{self._path}/{_checked(name)}", "rb")

    def load(self, name: str) -> Any:
        if self.local is not None:
            return torch.load(self / name, map_location="cpu", weights_only=True, mmap=True)
        with self.open(name) as file:
            return torch.load(file, map_location="cpu", weights_only=True)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            remove(f"{self._url}/{name}")


def _checked(name: object) -> str:
    """The names come from checkpoints, and must not lead out of their folder."""
    if not (isinstance(name, str) and re.fullmatch(r"\.?\w[\w.-]*", name)):
        raise ValueError(
            f"The checkpoint names {name!r}, which is not one of its own files, so it is not loaded. Resume from"
            " another checkpoint."
        )
    return name
