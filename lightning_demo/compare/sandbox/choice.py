"""Finding the sandbox that works on this machine."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_demo.compare.sandbox.base import Sandbox
from lightning_demo.compare.sandbox.landlock import Landlock
from lightning_demo.compare.sandbox.overlay import Overlay


class NoSandbox(Exception):
    pass


def choose_sandbox(writable: Sequence[Path]) -> type[Sandbox]:
    if Path(Path.cwd().anchor) in writable:
        return Sandbox
    obstacles = []
    for kind, name in ((Overlay, "An overlay"), (Landlock, "Landlock")):
        with scratch_folder() as scratch:
            obstacle = kind(scratch, writable).obstacle() if sys.platform == "linux" else "it needs Linux"
        if not obstacle:
            return kind
        obstacles.append(f"{name} does not work here ({obstacle}).")
    raise NoSandbox(
        f"Nothing was run, as nothing would keep the script from changing your files. {' '.join(obstacles)} If the"
        " script may write as it does in a real run, pass --writable /. Or start the container with --cap-add SYS_ADMIN"
        " and --security-opt apparmor=unconfined, which allow an overlay."
    )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For a sandbox. The folder above it is new too, and the command cannot write there."""
    with tempfile.TemporaryDirectory(prefix="compare", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve() / "sandbox"
        scratch.mkdir()
        yield scratch
