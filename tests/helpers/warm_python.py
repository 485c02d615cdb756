"""A ``python`` executable that has imported torch already, which takes most of a short script's time.

The executable is a small client. It hands its arguments, environment and open files to a server, which forks and
runs the script. The client passes signals on, and exits as the script did. In the script, ``sys.executable`` is the
client again, so the ranks that a launcher starts are forked too.

The server imports neither Lightning nor Accelerate, so the start-up hook acts on them as in any other Python.
Where a fork could behave differently, as under ``-S`` or another ``PYTHONPATH``, the client runs the real Python.

A second server, forked from the first, imports the frameworks too, for ranks that do not test how they start.
"""

import os
import pickle
import signal
import socket
import sys
from contextlib import suppress

READ_AT_START = "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET"
MAX_FILES = 64
OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Python's 700 slows the frameworks' imports down


def connect(address, arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    stream = connection.makefile("rwb")
    server_environment = pickle.load(stream)
    command = list(arguments)
    while command[0] in ("-u", "-B"):
        del command[0]
    has_other_flags = command[0].startswith("-") and command[0] not in ("-c", "-m")
    if has_other_flags or any(os.environ.get(name) != server_environment.get(name) for name in READ_AT_START):
        os.execv(sys.executable, [sys.executable, *arguments])

    files = [number for number in map(int, os.listdir("/dev/fd")) if _is_inherited(number)]
    socket.send_fds(connection, [b"."], files)
    pickle.dump((command, dict(os.environ), os.getcwd(), files), stream)
    stream.flush()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: connection.send(bytes([number])))
    status = pickle.load(stream)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _is_inherited(file):
    try:
        return os.get_inheritable(file)
    except OSError:  # the listing's own, which is closed by now
        return False


def serve(listener, executable, modules):
    """Returns only in a child, with the command that it is to run."""
    import gc
    import importlib.metadata
    import multiprocessing
    import weakref

    from packaging.version import Version

    gc.disable()
    importlib.import_module("torch._dynamo")
    if Version(importlib.metadata.version("torchmetrics")) >= Version("1.8"):  # the oldest one imports Accelerate
        importlib.import_module("torchmetrics")
    assert not {"accelerate", "lightning", "pytorch_lightning", "lightning_demo"} & sys.modules.keys()
    for name in modules:
        importlib.import_module(name)
    for finalizer in weakref.finalize._registry:  # or every child would unregister torch's operators at its exit
        finalizer.atexit = False
    gc.freeze()  # or every child's collections would visit, and so copy, the modules
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    sys.executable = executable
    multiprocessing.set_executable(executable)
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _supervise(connection)
        connection.close()


def _reap(*_):
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _supervise(connection):
    """Fork the script's process, and stay behind to link it with its client."""
    import threading

    connection.sendall(pickle.dumps(dict(os.environ)))
    greeting, received, _, _ = socket.recv_fds(connection, 1, MAX_FILES)
    if not greeting:  # the client has become the real Python
        os._exit(0)
    with connection.makefile("rb") as stream:
        command, environment, folder, files = pickle.load(stream)
    if not (pid := os.fork()):
        connection.close()
        _renumber(received, files)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        return command

    def pass_signals_on():
        with suppress(ProcessLookupError, ConnectionError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # as the client was

    for file in received:
        os.close(file)
    threading.Thread(target=pass_signals_on, daemon=True).start()
    try:
        connection.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        os._exit(0)


def _renumber(files, numbers):
    import fcntl

    spares = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for spare, number in zip(spares, numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)


def run(target, *arguments):
    """What ``python`` does with these arguments."""
    import runpy
    import types

    import numpy
    import torch

    torch.seed()  # or ranks would start from equal weights by chance of being forked
    numpy.random.seed()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if target == "-m":
        sys.argv[:], sys.path[0] = arguments, os.getcwd()
        runpy._run_module_as_main(arguments[0])
    elif target == "-c":
        sys.argv[:], sys.path[0] = [target, *arguments[1:]], ""
        exec(arguments[0], vars(main))
    else:
        main.__file__ = os.path.abspath(target)
        sys.argv[:], sys.path[0] = [target, *arguments], os.path.dirname(main.__file__)
        with open(target, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        run(*serve(socket.socket(fileno=int(sys.argv[2])), executable=sys.argv[3], modules=sys.argv[4:]))
    else:
        connect(sys.argv[1], sys.argv[2:])
