"""The system calls that Python lacks. Each raises ``OSError`` with its name if the kernel refuses."""

import ctypes
import os
import struct

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000

# Few C libraries wrap these. Calls this new have one number on all architectures.
_NUMBERS = {
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1


def call(name: str, *arguments: int | str | bytes | None) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if name in _NUMBERS:
        arguments = (_NUMBERS[name], *arguments)
    result: int = getattr(libc, "syscall" if name in _NUMBERS else name)(*map(_for_c, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def mount(source: str | None, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def make_read_only(mount_point: str) -> None:
    """And the mounts below it."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("mount_setattr", _AT_FDCWD, mount_point, _AT_RECURSIVE, attributes, len(attributes))


def _for_c(argument: int | str | bytes | None) -> ctypes.c_long | bytes | None:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return os.fsencode(argument) if isinstance(argument, str) else argument
