"""Running commands as a user would, under a timeout that ends their children too."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import warm_python

ROOT = Path(__file__).parents[2]
DATA, EXAMPLES, SCRIPTS = ROOT / "tests" / "data", ROOT / "examples", ROOT / "tests" / "integration" / "scripts"
ACCELERATE = str(Path(sys.executable).with_name("accelerate"))
TIMEOUT_SECONDS = 240


def plain_environment():
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def start(command, log, cwd=None, env=None):
    environment = plain_environment() | (env or {})
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, stdout=log, stderr=log)


def run_together(*commands, cwd=None, env=None):
    """Each command's exit status and output."""
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace"))
            process = start(command, log, cwd, env)
            stack.callback(end, process)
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


def python(code, *flags, executable=sys.executable, **keywords):
    return succeed(executable, *flags, "-c", code, **keywords)


@contextlib.contextmanager
def warm_python_executable(parent=None, modules=()):
    """The path of a ``python`` that starts in a fraction of the time: see warm_python.py.

    ``parent`` is another such path. The new one adds ``modules`` to its imports, and has it as ``sys.executable``.
    """
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, executable = f"{folder}/socket", Path(folder, "python")
        client = shlex.join([sys.executable, "-IS", warm_python.__file__, address])
        executable.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        executable.chmod(0o755)
        listener.bind(address)
        listener.listen()
        arguments = ["--serve", str(listener.fileno()), parent or executable, *modules]
        command = [parent or sys.executable, "-u", warm_python.__file__, *arguments]
        server = subprocess.Popen(command, env=plain_environment(), pass_fds=[listener.fileno()])
        listener.close()  # so that clients fail, rather than hang, if the server does
        try:
            yield str(executable)
        finally:
            end(server)


def end(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
