"""``lightning-demo compare``, on scripts that know nothing of it."""

import json
import math
import re
import sys

import psutil
import pytest
from commands import EXAMPLES, SCRIPTS, run_together
from ranks import free_port

from lightning_demo.cli.__main__ import main
from lightning_demo.cli.comparison import Comparison

COMPARE = (sys.executable, "-m", "lightning_demo.cli", "compare")


def files_in(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def results_of(folder, *arguments):
    ((status, output),) = run_together((*COMPARE, "--steps", 12, *arguments), cwd=folder)
    assert status == 0, output
    assert "[3/3] DDP, another seed: step 12 of 12" in output
    assert not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
    return output


def test_an_accelerate_script_under_torchrun_leaves_the_users_files_alone(tmp_path):
    for name in ("train.log", "best.pt", "old/model.bin", "state/optimizer.bin", "state/model.safetensors"):
        (path := tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("earlier\n")
    (tmp_path / "lightning-demo-compare").mkdir()
    before = files_in(tmp_path / "out")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port())
    options = ("--method", "mtdao", "--option", "sync_every=4")
    output = results_of(tmp_path, *options, "--", *torchrun, SCRIPTS / "saves_and_logs.py", 24)
    assert files_in(tmp_path / "out") == before
    assert "Loss: MT-DAO learns" in output

    ours, ddp, other_seed = json.loads((tmp_path / "lightning-demo-compare-2" / "compare.json").read_text())["runs"]
    assert ours["losses"][0] == ddp["losses"][0] != other_seed["losses"][0]
    assert ours["losses"][1] != ddp["losses"][1]
    assert 1 < ddp["losses"][0] < 1.7  # the mean of two batches, and not their sum
    assert ddp["bytes_a_step"] == 4 * 41 * 40 > ours["bytes_a_step"] > 0


def test_a_lightning_script_that_has_chosen_the_method_already(tmp_path):
    output = results_of(tmp_path, "--output", "results", "--", sys.executable, EXAMPLES / "train_lightning.py")
    assert [path.name for path in tmp_path.iterdir()] == ["results"]
    assert 100 < float(re.search(r"Bytes: DeMo sends ([\d.]+)", output)[1]) < 210
    ours, ddp, other_seed = json.loads((tmp_path / "results" / "compare.json").read_text())["runs"]
    assert ours["losses"][0] == ddp["losses"][0] != other_seed["losses"][0]
    assert (tmp_path / "results" / "compare.html").read_text().count("<polyline") == 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "could not be started"),
        (
            [sys.executable, "-c", "exit('no data')"],
            "no data\n\nThe command ended with status 1 after 0 optimizer steps",
        ),
        ([sys.executable, "-c", "pass"], "It must train with Lightning or Accelerate"),
    ],
    ids=["missing", "fails", "does not train"],
)
def test_a_command_that_does_not_train(tmp_path, command, message):
    ((status, output),) = run_together((*COMPARE, "--", *command), cwd=tmp_path)
    assert status == 1
    assert message in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give your launch command after --"),
        (["--steps", "3", "--", "true"], "--steps must be 10 or more"),
        (["--option", "topk", "--", "true"], "takes NAME=VALUE"),
        (["--option", "sync_every=4", "--", "true"], "pass --method mtdao"),
    ],
)
def test_bad_input(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ((2.015, 2, 2), "same"),
        ((2.1, 2, 1.8), "same"),
        ((2.1, 2, 2.05), "worse"),
        ((-2.1, -2, -2), "better"),
        ((math.nan, 2, 2), "worse"),
        ((2, math.nan, 2), "unknown"),
    ],
)
def test_the_verdict_allows_for_noise(losses, verdict):
    facts = {"ranks": 2, "method": "DeMo", "optimizer": 0, "sent_bytes": 10, "ddp_bytes": 1000}
    runs = [[[{**facts, "loss": loss if step > 7 else 9, "time": step} for step in range(10)]] for loss in losses]
    comparison = Comparison(["train"], *runs)
    assert comparison.as_json()["verdict"] == verdict
    assert "100.0 times fewer" in comparison.as_text()
    assert "Loss: " in comparison.as_html()
