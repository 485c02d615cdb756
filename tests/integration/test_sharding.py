"""FSDP2 within each node, through the front ends."""

import os
import signal
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from fronts import FRONTS, METHODS, Run, accelerator, become_nodes, on_nodes, trainer
from lightning_toys import GAN, Everything, Toy
from marks import mostly_slow, needs_fsdp2
from ranks import identical, rank, snapshot
from safetensors.torch import load_file
from tiny_gpt2 import tiny_trainer, with_plugin
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from toys import adamw, loader, loss_of, network, own_batches

from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.replicas import sharding

pytestmark = needs_fsdp2
everywhere = pytest.mark.parametrize(("front", "method"), [(front, method) for front in FRONTS for method in METHODS])
SHARD = {"shard": True}


def by_hand(method):
    """torch's FSDP2 and the plain optimizer, which test_shards.py and test_mtdao_nodes.py hold to the equations."""
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = dist.fsdp.fully_shard(network(), mesh=mesh["shard"])
    common = {"lr": 0.01, "weight_decay": 0.1, "process_group": mesh["replicate"].get_group()}
    build, options = (DeMo, {"gain": 1.5}) if method == "demo" else (MTDAO, {"sync_every": 4, "beta2": 0.99})
    optimizer = build(model.parameters(), **common, **options)
    for batch in own_batches(10)[:8]:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return snapshot(model.parameters())


@pytest.mark.each_value_once
@everywhere
def test_equals_the_plain_optimizer_on_shards(ranks, front, method):
    # The plain optimizer would measure a gain for each shard.
    results = ranks(4).run(on_nodes, Run(front, method, SHARD | ({"gain": 1.5} if method == "demo" else {})))
    assert identical(*(result["final"] for result in results))
    assert identical(results[0]["history"][7], ranks(4).run(by_hand, method)[0])
    assert results[0]["figures"]["comm/savings"] > 1


@pytest.mark.each_value_once
@everywhere
def test_evaluation_and_saves_change_nothing_and_resume_exactly(ranks, tmp_path, front, method):
    common = {"path": tmp_path / "saved", "norm": True, "keeps_history": False}
    busy = ranks(4).run(on_nodes, Run(front, method, SHARD, evaluate_every=4, save_after=(4, 5), **common))
    plain = []  # MT-DAO goes on from the average that it saves in mid-period
    if method == "demo":
        plain = ranks(4).run(on_nodes, Run(front, method, SHARD, norm=True, keeps_history=False))
    assert identical(*(result["evaluated"][0] for result in busy))
    resumed = ranks(4).run(on_nodes, Run(front, method, SHARD, resume_after=5, **common))
    assert identical(*(result["final"] for result in (*plain, *busy, *resumed)))
    assert len(list(tmp_path.rglob("weights_*"))) == 1
    one_node = ranks(2).run(Run(front, method, SHARD, resume_after=5, **common))
    assert identical(*(result["final"] for result in one_node))
    assert one_node[0]["losses"][0] == pytest.approx(resumed[0]["losses"][0], rel=0 if method == "demo" else 0.1)


def test_weights_convert_with_torch_alone(ranks, tmp_path):
    results = ranks(4).run(on_nodes, Run("trainer", "demo", SHARD, path=tmp_path / "saved", save_after=(10,)))
    pointer = torch.load(tmp_path / "saved", weights_only=True)["state_dict"]
    dcp_to_torch_save(tmp_path / "saved.ranks" / pointer["sharded_weights_in"], tmp_path / "whole.pt")
    model = Toy()
    model.load_state_dict(torch.load(tmp_path / "whole.pt", weights_only=True))
    assert identical(snapshot(model.parameters()), results[0]["final"])


def on_own_disks(folder, run):
    disk = folder / f"node{rank() // 2}"
    disk.mkdir(exist_ok=True)
    before = os.getcwd()
    os.chdir(disk)
    try:
        return on_nodes(run)["final"]
    finally:
        os.chdir(before)


def test_nodes_need_no_shared_disk(ranks, tmp_path):
    whole = ranks(4).run(on_own_disks, tmp_path, Run("trainer", "mtdao", SHARD, path="saved", save_after=(5,)))
    resumed = ranks(4).run(on_own_disks, tmp_path, Run("trainer", "mtdao", SHARD, path="saved", resume_after=5))
    assert identical(*whole, *resumed)


def loss_and_gradients(weights, step):
    model = network()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    loss = loss_of(model, own_batches(step + 1)[step])
    return loss.item(), torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_ddp_checkpoint_resumes_sharded(ranks, tmp_path, front):
    method = "ddp" if front == "trainer" else "demo"
    # In mid-epoch, or the Trainer would have no step left to take.
    saved = ranks(2).run(Run(front, method, steps=10, path=tmp_path / "saved", save_after=(5,)))
    if front == "accelerate":
        (tmp_path / "saved" / "optimizer.bin").unlink()
        torch.save(adamw(network().parameters()).state_dict(), tmp_path / "saved" / "optimizer.bin")
    resumed = ranks(2).run(
        Run(front, "demo", {**SHARD, "update": "sign"}, steps=6, path=tmp_path / "saved", resume_after=5)
    )
    before, (after,) = saved[0]["history"][4], resumed[0]["history"]
    losses, gradients = zip(*ranks(2).run(loss_and_gradients, before, step=5), strict=True)
    assert [result["losses"] for result in resumed] == [[pytest.approx(loss, rel=1e-6)] for loss in losses]
    torch.testing.assert_close(resumed[0]["final"], before, atol=0.016, rtol=0)
    for old, new, *own in zip(before, after, *gradients, strict=True):
        step = (old - new).flatten()
        assert 0.009 < step.square().mean().sqrt() < 0.015  # the learning rate is 0.01
        assert torch.cosine_similarity(step, sum(own).flatten(), dim=0) > 0.25


@dataclass
class Overflowing(Run):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step) * (torch.inf if (step, rank()) == (2, 3) else 1)


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_overflow_on_one_rank(ranks, method):
    results = ranks(4).run(on_nodes, Overflowing("trainer", method, SHARD, fp16=True))
    assert identical(*(result["final"] for result in results))
    assert all(weight.isfinite().all() for weight in results[0]["final"])


def use_in_every_way(method, folder):
    become_nodes()
    model = Everything()
    host = trainer(method, SHARD, gradient_clip_val=0.1, accumulate_grad_batches=3, num_sanity_val_steps=1)
    (before,) = host.test(model, loader(1), verbose=False)
    assert model.net[0].weight.to_local().shape == (35, 20)
    host.fit(model)
    host.save_checkpoint(folder / "saved")
    host.fit_loop.max_epochs = 2
    (after,) = host.test(model, loader(1), verbose=False)
    host.fit(model)
    assert host.test(model, loader(1), verbose=False) != [after] != [before]
    for options in (SHARD, {}):
        assert trainer(method, options).test(Everything(), loader(1), folder / "saved", verbose=False) == [after]
    return snapshot(model.parameters())


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_evaluation_alone_clipping_and_two_fits(ranks, tmp_path, method):
    assert identical(*ranks(4).run(use_in_every_way, method, tmp_path))


class ShardedByHand(GAN):
    def configure_model(self):
        for part in (self.net, self.critic):
            dist.fsdp.fully_shard(part, mesh=self.trainer.strategy.device_mesh["shard"])

    def training_step(self, batch):
        for optimizer, part in zip(self.optimizers(), (self.net, self.critic), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss_of(part, batch))
            optimizer.step()


def train_two_networks():
    become_nodes()
    with pytest.raises(ValueError, match="Under manual optimization.*call fully_shard"):
        trainer("mtdao", SHARD).fit(GAN())
    model = ShardedByHand()
    trainer("mtdao", SHARD).fit(model)
    return snapshot(model.state_dict().values())


def test_a_script_may_shard_by_itself(ranks):
    assert identical(*ranks(4).run(train_two_networks))


def export(folder):
    become_nodes()
    host, net = accelerator("mtdao", SHARD), network(seed=rank())
    optimizer, model, _ = host.prepare(adamw(net.parameters()), net, nn.MSELoss())
    host.backward(loss_of(model, own_batches()[0]))
    norm = host.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    host.load_state(host.save_state(folder / "state"))
    host.save_model(model, folder)
    return snapshot(net.parameters()), norm


def test_accelerate_clips_by_the_node_s_norm_and_exports_whole_weights(ranks, tmp_path):
    weights, norms = zip(*ranks(4).run(export, tmp_path), strict=True)
    assert norms[0] == norms[1] != norms[2] == norms[3]
    model = network()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert identical(snapshot(model.parameters()), *weights)


def fine_tune(method, folder, resume=None):
    become_nodes()
    host = with_plugin(method, lambda: tiny_trainer(folder, use_cpu=True), **SHARD)
    host.train(resume)
    assert len(sharding.units_of(host.model)) == 2
    assert host.evaluate()["eval_loss"] > 0
    return dict(zip(host.model.state_dict(), snapshot(host.model.state_dict().values()), strict=True))


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_transformers_trainer(ranks, tmp_path, method):
    whole = ranks(4).run(fine_tune, method, tmp_path / "whole")
    resumed = ranks(4).run(fine_tune, method, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-3"))
    assert identical(*(weights.values() for weights in (*whole, *resumed)))
    saved = load_file(tmp_path / "whole" / "checkpoint-6" / "model.safetensors")
    assert identical(saved.values(), (whole[0][name] for name in saved))


def refusals():
    def refused(message, options, model, *first):
        host = accelerator("demo", options)
        if first:
            host.prepare(*first)
        with pytest.raises((ValueError, RuntimeError), match=message):
            host.prepare(model)

    refused("no module of that class. Did you mean 'Linear'", {"shard": "linear"}, network())
    model = network()
    refused("prepare the model before its optimizer", SHARD, model, adamw(model.parameters()))
    refused("on the meta device", SHARD, network().to("meta"))
    mesh = dist.init_device_mesh("cpu", (2,))
    refused("Set shard=True", {}, dist.fsdp.fully_shard(network(), mesh=mesh))
    refused(
        "belong to different workers", {**SHARD, "ranks_per_worker": 1}, dist.fsdp.fully_shard(network(), mesh=mesh)
    )
    model = network()
    dist.fsdp.fully_shard(model[0], mesh=mesh)
    refused("2.weight is not, so nothing would average", SHARD, model)


def test_refusals(ranks):
    ranks(2).run(refusals)


class OwnOptimizer(Run):
    def optimizer(self, model):
        return torch.optim.RMSprop(model.parameters(), 0.01)


@pytest.mark.parametrize(("cls", "front"), [(Run, "accelerate"), (OwnOptimizer, "fabric"), (Run, "trainer")])
def test_rank_0_saves_alone_and_one_node_resumes_exactly(ranks, tmp_path, cls, front):
    common = {"options": SHARD, "path": tmp_path / "saved"}
    whole = ranks(2).run(cls(front, "demo", save_after=(3,), saving_ranks=(0,), steps=6, keeps_history=False, **common))
    resumed = ranks(2).run(cls(front, "demo", resume_after=3, steps=6, **common))
    assert identical(whole[0]["final"], resumed[0]["final"], resumed[1]["final"])


def export_on_rank_0(method, path):
    become_nodes()
    host = accelerator(method, SHARD)
    net = network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    for batch in own_batches(3):
        optimizer.zero_grad()
        host.backward(loss_of(model, batch))
        optimizer.step()
    host.wait_for_everyone()
    expected = snapshot(net.parameters())
    if host.is_main_process:
        host.save_model(model, path)
    host.end_training()
    if rank_of_process() == 0:  # the other ranks have run out of script
        assert identical(expected, list(host.unwrap_model(model).state_dict().values()))
        assert identical(expected, [load_file(path / "model.safetensors")[name] for name, _ in net.named_parameters()])


def rank_of_process():
    return int(os.environ["RANK"])


def test_rank_0_exports_the_whole_model_before_and_after_the_end_of_training(processes, tmp_path):
    ended = processes.run(export_on_rank_0, "mtdao", tmp_path, size=4, per_node=2)
    assert [each.status for each in ended.values()] == [0] * 4, ended[0].output


def test_another_rank_cannot_save_alone(processes, tmp_path):
    run = Run("fabric", "demo", {**SHARD, "timeout": 8}, path=tmp_path / "saved", save_after=(3,), saving_ranks=(1,))
    ended = processes.run(run)
    assert ended[0].status == ended[1].status == 1
    assert "holds only its shards" in ended[1].output


class Killed(Run):
    def after_step(self, step):
        if (step, rank()) == (5, 3):
            os.kill(os.getpid(), signal.SIGKILL)


def test_killed_rank_ends_the_job_and_a_finished_one_exits_cleanly(processes):
    ended = processes.run(Killed("trainer", "demo", {**SHARD, "timeout": 30}), size=4, per_node=2)
    assert [each.status for each in ended.values()] == [1, 1, 1, -signal.SIGKILL]
    assert "Rank 3 has stopped answering" in ended[0].output
    assert [each.status for each in processes.run(Run("accelerate", "demo", SHARD)).values()] == [0, 0]


def test_blocks_are_the_entries_of_lists_without_outside_ties():
    model = nn.Module()
    model.layers = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))
    model.head = nn.Linear(2, 2)
    model.head.weight = model.layers[0][0].weight
    assert sharding._blocks(model, True) == [model.layers[2], model.layers[1]]
    assert len(sharding._blocks(model, ("Linear",))) == 5
