"""The soak test and the count of the store's traffic still run."""

import re
import sys

import pytest
from benchmark_scripts import BENCHMARKS, run_benchmark
from commands import succeed


def test_the_stores_traffic_is_measured():
    output = run_benchmark("store_traffic", "--ranks", 8, "--seconds", 0.6, "--round-trip", 0.001)
    assert len(re.findall(r": [\d.]+ s, (?!0\.00)[\d.]+ Mbit/s", output)) == 4


@pytest.mark.slow
def test_the_soak_test_finds_no_problem(namespaces):
    output = succeed(sys.executable, BENCHMARKS / "soak.py", "--faults", 2)
    assert "2 faults" in output
    assert "0 hangs, 0 wrong blame, 0 failed resumes, 0 false alarms" in output
