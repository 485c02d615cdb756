"""The benchmarks of speed and size still run, and print their figures. No time is judged here."""

import re
import sys

import pytest
from benchmark_scripts import BENCHMARKS, run_benchmark
from commands import succeed

RATIO = r"\d\.\d\dx \(.* ms, AdamW"
# A pattern, and how many lines have it.
FIGURES = {
    "step_time": (RATIO, 11),
    "mtdao_step_time": (RATIO, 5),
    "scale": (r"received \( ?\d+\.\dx\), .* scratch (?!0\.00)", 3),
    "memory": (r"AdamW +state 2\.00x the weights|6 workers +state 3\.\d\dx the weights", 2),
    "start_up": (r"\d ms, the median", 1),
    "packet_size": (r"GPT-2 layers +28,351,488( +\d{2,3}\.\dx){5}", 1),
}


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.slow
def test_quick_mode_prints_its_figures(name):
    if name == "memory" and sys.platform != "linux":
        pytest.skip("reads /proc")
    if name == "memory":  # it measures the processes that it starts, so they must not be forked from ours
        output = succeed(sys.executable, BENCHMARKS / "memory.py", "--quick")
    else:
        output = run_benchmark(name, "--quick")
    pattern, lines = FIGURES[name]
    assert len(re.findall(pattern, output)) == lines, output
