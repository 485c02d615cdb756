"""`lightning-demo doctor`, on sound installations and ranks and on broken ones."""

import os
import site
import sys
import venv

import pytest
import torch
from commands import ROOT, run_together, succeed
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_demo.cli import installation, trials
from lightning_demo.cli.__main__ import main
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.sync.engine import engine_of

DOCTOR = ["-m", "lightning_demo.cli", "doctor"]
TRIALS = [f"{method} {trial}" for method in ("DeMo", "MT-DAO") for trial in ("exchange", "overflow", "resume")]


def subjects(output, status):
    return [line[6:24].strip() for line in output.splitlines() if line.startswith(f"{status:<6}")]


def pretend_installed(folder, package, version):
    (info := folder / f"{package}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")


def test_it_passes_under_torchrun(warm_python):
    launcher = [warm_python, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = succeed(*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", *DOCTOR)
    assert {"start-up hook", "Lightning", "Accelerate", "ranks", "link", *TRIALS} <= set(subjects(output, "ok"))
    assert output.count("All checks passed.") == 1


def test_it_finds_a_python_without_the_hook_and_versions_that_do_not_fit(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    pretend_installed(tmp_path, "torch", "2.3.1")
    pretend_installed(tmp_path, "accelerate", "1.100.0")
    path = os.pathsep.join(map(str, (tmp_path, ROOT, *site.getsitepackages())))
    ((status, output),) = run_together([tmp_path / "bare/bin/python", *DOCTOR], env={"PYTHONPATH": path})
    assert status == 1
    assert subjects(output, "FAIL") == ["torch", "start-up hook"]
    assert "2.3.1 is too old: pip install 'torch>=2.4.0" in output
    assert "accelerate" in subjects(output, "note")


def test_it_finds_a_framework_that_does_not_import(tmp_path, monkeypatch):
    for package in ("lightning", "accelerate"):
        (tmp_path / f"{package}.py").write_text(f"raise ImportError('{package} is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert [tuple(finding) for finding in installation.check_hook()[1:]] == [
        ("FAIL", "Lightning", "ImportError: lightning is broken"),
        ("FAIL", "Accelerate", "ImportError: accelerate is broken"),
    ]


@pytest.mark.parametrize(
    ("place", "arguments", "message"),
    [
        ({"MASTER_ADDR": "", "RANK": "x"}, [], "no usable RANK, MASTER_ADDR"),
        ({"LOCAL_RANK": "99"}, ["--device=cuda"], "Local rank 99 has no GPU"),
        ({}, ["--timeout=1s"], "timeout must be a number from 4"),
    ],
)
def test_a_bad_launch_is_named(place, arguments, message, monkeypatch, capsys):
    sound = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (sound | place).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *arguments])
    assert message in capsys.readouterr().err


def examine(fault, folder=None):
    installation.check_hook = list  # it has tests of its own, and takes seconds
    if os.environ["RANK"] == "1" and fault == "version":
        sys.path.insert(0, str(folder))
    elif os.environ["RANK"] == "1" and fault == "crash":
        register_optimizer_step_post_hook(lambda *_: 1 / 0)
    sys.exit(main(["doctor", "--timeout=4s" if fault == "absent" else "--timeout=60s"]))


def test_nodes_of_two_ranks_report_a_machine_that_differs(processes, tmp_path):
    pretend_installed(tmp_path, "lightning", "2.4.7")
    ended = processes.run(examine, "version", tmp_path, size=4, per_node=2)
    assert [each.status for each in ended.values()] == [1] * 4
    for output in (ended[0].output, ended[2].output):
        assert subjects(output, "FAIL") == ["ranks"]
        assert "but 2.4.7 on rank 1" in output
        assert set(TRIALS) <= set(subjects(output, "ok"))


def test_a_rank_that_never_starts_is_reported(processes):
    status, output = processes.run(examine, "absent", absent=(1,))[0]
    assert status == 1
    assert "did not all connect in 4 s" in output


def test_a_rank_that_fails_stops_the_others_with_its_error(processes):
    for status, output in processes.run(examine, "crash").values():
        assert status == 1
        assert "ZeroDivisionError" in output


def failed_trials(fault):
    """Each fault is on the last rank."""
    topology, load = Topology.of_group(), WorkerOptimizer.load_state_dict

    @torch.no_grad()
    def spoil(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        if fault == "rounding" and engine_of(optimizer).steps == 4:
            weight.mul_(1 + 2**-20)
        elif fault == "infinity" and engine_of(optimizer).steps == 4:
            weight[0, 0] = torch.inf

    def forgetful_load(optimizer, state_dict):
        load(optimizer, state_dict)
        for entry in optimizer.state.values():
            entry["step"] += 5

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_post_hook(spoil) as hook:
        if topology.worker == 0:
            hook.remove()
        elif fault == "load":
            patch.setattr(WorkerOptimizer, "load_state_dict", forgetful_load)
        return {
            each.subject: each.detail for each in trials.run(topology, torch.device("cpu")) if each.status == "FAIL"
        }


@pytest.mark.parametrize(
    ("fault", "trial", "detail"),
    [
        ("rounding", "exchange", "Rank 1's weights differ from rank 0's"),
        ("infinity", "overflow", "Rank 1's weights are no longer finite"),
        ("load", "resume", "The resumed run's weights differ"),
    ],
)
def test_each_trial_can_fail(ranks, fault, trial, detail):
    first, second = ranks(2).run(failed_trials, fault)
    assert first == second
    assert detail in first[f"DeMo {trial}"]
    assert detail in first[f"MT-DAO {trial}"]
