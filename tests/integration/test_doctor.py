"""`lightning-demo doctor`, on sound installations and ranks and on broken ones."""

import os
import site
import sys
import venv
from functools import partial

import pytest
import torch
from commands import ROOT, run_together, succeed
from fronts import Run, on_nodes
from ranks import rank
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_demo.cli import across_ranks, installation, sites, trials
from lightning_demo.cli.__main__ import main
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import DeMo
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.hardware import Hardware, why_ranks_would_part
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.engine import engine_of
from lightning_demo.sync.link import Link, Measurement

DOCTOR = ["-m", "lightning_demo.cli", "doctor"]
TRIALS = [f"{method} {trial}" for method in ("DeMo", "MT-DAO") for trial in ("exchange", "overflow", "resume")]
H100, H200 = Hardware("H100", "cuda", (9, 0), 132), Hardware("H200", "cuda", (9, 0), 132)
H100_PCIE, A100 = Hardware("H100 PCIe", "cuda", (9, 0), 114), Hardware("A100", "cuda", (8, 0), 108)


def subjects(output, status):
    return [line[6:24].strip() for line in output.splitlines() if line.startswith(f"{status:<6}")]


def pretend_installed(folder, package, version):
    info = folder / f"{package}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")


@pytest.mark.slow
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
        ({"WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "2"}, [], "srun started 2 tasks, but this one is in a job of one"),
        ({"WORLD_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"}, [], "Set RANK, LOCAL_RANK, WORLD_SIZE"),
        ({"RANK": "", "SLURM_STEP_NUM_TASKS": "2"}, [], "SLURM_PROCID does not hold a number"),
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
    if fault == "version" and os.environ["RANK"] == "1":
        sys.path.insert(0, str(folder))
    elif fault == "crash" and os.environ["RANK"] == "1":
        register_optimizer_step_post_hook(lambda *_: 1 / 0)
    sys.exit(main(["doctor", "--timeout=4s" if fault == "absent" else "--timeout=60s"]))


@pytest.mark.slow
def test_nodes_of_two_ranks_report_a_machine_that_differs(processes, tmp_path):
    pretend_installed(tmp_path, "lightning", "2.4.7")
    ended = processes.run(examine, "version", tmp_path, size=4, per_node=2)
    assert [each.status for each in ended.values()] == [1] * 4
    for output in (ended[0].output, ended[2].output):
        assert subjects(output, "FAIL") == ["ranks"]
        assert "but 2.4.7 on rank 1" in output
        assert set(TRIALS) <= set(subjects(output, "ok"))


def examine_two_sites_under_srun():
    """The sites have different GPUs. Their links are measured, and the results replaced, as a real time may be any."""
    place = {name: os.environ.pop(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")}
    os.environ.update(SLURM_PROCID=place["RANK"], SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS="4", SLURM_STEP_NUM_NODES="4")
    Hardware.of = lambda device: H100 if int(place["RANK"]) < 2 else A100
    measure_link = across_ranks.measure_link

    def measure(topology, device, path=(0, 3)):
        measure_link(topology, device, 1 << 10, path)
        return Measurement(Link(1e11, 1e-4) if path[0] // 2 == path[1] // 2 else Link(2e7, 0.04), is_rough=False)

    across_ranks.measure_link = measure
    examine(None)


def test_under_srun_it_finds_two_sites_and_says_what_runs_on_their_gpus(processes, capsys):
    status, output = processes.run(examine_two_sites_under_srun, size=4, per_node=1)[0]
    assert status == 0, output
    assert {"link", "mixed devices", *TRIALS} <= set(subjects(output, "ok"))
    assert "2 sites, of nodes 0-1 and 2-3. Set ranks_per_worker=2" in output
    assert "in step under: DeMo with fused=False; MT-DAO\n" in output
    assert why_ranks_would_part(DeMoOptions(), [H100, H100, A100, A100]) in output
    flags = output.partition("one worker. As plan takes it: ")[2].partition("\n")[0].split()
    assert main(["plan", "--params=10M", "--step-time=1s", *flags]) == 0
    assert "20 Mbit/s, a round trip of 40 ms, 100 Gbit/s inside" in capsys.readouterr().out


def links_of_one_node_in_two():
    os.environ["SLURM_STEP_NUM_NODES"] = "2"
    across_ranks.trials.run = lambda *_: []
    examine(None)


def test_nodes_that_srun_started_and_torchrun_did_not_join_fail(processes):
    status, output = processes.run(links_of_one_node_in_two)[0]
    assert (status, subjects(output, "FAIL")) == (1, ["link"])
    assert "Give torchrun --nnodes 2" in output


@pytest.mark.parametrize(
    ("site_of", "expected"),
    [
        ("aaaa", None),
        ("abcd", None),
        ("aabbcc", "3 sites, of nodes 0-1 and 2-3 and 4-5. Set ranks_per_worker=16"),
        ("abab", "of nodes 0,2 and 1,3. Number each site's nodes consecutively, and then set ranks_per_worker=16"),
        ("aaaabb", "of nodes 0-3 and 4-5. Workers must be of one size, so set ranks_per_worker=16"),
        ("aab", "of nodes 0-1 and 2. Workers must be of one size, so set ranks_per_worker=8"),
    ],
)
@pytest.mark.parametrize("between", [Link(1e9, 1e-4), Link(1e11, 0.04)], ids=["narrow", "long"])
def test_sites_are_found_from_the_links(site_of, expected, between):
    def measure(first, second):
        return Link(1e11 / (1 + second % 2), 1e-4) if site_of[first] == site_of[second] else between

    found = sites.find_sites(len(site_of), measure)
    assert found is None if expected is None else expected in sites.describe(found, ranks_per_node=8).detail


@pytest.mark.parametrize(
    ("options", "in_step"),
    [
        (DeMoOptions(), [H200, H100_PCIE]),
        (DeMoOptions(update="local_muon", fused=False), [H200, H100_PCIE, A100]),
        (DeMoOptions(update="sign", fused=False), [H200]),
        (DeMoOptions(update="muon", transform="identity"), [H200]),
        (MTDAOOptions(), [H200, H100_PCIE, A100]),
        (MTDAOOptions(wire="compressed"), [H200]),
    ],
)
def test_which_gpus_stay_in_step_with_an_h100(options, in_step):
    others = [H200, H100_PCIE, A100, Hardware("MI300X", "rocm", (9, 4), 304), Hardware.of(torch.device("cpu"))]
    assert [each for each in others if not why_ranks_would_part(options, [H100, each])] == in_step


def refusals_on_mixed_gpus():
    def refusal(start):
        with pytest.raises(RuntimeError) as caught:
            start()
        return str(caught.value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hardware, "of", lambda device: [H100, A100][rank()])
        on_nodes(Run("fabric", "demo", {"fused": False}, steps=1), per_node=1)
        plain = refusal(lambda: DeMo(torch.nn.Linear(2, 2).parameters()))
        return {
            plain,
            *(refusal(partial(on_nodes, Run(front, "demo"), per_node=1)) for front in ("fabric", "accelerate")),
        }


def test_a_job_whose_ranks_would_part_is_refused_on_every_rank(ranks):
    expected = why_ranks_would_part(DeMoOptions(), [H100, A100])
    assert "Rank 0 runs on H100 and rank 1 on A100" in expected
    assert "Set fused=False" in expected
    assert ranks(2).run(refusals_on_mixed_gpus) == [{expected}] * 2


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
