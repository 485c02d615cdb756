"""``lightning-demo compare``, on scripts that know nothing of it."""

import json
import re
import sys

import psutil
import pytest
from commands import SCRIPTS, run_together

from lightning_demo.cli.__main__ import main
from lightning_demo.compare.sandbox.choice import NoSandbox, choose_sandbox
from lightning_demo.options.trial import Trial

COMPARE = (sys.executable, "-m", "lightning_demo.cli", "compare")
# A warm Python is forked by a server, which is outside any sandbox.
UNCONFINED = ("--writable", "/")


@pytest.fixture
def sandbox():
    try:
        choose_sandbox([])
    except NoSandbox as error:
        pytest.skip(str(error))


@pytest.fixture
def python(python_with_frameworks):
    return python_with_frameworks, SCRIPTS / "warm_trial.py"


@pytest.fixture
def torchrun(python, monkeypatch):
    monkeypatch.setenv("PYTHON_EXEC", python[0])
    return lambda *flags: (*python, "-m", "torch.distributed.run", *flags, python[1])


def compare(folder, *arguments):
    """The output and the JSON."""
    ((status, output),) = run_together((*COMPARE, "--steps", 12, *arguments), cwd=folder)
    assert status == 0, output
    # The warm Python's server ends its own children, a moment after their clients.
    ending = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
    assert not psutil.wait_procs(ending, timeout=60)[1]
    page = folder / re.search(r"The curves are in (.*)\.", output)[1]
    assert page.read_text().count("<polyline") >= 6
    return output, json.loads(page.with_suffix(".json").read_text())


def test_a_lightning_job_of_several_nodes_runs_on_one_and_changes_no_file(tmp_path, sandbox, python):
    (tmp_path / "train.log").write_text("earlier")
    script = SCRIPTS / "compared_lightning.py"
    output, results = compare(tmp_path, "--", sys.executable, script, "demo_fork", 2, 2)
    assert {path.name for path in tmp_path.iterdir()} == {"train.log", "lightning-demo-compare"}
    assert (tmp_path / "train.log").read_text() == "earlier"
    assert "Job: 2 workers of 2 ranks each, at a global batch of 16." in output
    assert "after step 12, by the script's own val_mse" in output
    ours, ddp, other_seed = results["runs"]
    assert ours["losses"][0] == ddp["losses"][0] != other_seed["losses"][0]
    assert ours["losses"][2] != ddp["losses"][2]
    assert ddp["bytes_a_step"] > 10 * ours["bytes_a_step"] > 0

    # The same job, from a command for a single device, and with one process for each node.
    size = ("--workers", 2, "--per-node", 2, "--accumulate")
    output, folded = compare(tmp_path, *UNCONFINED, *size, "--", *python, script, "ddp_fork", 1, 1)
    assert "Job: 2 workers of 2 ranks each, at a global batch of 16. Each worker ran as one process" in output
    for run, unfolded in zip(folded["runs"][:2], (ours, ddp), strict=True):
        assert run["losses"] == pytest.approx(unfolded["losses"], rel=1e-4)
        assert run["loss"] == pytest.approx(unfolded["loss"], rel=1e-4)


@pytest.mark.slow
def test_workers_that_fit_their_own_data_are_judged_by_the_model_that_they_agree_on(tmp_path, torchrun):
    launch = torchrun("--nnodes", 2, "--master-addr", "localhost", "--master-port", 1)
    options = ("--steps", 100, "--method", "mtdao", "--option", "sync_every=1000")
    output, results = compare(tmp_path, *UNCONFINED, *options, "--", *launch, SCRIPTS / "compared_accelerate.py", 72)
    assert "The script ended after 72 steps, so all runs will take 60." in output
    assert (results["judged_on"], results["workers"], results["global_batch"]) == ("common batches", 2, 32)
    ours, ddp, _ = results["runs"]
    assert 4.5 < ddp["losses"][0] < 5.5  # the mean of two batches, and not their sum
    assert max(ours["losses"][-5:]) < 0.5
    assert all(0.99 < run["loss"] < 1.5 for run in results["runs"])
    assert results["verdict"] != "better"


@pytest.mark.slow
def test_a_plain_ddp_script_with_a_loss_scaler(tmp_path, torchrun):
    options = ("--steps", 60, "--workers", 2, "--method", "mtdao", "--option", "sync_every=1000")
    _, results = compare(tmp_path, *UNCONFINED, *options, "--", *torchrun(), SCRIPTS / "compared_ddp.py")
    ours, ddp, _ = results["runs"]
    assert 4.5 < ours["losses"][0] == ddp["losses"][0] < 5.5
    assert max(ours["losses"][-5:]) < 0.5
    assert all(0.99 < run["loss"] < 1.5 for run in results["runs"])


@pytest.mark.slow
def test_a_loop_that_logs_a_validation_is_judged_by_it(tmp_path, torchrun):
    command = (*torchrun(), SCRIPTS / "compared_accelerate.py", 20, "validates")
    output, results = compare(tmp_path, *UNCONFINED, "--steps", 30, "--workers", 3, "--", *command)
    assert "after step 20, by the script's own eval/accuracy, for which higher is better" in output
    assert (results["steps"], results["workers"]) == (20, 3)
    assert all([step for step, _ in run["validations"]] == [10, 20] for run in results["runs"])


@pytest.mark.slow
def test_a_transformers_trainer_that_is_stopped_in_its_warm_up(tmp_path, torchrun):
    command = (*torchrun("--nnodes", 2, "--nproc-per-node", 8), SCRIPTS / "compared_transformers.py")
    output, results = compare(tmp_path, *UNCONFINED, "--accumulate", "--", *command)
    assert "too early to tell: the run stopped inside its warm-up, with the learning rate at 11% of its peak" in output
    assert (results["judged_on"], results["judged_at_step"], results["global_batch"]) == ("eval_loss", 12, 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "Pass --workers with"), (["--workers", 2, "--per-node", 2, "--accumulate"], "--accumulate needs a Trainer")],
    ids=["one worker", "a loop that cannot accumulate"],
)
def test_a_job_that_cannot_be_shown_is_refused(tmp_path, torchrun, flags, message):
    command = (*COMPARE, *UNCONFINED, *flags, "--", *torchrun(), SCRIPTS / "compared_accelerate.py", 20)
    ((status, output),) = run_together(command, cwd=tmp_path)
    assert status == 1
    assert message in output


@pytest.mark.parametrize("guarded", ["writable", "on another machine"])
def test_a_process_that_is_started_outside_the_sandbox_does_not_run_the_script(tmp_path, guarded):
    (tmp_path / "writable").touch()
    trial = Trial(str(tmp_path), 10, None, {}, guarded_file=str(tmp_path / guarded))
    command = (sys.executable, "-c", "open('model.bin', 'w')")
    ((status, output),) = run_together(command, cwd=tmp_path, env=trial.as_environment())
    assert status == 1
    assert not (tmp_path / "model.bin").exists()
    assert "started outside the sandbox" in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "could not be started"),
        (["sh", "-c", "echo no data; false"], "no data\n\nThe command ended with status 1 after 0 optimizer steps"),
        (["true"], "It must train with Lightning"),
    ],
    ids=["missing", "fails", "does not train"],
)
def test_a_command_that_does_not_train(tmp_path, command, message):
    ((status, output),) = run_together((*COMPARE, *UNCONFINED, "--", *command), cwd=tmp_path)
    assert status == 1
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give your launch command after --"),
        (["--steps", "3", "--", "true"], "--steps must be 10 or more"),
        (["--workers", "1", "--", "true"], "--workers must be 2 or more"),
        (["--option", "topk", "--", "true"], "takes NAME=VALUE"),
        (["--option", "sync_every=4", "--", "true"], "pass --method mtdao"),
    ],
)
def test_bad_input(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err
