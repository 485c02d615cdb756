"""Running commands as a user would, under a timeout that ends their children too."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DATA, EXAMPLES, SCRIPTS = ROOT / "tests" / "data", ROOT / "examples", ROOT / "tests" / "integration" / "scripts"
ACCELERATE = str(Path(sys.executable).with_name("accelerate"))
TIMEOUT_SECONDS = 240


def plain_environment():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def run_together(*commands, cwd=None, env=None):
    """Each command's exit status and output."""
    environment = {**plain_environment(), **(env or {})}
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))
            process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=log)
            stack.callback(_end, process)
            running.append((process, log))
        results = []
        for process, log in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            log.seek(0)
            output = log.read()
            assert process.returncode is not None, f"{process.args} hung:\n{output}"
            results.append((process.returncode, output))
        return results


def succeed(*command, **keywords):
    ((status, output),) = run_together(command, **keywords)
    assert status == 0, output
    return output


def python(code, *flags, **keywords):
    return succeed(sys.executable, *flags, "-c", code, **keywords)


def _end(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
