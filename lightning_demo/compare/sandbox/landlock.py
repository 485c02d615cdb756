"""Landlock, which needs no privilege and so works in a container. It can refuse a write, but not send it elsewhere."""

import errno
import os
import struct
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from lightning_demo.compare.sandbox import linux
from lightning_demo.compare.sandbox.base import SHARED_MEMORY, Sandbox
from lightning_demo.compare.sandbox.working_copy import WorkingCopy

_LEAST_ABI = 3  # the first that governs truncation
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FILE = _WRITE_FILE | _TRUNCATE
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # removing, making and moving entries of each kind
_ASK_FOR_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
# Libraries take locks in these even to read. Each has its default place in the user's cache folder.
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "HF_HUB_CACHE": None, "HF_DATASETS_CACHE": None}


class Landlock(Sandbox):
    """So that a script can still write its outputs, it runs in a working copy."""

    description = "The script runs in a working copy, and Landlock refuses its writes elsewhere."
    advice = (
        "Landlock refused that write, as it would have changed your own files. Have the script write to a new folder"
        " below the working folder. Or, if it may change that place, pass it as --writable."
    )

    def __init__(self, scratch: Path, writable: Sequence[Path]) -> None:
        super().__init__(scratch, writable)
        self._copy = WorkingCopy(scratch / "copy", writable, left_out=scratch.parent)

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: IO[Any]) -> "subprocess.Popen[bytes]":
        self._cwd = self._copy.add(self._cwd)
        moved = {
            "PWD": self._cwd,
            "XDG_CACHE_HOME": self._scratch / "cache",
            "TRITON_CACHE_DIR": self._scratch / "triton",
        }
        caches = Path(environment.get("XDG_CACHE_HOME") or "~/.cache")
        for name, default in _CACHES.items():
            place = environment.get(name) or (default and caches / default)
            if place:
                moved[name] = self._copy.add(Path(place).expanduser().resolve())
        command = [command[0], *map(self._moved_argument, command[1:])]
        return super().start(command, {**environment, **{name: str(path) for name, path in moved.items()}}, log)

    def _moved_argument(self, argument: str) -> str:
        """A folder that the command names, as in ``--output_dir=/runs/new``, is in the working copy too."""
        flag, equals, value = ("", "", argument) if argument.startswith("/") else argument.partition("=")
        path = Path(value)
        is_new = not os.path.exists(path) and any(map(os.path.isdir, list(path.parents)[:-1]))
        if path.is_absolute() and path.name and (os.path.isdir(path) or is_new):
            return f"{flag}{equals}{self._copy.add(path.resolve())}{'/' * value.endswith('/')}"
        return argument

    def _enter(self) -> None:
        if linux.call("landlock_create_ruleset", None, 0, _ASK_FOR_VERSION) < _LEAST_ABI:
            raise OSError(errno.ENOSYS, "it lets a program truncate files before Linux 6.2")
        self._check_shared_memory()
        ruleset = linux.call("landlock_create_ruleset", struct.pack("Q", _CHANGE_FILE | _CHANGE_FOLDER), 8, 0)
        allowed = dict.fromkeys((Path("/dev"), Path("/proc")), _CHANGE_FILE)
        for path in (self._scratch, SHARED_MEMORY, *self._writable):
            allowed[path] = _CHANGE_FILE | _CHANGE_FOLDER if path.is_dir() else _CHANGE_FILE
        for path, rights in allowed.items():
            rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
            linux.call("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
        linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        linux.call("landlock_restrict_self", ruleset, 0)
        os.chdir(self._cwd)

    def _check_shared_memory(self) -> None:
        """torch and NCCL keep files directly in it, and Landlock cannot allow that without allowing all below."""
        ours = (self._scratch.parent, *self._writable)
        folders = [each for each in SHARED_MEMORY.iterdir() if os.path.isdir(each) and os.access(each, os.W_OK)]
        for folder in [self._cwd] if self._cwd == SHARED_MEMORY else folders:
            if not any(map(folder.is_relative_to, ours)):
                raise OSError(errno.EPERM, f"it cannot protect {folder}, as the ranks need to write to shared memory")
