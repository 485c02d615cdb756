"""`lightning-demo plan`."""

import argparse
import json
import re
import sys

import plan_assumptions
import pytest
import torch
import yaml
from commands import python, run_together
from fronts import Run, on_nodes
from marks import needs_fsdp2
from torch import nn

from accelerate_plugin.config import parse_block
from lightning_demo.cli import assumptions, forecast, models, payloads
from lightning_demo.cli.__main__ import main
from lightning_demo.cli.forecast import Cluster
from lightning_demo.cli.sizes import Sizes
from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.engine import engine_of

CLUSTER = ["--nodes=2", "--bandwidth=1Gbit/s", "--step-time=1s"]
SHAPES = [(300, 70), (129, 64), (8, 3, 5, 5), (77,), ()]


def plan(capsys, *arguments):
    assert main(["plan", *CLUSTER, *map(str, arguments)]) == 0
    return capsys.readouterr().out


def predicted(capsys, *arguments):
    """The first row of each method, and the advice."""
    found = json.loads(plan(capsys, "--json", *arguments))
    return {each["method"]: each for each in reversed(found["predictions"])}, found["advice"]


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
        ("--params=1M --sites=1", "--sites must be 2 or more"),
        ("--params=1M --nodes=3 --sites=2", "3 nodes do not make 2 equal sites"),
        ("--params=1M --nodes=1000000 --sites=2", "at most 4096 ranks"),
        ("--params=1M --inner-bandwidth=100Gbit", "it needs --sites"),
        ("--params=1M --disk-speed=500", "or bytes, such as 1.2GB/s"),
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
    params = models.from_count(10**9)

    def waits(bandwidth, latency):
        cluster = Cluster(2, 1, bandwidth / 0.94, latency, step_time=3, device="cuda")
        found = [forecast.ddp(params, cluster), forecast.fsdp(params, cluster)]
        found += forecast.demo(params, cluster, DeMoOptions())
        found += forecast.mtdao(params, cluster, MTDAOOptions(sync_every=32))
        return {(each.method, each.overlap): each.waiting for each in found}

    # 32 Gbit of gradients, of which two seconds' worth travel during the backward pass.
    assert waits(1e9, 0)["ddp", False] == pytest.approx(30)
    # FSDP moves 48 Gbit, during the whole step.
    assert waits(1e9, 0)["fsdp", False] == pytest.approx(45)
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
        ("--params=100M --bandwidth=500Mbit", DeMoOptions()),
        ("--params=100M --bandwidth=3Gbit", DeMoOptions(topk=1024)),
        ("--params=100M --bandwidth=500Mbit --nodes=6 --sites=2", DeMoOptions()),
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
        assert (strategy._options, strategy._job_options) == parse_block(config["demo_config"])
        assert strategy._options == expected
        assert strategy._job_options.ranks_per_worker == (6 if "--sites" in arguments else None)


def test_on_a_fast_link_the_user_is_sent_to_whichever_baseline_fits(capsys):
    cluster = "--nodes=8", "--gpus-per-node=8", "--step-time=2s", "--bandwidth=3200Gbit/s", "--latency=0.01ms"
    assert "Keep DDP. You do not need lightning-demo" in plan(capsys, "--params=1B", *cluster)
    output = plan(capsys, "--params=8B", *cluster)
    assert "Use HSDP. You do not need lightning-demo" in output
    assert "DDP would need 128 GB on each GPU" in output
    assert re.search(r"^DDP .* does not fit$", output, re.MULTILINE)

    code, config = output.partition("# Lightning\n")[2].split("# Accelerate's config file\n")
    names = {}
    exec(code.rpartition("trainer = ")[0], names)  # a Trainer with FSDP needs a GPU
    assert (names["strategy"].sharding_strategy.name, names["strategy"].kwargs["device_mesh"]) == (
        "HYBRID_SHARD",
        (8, 8),
    )
    config = yaml.safe_load(config)
    assert config["distributed_type"] == "FSDP"
    assert list(config["parallelism_config"].values()) == [8, 8]


def test_two_sites_send_as_two_workers_and_may_wait_for_their_inner_links(capsys):
    job = "--params=8B", "--dtype=bf16", "--step-time=2s", "--latency=40ms"
    sites = *job, "--nodes=8", "--gpus-per-node=8", "--sites=2"
    rows, advice = predicted(capsys, *sites)
    as_workers, _ = predicted(capsys, *job, "--nodes=2", "--gpus-per-node=32")
    assert (advice["method"], advice["options"]["ranks_per_worker"]) == ("demo", 32)
    assert [each["step_seconds"] for each in rows.values()] == [each["step_seconds"] for each in as_workers.values()]
    assert "It needs ranks_per_worker=32" in plan(capsys, *sites)
    # The model is sharded across a site, so each of its four nodes sends 288 Gbit during the step.
    slower, _ = predicted(capsys, *sites, "--inner-bandwidth=25Gbit")
    added = slower["demo"]["step_seconds"] - rows["demo"]["step_seconds"]
    assert added == pytest.approx(288 / 25 / 0.94 - 2, rel=0.02)


def test_spare_link_is_spent_on_a_larger_topk(capsys):
    roomy = "--params=100M", "--step-time=100s", "--bandwidth=30Mbit"
    assert "room to spare" not in plan(capsys, *roomy, "--bandwidth=2Mbit")
    assert predicted(capsys, *roomy)[1]["options"] == {"topk": 1024}
    # Fixing a smaller one would keep the run from raising it.
    output = plan(capsys, *roomy, "--bandwidth=10Mbit")
    assert "with topk=256" in output
    assert "DeMoStrategy()" in output
    output = plan(capsys, *roomy, "--topk=64")
    assert "room to spare" in output
    assert "DeMoStrategy(topk=64)" in output


def test_the_assumptions_are_those_that_the_loss_suite_gives():
    derived = plan_assumptions.derive()
    assert {name: getattr(assumptions, name) for name in derived} == derived, plan_assumptions.__doc__


class Wide(Run):
    def model(self):
        return nn.Sequential(nn.Linear(20, 512), nn.Linear(512, 512), nn.Linear(512, 20))


@pytest.mark.parametrize(
    ("method", "shard"), [("demo", False), ("mtdao", False), pytest.param("demo", True, marks=needs_fsdp2)]
)
def test_a_real_checkpoint_has_the_predicted_size(ranks, tmp_path, method, shard):
    options = {"rank_files": True, "shard": shard}
    run = Wide("trainer", method, options, steps=4, path=tmp_path / "last.ckpt", save_after=(4,), keeps_history=False)
    ranks(4).run(on_nodes, run)
    sizes = Sizes(list(run.model().parameters()), Cluster(2, 2, 1e9, 0, 1, "cpu"))
    written = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert sizes.checkpoint(method, shard).total_bytes == pytest.approx(written, rel=0.05)


def test_a_save_takes_as_long_as_the_busiest_node_writes(capsys):
    # The main file has weights and moments, 12 bytes a parameter. Two ranks save 8 each, and 4 between them.
    output = plan(capsys, "--params=1B", "--gpus-per-node=2", "--disk-speed=2GB/s")
    assert "A checkpoint takes 52 GB" in output
    assert "up to 32 GB of it, so a save takes 16 s at 2 GB/s" in output


@pytest.mark.parametrize("nodes", [2, 4])
def test_mtdao_with_a_fixed_period_on_many_nodes_comes_with_a_caution(nodes, capsys):
    job = "--params=1M", "--latency=200ms", "--step-time=50ms", f"--nodes={nodes}"
    assert "or MT-DAO with a fixed --sync-every" in plan(capsys, *job, "--nodes=16")  # where DeMo is advised
    output = plan(capsys, *job, "--sync-every=32")
    assert "Use MT-DAO" in output
    assert ("can learn far worse" in output) == (nodes > 2)


def test_demos_bytes_and_waiting_do_not_grow_with_many_nodes(capsys):
    def demo_on(nodes):
        return predicted(capsys, "--params=1B", "--latency=50ms", f"--nodes={nodes}")[0]["demo"]

    few, many, most = demo_on(4), demo_on(16), demo_on(256)
    assert [each["two_hops"] for each in (few, many, most)] == [False, True, True]
    assert many["sent_bytes"] < most["sent_bytes"] < 1.1 * many["sent_bytes"]
    assert most["wait_seconds"] < 1.1 * many["wait_seconds"]
    assert "in two hops" in plan(capsys, "--params=1B", "--nodes=16")


def test_a_model_that_needs_shards_gets_them_and_one_that_cannot_fit_is_told(capsys):
    cluster = "--nodes=32", "--gpus-per-node=8", "--dtype=bfloat16", "--bandwidth=25GbE", "--step-time=20s"
    assert "shard: true" not in plan(capsys, "--params=7B", *cluster)
    assert "shard: true" in plan(capsys, "--params=30B", *cluster)
    output = plan(capsys, "--params=70B", *cluster)
    assert "Use FSDP. The model does not fit under either method" in output
    assert "Even under FSDP" in plan(capsys, "--params=70B", *cluster, "--nodes=2", "--gpus-per-node=2")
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
