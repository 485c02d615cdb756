"""Sends a Python process's writes to a scratch folder, from which it also reads them back."""

import builtins
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM = ("/dev", "/proc", "/sys", "/run")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")
_stat, _lstat, _mkdir, _listdir = os.stat, os.lstat, os.mkdir, os.listdir


class Overlay:
    """A file's *copy* is at its absolute path below ``root``. Caches and the ``writable`` paths have none."""

    def __init__(self, root: str, writable: Sequence[str]) -> None:
        caches = [os.path.expanduser("~/.cache"), os.path.expanduser("~/.triton"), *map(os.getenv, _CACHE_VARIABLES)]
        self._root = root
        self._direct = tuple(os.path.abspath(each) + os.sep for each in (root, *_SYSTEM, *caches, *writable) if each)

    def install(self) -> None:
        builtins.open = io.open = self._around_open(io.open)
        os.open = self._around_os_open(os.open)
        for name in ("stat", "lstat", "access", "readlink", "scandir"):
            setattr(os, name, self.redirected(getattr(os, name), self.to_read))
        for name in ("chmod", "chown", "utime", "truncate"):
            setattr(os, name, self.redirected(getattr(os, name), functools.partial(self.to_write, keeps=True)))
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
            setattr(owner, name, self._around_removal(getattr(owner, name)))
        for name in ("rename", "replace", "link"):
            setattr(os, name, self._around_move(getattr(os, name)))
        os.symlink, os.listdir = self.redirected(os.symlink, self.to_write, place=1), self._listdir
        os.mkdir = self.redirected(os.mkdir, self._to_make)
        sys.addaudithook(self._refuse_what_got_past)

    def to_read(self, path: Any) -> Any:
        """A folder that exists in both places is the original."""
        copy = self._copy_of(path)
        return copy if copy and _exists(copy) and not _is_folder(path) else path

    def to_write(self, path: Any, keeps: bool = False) -> Any:
        """``keeps``: the file's contents matter."""
        if not (copy := self._copy_of(path)):
            return path
        if _is_folder(path):
            _make_folders(copy)
        elif _is_folder(os.path.dirname(os.path.abspath(path))):
            _make_folders(os.path.dirname(copy))
            if keeps and _exists(path) and not _exists(copy):
                shutil.copyfile(path, f"{copy}.{os.getpid()}")
                os.replace(f"{copy}.{os.getpid()}", copy)
        return copy

    def redirected(
        self, function: Callable[..., Any], choose: Callable[[Any], Any], place: int = 0, name: str = ""
    ) -> Any:
        """The function, with ``choose`` applied to its argument of that place or name."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None and len(args) > place:
                args = (*args[:place], choose(args[place]), *args[place + 1 :])
            elif name in kwargs:
                kwargs[name] = choose(kwargs[name])
            return function(*args, **kwargs)

        return _like(function, call)

    def _copy_of(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        is_direct = (whole + os.sep).startswith(self._direct) or "__pycache__" in whole
        return None if is_direct else self._root + whole

    def _to_make(self, path: Any) -> Any:
        return path if _exists(path) else self.to_write(path)

    def _listdir(self, path: Any = ".") -> list[Any]:
        copy = None if isinstance(path, bytes) else self._copy_of(path)
        if not (copy and _is_folder(copy)):
            return _listdir(path)
        return list({*_listdir(copy), *(_listdir(path) if _is_folder(path) else ())})

    def _around_open(self, original: Callable[..., Any]) -> Any:
        def call(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_writing = set(mode) & set("wax+")
            return original(
                self.to_write(file, "w" not in mode) if is_writing else self.to_read(file), mode, *args, **kwargs
            )

        return _like(original, call)

    def _around_os_open(self, original: Callable[..., Any]) -> Any:
        def call(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:
                path = self.to_write(path, not flags & os.O_TRUNC) if flags & _WRITING else self.to_read(path)
            return original(path, flags, *args, **kwargs)

        return _like(original, call)

    def _around_removal(self, original: Callable[..., Any]) -> Any:
        """The user's own file stays, and stays visible."""

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is not None or not (copy := self._copy_of(path)):
                return original(path, *args, **kwargs)
            return original(copy, *args, **kwargs) if _exists(copy) or not _exists(path) else None

        return _like(original, call)

    def _around_move(self, original: Callable[..., Any]) -> Any:
        def call(src: Any, dst: Any, **kwargs: Any) -> Any:
            return original(self.to_write(src, keeps=True), self.to_write(dst), **kwargs)

        return _like(original, call)

    def _refuse_what_got_past(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Some code calls the functions that it had found before they were replaced."""
        if event == "open":
            paths = arguments[:1] if arguments[2] & _WRITING else ()
        elif event == "os.rename":
            paths = arguments[:2]
        else:
            paths = arguments[:1] if event == "os.remove" and arguments[1] in (None, -1) else ()
        for path in paths:
            if self._copy_of(path) and _exists(path):
                raise PermissionError(f"lightning-demo compare keeps the script from changing {path}. See --writable.")


def _like(original: Callable[..., Any], call: Callable[..., Any]) -> Any:
    """A partial, as a function would become a method in a class that holds it, and a built-in does not."""
    wrapper = functools.update_wrapper(functools.partial(call), original)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:
            supported.add(wrapper)
    return wrapper


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: Any) -> bool:
    try:
        return _stat(path).st_mode >> 12 == 4
    except (OSError, ValueError):
        return False


def _make_folders(path: str) -> None:
    os.makedirs(path, exist_ok=True)
