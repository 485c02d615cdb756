"""Everything that needs a GPU, in pieces of under ten minutes. Their output goes into docs/measurements.md.

The loss piece stops when its time is up, and carries on from its finished runs when it is named again.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 570
_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-rf", "--disable-warnings")
PIECES = {
    "kernel_tests": (*_PYTEST, "tests/distributed/test_cuda.py"),
    "mtdao_tests": (*_PYTEST, "tests/distributed/test_mtdao_conformance.py"),
    "front_end_tests": (*_PYTEST, "tests/integration/test_cuda_fronts.py"),
    "step_time_124M": ("benchmarks/step_time.py", "--device=cuda", "--models=124M"),
    "step_time_1B": ("benchmarks/step_time.py", "--device=cuda", "--models=1B"),
    "mtdao_step_time": ("benchmarks/mtdao_step_time.py", "--device=cuda"),
    "scale": ("benchmarks/scale.py", "--device=cuda"),
    "loss": ("benchmarks/loss.py", "--device=cuda", "--cores=4"),
}
_HEADING, _LINES_KEPT = "## The latest run\n", 14


def run(arguments: tuple[str, ...], seconds: float = SECONDS) -> tuple[bool, str]:
    """Whether it finished well, and what it printed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}Stopped after {seconds:g} s."
    return process.returncode == 0, output


def with_result(page: str, piece: str, hardware: str, output: str) -> str:
    """The page's last section has a block for each piece."""
    before, _, section = page.partition(_HEADING)
    blocks = dict(re.findall(r"^`(\w+)`(, on .*?\n```\n)", section, re.DOTALL | re.MULTILINE))
    blocks[piece] = f", on {hardware}:\n\n```text\n" + "\n".join(output.strip().splitlines()[-_LINES_KEPT:]) + "\n```\n"
    return before + _HEADING + "".join(f"\n`{name}`{blocks[name]}" for name in PIECES if name in blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pieces", nargs="*", metavar="piece", help=f"Of {', '.join(PIECES)}. By default, all.")
    pieces = parser.parse_args().pieces or list(PIECES)
    if unknown := set(pieces) - set(PIECES):
        parser.error(f"there is no piece {unknown.pop()!r}; choose from {', '.join(PIECES)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    hardware = f"{torch.cuda.get_device_name()} with torch {torch.__version__}"
    page, failed = ROOT / "docs/measurements.md", []
    for piece in pieces:
        is_well, output = run(PIECES[piece])
        print(f"{piece}\n{output}", flush=True)
        page.write_text(with_result(page.read_text(encoding="utf-8"), piece, hardware, output), encoding="utf-8")
        failed += [piece] * (not is_well)
    if failed:
        sys.exit(f"These pieces failed or did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
