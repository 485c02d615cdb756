"""The command for a machine with GPUs, as far as it runs without one, and the kernels' costs."""

import re
import sys

import gpu
import pytest
from benchmark_scripts import BENCHMARKS, run_benchmark
from commands import ROOT, succeed


@pytest.mark.slow
def test_a_quick_part_is_written_to_the_page_as_run_on_a_cpu(tmp_path, monkeypatch, warm_python):
    monkeypatch.setattr(sys, "executable", str(warm_python))
    run_benchmark("gpu", "--quick", "mtdao_step_time", "--page", tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "`mtdao_step_time` finished on a CPU at a tiny size" in page
    assert re.search(r"defaults +\d+\.\d\dx", page)


@pytest.mark.parametrize("part", gpu.PARTS.values(), ids=list(gpu.PARTS))
def test_each_parts_files_and_tests_exist(part):
    for arguments in (part.arguments, part.quick):
        path, _, test = next(each for each in arguments if ".py" in each).partition("::")
        assert test in (ROOT / path).read_text(encoding="utf-8")


def test_a_part_keeps_its_warnings_or_its_error_and_is_stopped_in_time():
    code = r"import sys; print(1.5); sys.stderr.write('noise\nUserWarning: slow\n - leaked type\n')"
    assert gpu.run(("-Sc", code)) == (gpu.PASSED, "1.5\nUserWarning: slow\n")
    assert gpu.run(("-Sc", f"{code}; sys.exit('wrong')")) == (gpu.FAILED, "1.5\nnoise\nUserWarning: slow\nwrong\n")
    assert gpu.run(("-Sc", "import time; time.sleep(600)"), 0.2) == (gpu.STOPPED, "Stopped after 0.2 s.")


@pytest.mark.parametrize(("progresses", "verdict"), [(2, gpu.PASSED), (1, gpu.STOPPED)])
def test_a_stopped_part_carries_on_while_it_makes_progress(tmp_path, monkeypatch, progresses, verdict):
    progress, verdicts = tmp_path / "finished", [gpu.STOPPED, gpu.STOPPED, gpu.PASSED]
    progress.touch()

    def run(arguments, seconds):
        progress.write_text("run\n" * min(4 - len(verdicts), progresses))
        return verdicts.pop(0), ""

    monkeypatch.setattr(gpu, "run", run)
    assert gpu.run_to_the_end((), progress) == (verdict, "")


def test_a_result_replaces_its_own_block_and_nothing_else():
    page = gpu.with_result("# Title\n", "loss", "finished on a card", "first") + "\n## Next\n"
    for part, output in (("scale", "second\n````\n"), ("loss", f"third in {ROOT / 'file.py'}")):
        page = gpu.with_result(page, part, "FAILED on a card", output)
    assert re.findall(r"`(\w+)` FAILED on a card:\n\n````text\n(.*)", page) == [
        ("scale", "second"),
        ("loss", "third in file.py"),
    ]
    assert page.startswith("# Title\n\n###")
    assert page.endswith("````\n\n## Next\n")
    assert "first" not in page


@pytest.mark.slow
def test_mtdaos_step_kernel_moves_as_many_bytes_as_adamw(warm_python):
    pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    output = succeed(warm_python, BENCHMARKS / "kernel_costs.py", "--only=MT-DAO")
    assert re.search(r"local_square_kernel +4\.00 bytes", output)
    assert re.search(r"local_step_kernel +28\.0\d bytes .* \d\d+ registers +0 bytes spilled", output)
