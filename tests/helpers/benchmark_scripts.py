"""Running a benchmark's command line in this process, which has already paid for importing torch."""

import contextlib
import io
import runpy
import sys
from unittest import mock

import torch
from commands import ROOT

BENCHMARKS = ROOT / "benchmarks"


def run_benchmark(name, *arguments):
    """What ``python benchmarks/<name>.py <arguments>`` prints."""
    script, threads = str(BENCHMARKS / f"{name}.py"), torch.get_num_threads()
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            torch.set_num_threads(threads)
    return output.getvalue()
