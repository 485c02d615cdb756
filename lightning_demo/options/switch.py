"""``LIGHTNING_DEMO``, which turns a method on under any launcher."""

import os
from pathlib import Path
from textwrap import indent

from lightning_demo.options import files
from lightning_demo.options.base import Options, did_you_mean
from lightning_demo.options.job import METHODS, SWITCH_VARIABLE, JobOptions

_OFF = ("", "ddp")


def requested() -> str:
    """The setting as the user wrote it, or "" if it asks for no method."""
    value = os.environ.get(SWITCH_VARIABLE, "").strip()
    return "" if value.lower() in _OFF else f"{SWITCH_VARIABLE}={value}"


def read_options() -> tuple[Options, JobOptions]:
    value = os.environ[SWITCH_VARIABLE].strip()
    try:
        if value.lower().replace("-", "").replace("_", "") in METHODS:
            return files.parse_block({"method": value})
        path = Path(value).expanduser()
        if not path.is_file():
            raise ValueError(f"Set it to demo, to mtdao, or to the path of a YAML file.{did_you_mean(value, METHODS)}")
        os.environ[SWITCH_VARIABLE] = str(path.absolute())  # for children that start in another directory
        text = files.read_text(path)
        # Without the block's name, the whole file is its contents.
        found = files.parse_if_ours(text if files.BLOCK in text else f"{files.BLOCK}:\n{indent(text, '  ')}", ())
        if found is None:
            raise ValueError(f"The file has no {files.BLOCK} block at its top level.")
        return files.parse_block(files.fsdp_as_shard(found)[files.BLOCK])
    except (OSError, TypeError, ValueError) as error:
        raise SystemExit(files.shortened(f"{requested()}: {error}")) from None
