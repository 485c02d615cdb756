"""`lightning-demo plan`."""

import argparse
import json
import re
import sys

import pytest
import torch
import yaml
from commands import python, run_together
from torch import nn

from accelerate_plugin.config import parse_block
from lightning_demo.cli import models, payloads
from lightning_demo.cli.__main__ import main
from lightning_demo.cli.forecast import Cluster, forecast
from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.engine import engine_of

CLUSTER = ["--nodes=2", "--bandwidth=1Gbit/s", "--step-time=1s"]
SHAPES = [(300, 70), (129, 64), (8, 3, 5, 5), (77,), ()]


def plan(capsys, *arguments):
    assert main(["plan", *CLUSTER, *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_the_command_starts_without_torch_and_plans_without_lightning():
    python(f"""
import contextlib, sys
from lightning_demo.cli.__main__ import main
with contextlib.suppress(SystemExit):
    main(["plan", "--help"])
assert not {{"torch", "numpy", "yaml", "typing_extensions"}} & set(sys.modules)
assert main(["plan", "--params=1M", *{CLUSTER}]) == 0
assert not {{"lightning", "pytorch_lightning", "accelerate"}} & set(sys.modules)
""")


def test_a_mistake_ends_the_process_without_a_traceback():
    ((status, output),) = run_together([sys.executable, "-m", "lightning_demo.cli", "plan", "--params=many", *CLUSTER])
    assert status == 2
    assert "expected a count such as 124M" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "one of the arguments --params --checkpoint --model is required"),
        ("--params=7", "Write billions as in 7B"),
        ("--params=1e30", "from 100 to 10T"),
        ("--params=1M --checkpoint=x", "not allowed with"),
        ("--params=1M --bandwidth=100", "bits a second"),
        ("--params=1M --bandwidth=12MB", "or bytes, such as 1.2GB/s"),
        ("--params=1M --gpu-memory=80", "such as 80GB"),
        ("--model=folder", "Cannot build folder from its config"),
        ("--params=1M --bandwidth=0Gbit", "above 0"),
        ("--params=1M --latency=50", "with its unit"),
        ("--params=1M --latency=-1ms", "with its unit"),
        ("--params=1M --step-time=nan", "with its unit"),
        ("--params=1M --step-time=0s", "above 0"),
        ("--params=1M --step-time=1e99min", "from a microsecond to a day"),
        ("--params=1M --bandwidth=1e-99kbit", "from 1kbit/s to 100Tbit/s"),
        ("--params=1M --gpus-per-node=1000000", "from 1 to 128"),
        pytest.param("--params=" + "9" * 400, "from 100 to 10T", id="400 digits"),
        ("--params=1M --nodes=1", "no slow link"),
        ("--params=1M --gpus-per-node=0", "a whole number"),
        ("--params=1M --topk=5000", "topk must be a whole number from 1 to 4096"),
        ("--checkpoint=missing.pt", "no checkpoint at missing.pt"),
        ("--checkpoint=.", "has no .safetensors file"),
        ("--checkpoint=text.pt", "neither a torch nor a safetensors file"),
        ("--checkpoint=folder/text.safetensors", "neither a torch nor a safetensors file"),
        ("--checkpoint=object.pt", "could run code. Pass the number of parameters with --params"),
        ("--checkpoint=empty.pt", "no floating-point weights"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for name in ("text.pt", "folder/text.safetensors"):
        (tmp_path / name).write_text("not a checkpoint")
    torch.save({"state_dict": {}, "hyper_parameters": argparse.Namespace()}, "object.pt")
    torch.save({"epoch": 3, "ids": torch.arange(3)}, "empty.pt")
    with pytest.raises(SystemExit, match="2"):
        plan(capsys, *arguments.split())
    assert message in capsys.readouterr().err


def test_checkpoints_give_their_shapes_and_dtype(tmp_path, capsys):
    safetensors = pytest.importorskip("safetensors.torch")
    model = nn.Sequential(nn.Embedding(100, 20), nn.Linear(20, 100)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.zeros(5, dtype=torch.int64))
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    torch.save({"state_dict": model.state_dict(), "other": torch.zeros(9)}, tmp_path / "lightning.ckpt")
    for name, param in model.named_parameters():
        safetensors.save_file({name: param.detach()}, tmp_path / f"{name}.safetensors", {"format": "pt"})

    for name in ("plain.pt", "lightning.ckpt", ""):
        found = [(param.shape, param.dtype) for param in models.from_checkpoint(tmp_path / name)]
        assert found == [((100, 20), torch.bfloat16), ((100,), torch.bfloat16)]
    assert plan(capsys, "--checkpoint", tmp_path).startswith("2.1k parameters (4.2 kB)")
    assert plan(capsys, "--checkpoint", tmp_path, "--dtype=fp32").startswith("2.1k parameters (8.4 kB)")


def sent_a_step(options, ranks_per_worker, steps):
    params = [nn.Parameter(torch.ones(shape)) for shape in SHAPES]
    optimizer = torch.optim.AdamW(params)
    take_over(optimizer, options, Topology.form(ranks_per_worker))
    for _ in range(steps):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    return engine_of(optimizer).traffic.take()["sent_bytes"] / steps


@pytest.mark.parametrize(("nodes", "per_node"), [(4, 1), (2, 2)])
def test_the_bytes_are_those_that_real_ranks_send(ranks, nodes, per_node):
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in SHAPES]
    demo, mtdao = DeMoOptions(topk=32), MTDAOOptions(sync_every=2, second_moment_every=3)
    assert payloads.demo(params, nodes, per_node, demo).sent_bytes == ranks(4).run(sent_a_step, demo, per_node, 1)[0]
    predicted = sum(each.frequency * each.sent_bytes for each in payloads.mtdao(params, nodes, mtdao))
    assert predicted == pytest.approx(ranks(4).run(sent_a_step, mtdao, per_node, 6)[0], rel=1e-3)  # the headers


def test_the_times_follow_from_the_link():
    def waits(bandwidth, latency):
        cluster = Cluster(2, 1, bandwidth / 0.94, latency, step_time=3, device="cuda")
        found = forecast(models.from_count(10**9), cluster, DeMoOptions(), MTDAOOptions())
        return {(each.method, each.overlap): each.waiting for each in found}

    # 32 Gbit of gradients, of which two seconds' worth travel during the backward pass.
    assert waits(1e9, 0)["ddp", False] == pytest.approx(30)
    # However fast the link, the last bucket is waited for.
    assert waits(1e11, 0)["ddp", False] == pytest.approx(8 * 25 * 2**20 / 1e11)
    assert waits(1e9, 0)["demo", False] == pytest.approx(32 / 220, rel=0.02)
    assert waits(1e9, 0)["demo", True] == 0
    assert waits(1e7, 5)["demo", True] == pytest.approx(5 + 3200 / 220 - 3, rel=0.02)
    # A message that is short beside the round trip is paced.
    assert waits(1e9, 5)["demo", False] == pytest.approx(5 * 4 / 3, rel=0.02)
    assert waits(1e9, 0)["mtdao", True] < waits(1e9, 0)["mtdao", False] < 30 / 5


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--params=100M --bandwidth=400Gbit", None),
        ("--params=100M --topk=32", DeMoOptions(topk=32)),
        ("--params=100M --latency=900ms", DeMoOptions(overlap=True)),
        ("--params=10M --latency=5s --sync-every=256", MTDAOOptions(sync_every=256)),
    ],
)
def test_the_printed_settings_work(arguments, expected, capsys):
    output = plan(capsys, "--device=cuda", "--gpus-per-node=2", *arguments.split())
    code, config = re.fullmatch(r".*# Lightning\n(.*)# Accelerate's config file\n(.*)", output, re.DOTALL).groups()
    config, names = yaml.safe_load(config), {}
    exec(code.replace('"cuda"', '"cpu"'), names)
    strategy = names["trainer"].strategy
    assert strategy.world_size == config["num_processes"] == 2 * config["num_machines"]
    if expected is None:
        assert type(strategy).__name__ == "DDPStrategy"
        assert "demo_config" not in config
    else:
        assert strategy._options == parse_block(config["demo_config"])[0] == expected


@pytest.mark.parametrize(("nodes", "is_fixed", "is_cautioned"), [(2, True, False), (4, True, True), (4, False, False)])
def test_mtdao_with_a_fixed_period_on_many_nodes_comes_with_a_caution(nodes, is_fixed, is_cautioned, capsys):
    period = ["--sync-every=32"] * is_fixed
    output = plan(capsys, "--params=1M", "--latency=200ms", "--step-time=50ms", f"--nodes={nodes}", *period)
    assert "Use MT-DAO" in output
    assert ("can learn far worse" in output) == is_cautioned
    assert ("assumes a period of 8" in output and "MTDAOStrategy()" in output) != is_fixed


def test_demos_bytes_and_waiting_do_not_grow_with_many_nodes(capsys):
    def demo_on(nodes):
        found = json.loads(plan(capsys, "--params=1B", "--latency=50ms", "--json", f"--nodes={nodes}"))
        return next(each for each in found["predictions"] if each["method"] == "demo")

    few, many, most = demo_on(4), demo_on(16), demo_on(256)
    assert [each["two_hops"] for each in (few, many, most)] == [False, True, True]
    assert many["sent_bytes"] < most["sent_bytes"] < 1.1 * many["sent_bytes"]
    assert most["wait_seconds"] < 1.1 * many["wait_seconds"]
    assert "in two hops" in plan(capsys, "--params=1B", "--nodes=16")


def test_a_model_that_needs_shards_gets_them_and_one_that_cannot_fit_is_told(capsys):
    cluster = "--nodes=32", "--gpus-per-node=8", "--dtype=bfloat16", "--bandwidth=25GbE", "--step-time=20s"
    assert "shard" not in plan(capsys, "--params=7B", *cluster)
    assert "shard: true" in plan(capsys, "--params=30B", *cluster)
    output = plan(capsys, "--params=70B", *cluster)
    assert "does not fit" in output
    assert "demo_config" not in output
    assert "shard: true" in plan(capsys, "--params=70B", "--gpu-memory=141GB", *cluster)


def test_json_from_a_folder_with_only_a_config(tmp_path, capsys):
    from transformers import GPT2Config

    GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    for flag in ("--model", "--checkpoint"):
        found = json.loads(plan(capsys, flag, tmp_path, "--json", "--price=$36", "--bandwidth=0.125GB/s"))
        assert (found["parameters"], found["cluster"]["bandwidth"]) == (124_439_808, 1e9)
    assert found["advice"] == {"method": "demo", "options": {}}
    for each in found["predictions"]:
        assert each["cost_of_1000_steps"] == pytest.approx(20 * each["step_seconds"])
