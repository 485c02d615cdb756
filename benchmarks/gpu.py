"""Everything that needs a GPU, in parts of under ten minutes. Their output goes into docs/measurements.md.

One GPU will do. The tests on NCCL give each rank a GPU of its own as far as there are enough.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
SECONDS = 570
PASSED, FAILED, STOPPED = "finished", "FAILED", "DID NOT FINISH"
_HEADING, _MOST_LINES = "### The latest run\n", 30


class Part(NamedTuple):
    arguments: Sequence[str]  # for Python
    quick: Sequence[str]  # the nearest thing that runs on a CPU in seconds
    progress: Path | None = None  # a file of finished runs, from which it carries on when its time was up


def tests(path: str, chosen: str, twin: str) -> Part:
    pytest = ("-m", "pytest", "-q", "--tb=short", "-rfEs", "--disable-warnings")
    return Part((*pytest, path, "-k", chosen), (*pytest, twin))


def benchmark(name: str, *arguments: str, progress: Path | None = None) -> Part:
    script = f"benchmarks/{name}.py"
    return Part((script, "--device=cuda", *arguments), (script, "--quick"), progress)


_CUDA, _FRONTS = "tests/distributed/test_cuda.py", "tests/integration/test_cuda_fronts.py"
_MTDAO, _KERNELS = "tests/distributed/test_mtdao_conformance.py", "tests/distributed/test_kernels.py"
_QUEUED = "tests/integration/test_queued_collectives.py"
PARTS = {
    "kernel_tests": tests(_CUDA, "not nccl", f"{_KERNELS}::test_an_owner_sums_and_compresses_with_the_kernels"),
    "mtdao_kernel_tests": tests(_MTDAO, "", f"{_KERNELS}::test_mtdaos_compressed_wire_uses_the_kernels"),
    "nccl_tests": tests(_CUDA, "nccl", f"{_QUEUED}::test_the_transport_lets_a_rank_go_on_until_it_reads_a_result"),
    "demo_on_nccl": tests(
        _FRONTS, "not mtdao", f"{_QUEUED}::test_nodes_train_evaluate_and_save_as_when_collectives_block"
    ),
    "mtdao_on_nccl": tests(_FRONTS, "mtdao", f"{_QUEUED}::test_rank_0_saves_shards_alone_while_the_other_runs_ahead"),
    "step_time_124M": benchmark("step_time", "--models=124M"),
    "step_time_1B": benchmark("step_time", "--models=1B"),
    "memory": benchmark("memory", "--model=124M"),
    "mtdao_step_time": benchmark("mtdao_step_time"),
    "scale": benchmark("scale"),
    # Two runs share the GPU at a time. With more, the time might be up before any of them has ended.
    "loss": benchmark("loss", "--cores=2", progress=ROOT / "benchmarks/results/loss.jsonl"),
}


def run(arguments: Sequence[str], seconds: float = SECONDS) -> tuple[str, str]:
    """How it ended, and what it printed."""
    as_text = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **as_text) as process:
        try:
            process.communicate(timeout=seconds)
            verdict = FAILED if process.returncode else PASSED
        except subprocess.TimeoutExpired:
            verdict = STOPPED
        finally:  # also on Ctrl-C, which does not reach its session
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output, log = process.communicate()
    # A warning may say that the kernels were not used. Triton's list of leaks at exit would crowd out all else.
    lines = [line for line in log.splitlines(keepends=True) if not re.match(r"nanobind:| - (leaked|\.\.\.)", line)]
    output += "".join(line for line in lines if verdict != PASSED or "Warning: " in line)
    return verdict, output + f"Stopped after {seconds:g} s." * (verdict == STOPPED)


def run_to_the_end(arguments: Sequence[str], progress: Path | None, seconds: float = SECONDS) -> tuple[str, str]:
    """A part that keeps its progress gets another turn for as long as it makes some."""
    while True:
        before = progress and progress.read_bytes()
        verdict, output = run(arguments, seconds)
        if verdict != STOPPED or progress is None or progress.read_bytes() == before:
            return verdict, output
        print("Its time is up, so it starts again from its finished runs.", flush=True)


def with_result(page: str, part: str, summary: str, output: str) -> str:
    """The page has a section with a block for each part. What follows that section stays."""
    before, _, rest = page.partition(_HEADING)
    block = re.compile(r"\n`(\w+)`( [^\n]*:\n\n````text\n.*?\n````\n)", re.DOTALL)
    blocks, after = dict(block.findall(rest)), block.sub("", rest)
    lines = output.replace(f"{ROOT}{os.sep}", "").replace("````", "'''").strip().splitlines()[-_MOST_LINES:]
    blocks[part] = f" {summary}:\n\n````text\n" + "\n".join(lines) + "\n````\n"
    section = "".join(f"\n`{name}`{blocks[name]}" for name in PARTS if name in blocks)
    return f"{before.rstrip()}\n\n{_HEADING}{section}{after}".lstrip()


def describe_machine(is_quick: bool) -> str:
    if is_quick:
        return f"a CPU at a tiny size, with torch {torch.__version__}"
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    software = f"torch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    try:
        return f"{gpus}, with {software} and Triton {version('triton')}"
    except PackageNotFoundError:
        return f"{gpus}, with {software} and no Triton"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"Of {', '.join(PARTS)}. By default, all.")
    parser.add_argument("--quick", action="store_true", help="Try this command out on a CPU. It leaves the docs alone.")
    parser.add_argument("--page", type=Path, help="Another Markdown file for the results.")
    args = parser.parse_args()
    unknown = [name for name in args.parts if name not in PARTS]
    if unknown:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if not (args.quick or torch.cuda.is_available()):
        parser.error("torch finds no GPU. Install a CUDA build of torch, or pass --quick to try this out on a CPU")
    page = args.page or (None if args.quick else ROOT / "docs/measurements.md")
    if page is not None:
        try:
            page.touch()
        except OSError as error:
            parser.error(f"the results cannot be written: {error}")

    machine, unfinished = describe_machine(args.quick), []
    for name in args.parts or PARTS:
        print(f"{name}, for at most {SECONDS} s:", flush=True)
        part = PARTS[name]
        verdict, output = run(part.quick) if args.quick else run_to_the_end(part.arguments, part.progress)
        summary = f"{verdict} on {machine}, on {date.today()}"
        print(f"{output}\n{name} {summary}\n", flush=True)
        if page is not None:
            page.write_text(with_result(page.read_text(encoding="utf-8"), name, summary, output), encoding="utf-8")
        if verdict != PASSED:
            unfinished.append(name)
    if unfinished:
        sys.exit(f"These parts failed or did not finish: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
