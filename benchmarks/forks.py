"""Running a function as if it were a script. Its process is forked, so that the imports are paid for once."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from lightning_demo.distributed import context


def fork_script(
    script: Callable[[], None], enter_host: Callable[[], None], folder: Path, environment: Mapping[str, str], log: Path
) -> int:
    """Returns its process id."""
    log.write_text("")
    sys.stdout.flush()
    pid, status = os.fork(), 1
    if pid:
        return pid
    try:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        enter_host()
        os.chdir(folder)
        os.environ.update(environment)
        script()
        status = 0
    except BaseException as error:
        traceback.print_exc()
        sys.last_value = error
    finally:
        # End as the interpreter would, without returning into the parent's code.
        try:
            context.leave()
        finally:
            os._exit(status)
