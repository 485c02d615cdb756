"""What the sandboxes have in common."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

SHARED_MEMORY = Path("/dev/shm")


class Sandbox:
    """It lasts for one command. This class itself holds nothing back, for a user who has said that writing is fine.

    ``scratch`` is an empty folder for the sandbox's own use. Only the ``writable`` paths may really change.
    """

    description = "The script may change any file."
    advice = ""  # for a command that was refused a write

    def __init__(self, scratch: Path, writable: Sequence[Path]) -> None:
        self._scratch, self._writable, self._cwd = scratch, writable, Path.cwd()

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: IO[Any]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            command,
            env={**environment, "TMPDIR": str(self._temporary_folder())},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=self._enter_or_exit,
        )

    def obstacle(self) -> str:
        """Why it cannot work here, or "" if it can. It tries, so use another instance for the command."""
        tried = subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=self._enter_or_exit, capture_output=True)
        return os.fsdecode(tried.stderr).strip() or f"status {tried.returncode}" if tried.returncode else ""

    def _temporary_folder(self) -> Path:
        """The command is killed, and so removes none of its temporary files itself."""
        return self._scratch

    def _enter(self) -> None:
        """Confine the calling process, which is about to become the command."""

    def _enter_or_exit(self) -> None:
        try:
            self._enter()
        except OSError as error:  # subprocess would drop its message
            os.write(2, os.fsencode(f"{error if error.filename else error.strerror}\n"))
            os._exit(126)
