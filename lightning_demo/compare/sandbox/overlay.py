"""A private view of the file system, in which every write goes to a layer that is thrown away."""

import errno
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning_demo.compare.sandbox import linux
from lightning_demo.compare.sandbox.base import SHARED_MEMORY, Sandbox

_DEVICES, _KERNEL_FOLDERS = Path("/dev"), (Path("/proc"), Path("/sys"))


class Overlay(Sandbox):
    """The view is built in a mount namespace. A part of it that no overlay can cover is read-only."""

    description = "Whatever the script writes goes to an overlay, which is thrown away."
    advice = (
        "No overlay could cover that place, so it was read-only. If the script may change it, pass it as --writable."
    )

    def _temporary_folder(self) -> Path:
        """The usual one, from which a file can be renamed to wherever it could in a real run."""
        return Path(tempfile.gettempdir())

    def _enter(self) -> None:
        needed = [path for path in (self._cwd, SHARED_MEMORY, self._temporary_folder()) if os.access(path, os.W_OK)]
        # Only root may rename a folder of the lower layer, and only it has the attributes that an overlay uses.
        self._options = "userxattr" if _enter_namespace() else "redirect_dir=on"
        self._mount_points = _mount_points()
        self._root, self._memory = self._scratch / "root", self._scratch / "memory"
        for folder in (self._root, self._memory):
            folder.mkdir()
            linux.mount("tmpfs", str(folder), "tmpfs")
        linux.mount(None, str(self._root), flags=linux.MS_UNBINDABLE)  # or the view would come to hold itself
        self._cover(Path("/"))
        self._bind(self._scratch.parent, read_only=True)
        for path in self._writable:
            self._bind(path, read_only=False)
        os.chroot(self._root)
        os.chdir(self._cwd)
        for path in needed:
            if not os.access(path, os.W_OK):
                raise OSError(errno.EROFS, f"the file system of {path} takes none")

    def _cover(self, path: Path) -> None:
        """Put ``path``, with the mounts below it, into the view."""
        below = [each for each in self._mount_points if path in each.parents]
        if path in _KERNEL_FOLDERS:
            self._bind(path, read_only=False)
        elif path == _DEVICES:  # a device can be written to on a read-only mount
            self._bind(path, read_only=True)
            self._cover(SHARED_MEMORY)
        elif os.path.isdir(path) and self._try_overlay(path):
            for mount_point in below:
                if os.path.exists(mount_point) and not any(each in mount_point.parents for each in below):
                    self._cover(mount_point)
        elif below and os.access(path, os.R_OK | os.X_OK):
            self._cover_entries(path)
        else:
            self._bind(path, read_only=True)

    def _cover_entries(self, path: Path) -> None:
        """In a user namespace, a folder with mounts below it takes no overlay. So it is rebuilt entry by entry."""
        linux.mount("tmpfs", self._in_view(path), "tmpfs")
        for entry in path.iterdir():
            stand_in = Path(self._in_view(entry))
            if os.path.islink(entry):
                stand_in.symlink_to(entry.readlink())
            elif os.path.exists(entry):  # false for another user's FUSE mount
                stand_in.mkdir() if entry.is_dir() else stand_in.touch()
                with suppress(FileNotFoundError):  # it has just been removed
                    self._cover(entry)

    def _try_overlay(self, path: Path) -> bool:
        # A disk cannot hold a layer if it is an overlay itself, as in a container, or is on the network.
        for store in (self._memory,) if path == SHARED_MEMORY else (self._scratch, self._memory):
            with suppress(OSError):
                self._mount_overlay(path, Path(tempfile.mkdtemp(dir=store)))
                return True
        return False

    def _mount_overlay(self, path: Path, layer: Path) -> None:
        upper, work = layer / "upper", layer / "work"
        # A user namespace cannot copy other owners' folders up, so those above the working folder are made here.
        (upper / self._cwd.relative_to(path) if self._cwd.is_relative_to(path) else upper).mkdir(parents=True)
        work.mkdir()
        (layer / "lower").symlink_to(path)  # the options cannot hold a path with a comma or a colon
        os.chdir(layer)
        options = f"lowerdir=lower,upperdir=upper,workdir=work,volatile,{self._options}"
        linux.mount("overlay", self._in_view(path), "overlay", options=options)

    def _bind(self, path: Path, read_only: bool) -> None:
        linux.mount(str(path), self._in_view(path), flags=linux.MS_BIND | linux.MS_REC)
        if read_only:
            linux.make_read_only(self._in_view(path))

    def _in_view(self, path: Path) -> str:
        return f"{self._root}{path}"


def _enter_namespace() -> bool:
    """Returns whether that took a user namespace too."""
    user, group, is_unprivileged = os.geteuid(), os.getegid(), False
    try:
        linux.call("unshare", linux.CLONE_NEWNS)
    except PermissionError:
        linux.call("unshare", linux.CLONE_NEWNS | linux.CLONE_NEWUSER)
        is_unprivileged = True
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    linux.mount(None, "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    return is_unprivileged


def _mount_points() -> set[Path]:
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each))) for each in escaped}
