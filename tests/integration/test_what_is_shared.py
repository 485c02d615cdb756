"""The ranks share what DDP would reduce, and a job leaves nothing behind."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from fronts import FRONTS, METHODS, Run, accelerator, on_nodes
from marks import needs_fsdp2
from ranks import collectives, identical, rank, snapshot
from recording import warnings_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from toys import adamw, loss_of, network, noise, own_batches

PAIRS = list(zip(FRONTS * 2, METHODS * 3, strict=True))


def centres(rows=None):
    return nn.Parameter(noise(rows or 3 + rank(), 5, seed=rank()))


def pull(param):
    return (param - rank()).square().sum()


def plain_steps(kind, steps, rows=None):
    optimizer = getattr(torch.optim, kind)([param := centres(rows)], lr=0.01, weight_decay=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        pull(param).backward()
        optimizer.step()
    return param.detach()


@dataclass
class WithCentres(Run):
    """Each rank has a parameter of another shape, in the optimizer but outside the model."""

    kind: str = "AdamW"

    def optimizer(self, model):
        self.centres = centres()
        return getattr(torch.optim, self.kind)([self.centres, *model.parameters()], lr=0.01, weight_decay=0.1)

    def loss(self, model, batch, step):
        return loss_of(model, batch) + pull(self.centres)


def train_centres(front, method, kind, path):
    options = {"rank_files": kind == "NAdam"}
    whole = WithCentres(front, method, options, steps=6, path=path, save_after=(3,), kind=kind)
    resumed = WithCentres(front, method, options, steps=6, path=path, resume_after=3, kind=kind)
    weights = whole()["final"]
    assert identical(resumed()["final"], weights)
    assert identical([whole.centres], [resumed.centres], [plain_steps(kind, 6)])
    return weights


@pytest.mark.each_value_once
@pytest.mark.parametrize(("front", "method"), PAIRS)
def test_a_parameter_outside_the_model_belongs_to_its_rank(ranks, tmp_path, front, method):
    for kind in ("AdamW", "NAdam"):
        assert identical(*ranks(2).run(train_centres, front, method, kind, tmp_path / kind))


def prepare_one_by_one(method, path):
    """Models come after their optimizers, one optimizer has no model, and one parameter is ignored by DDP."""
    host, alone = accelerator(method), centres()
    nets = [network(seed + rank()) for seed in (0, 2, 4)]
    nets[0].register_parameter("ignored", centres(2))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(nets[0], ["ignored"])
    joint = torch.optim.AdamW([*nets[0].parameters(), *nets[1].parameters()], lr=0.01, weight_decay=0.1)
    joint, first = host.prepare(joint, nets[0])
    other, last = host.prepare(torch.optim.NAdam([alone], lr=0.01, weight_decay=0.1), adamw(nets[2].parameters()))
    model = nn.Sequential(first, host.prepare(nets[1]), host.prepare(nets[2]))
    for step, batch in enumerate(own_batches(4)):
        host.backward(loss_of(model, batch) + pull(alone) + pull(nets[0].ignored))
        for each in (joint, other, last) if step <= 2 + rank() else (joint, last):
            each.step()
            each.zero_grad()
    host.save_state(path)
    alone.data.zero_()
    host.load_state(path)
    assert identical([alone, nets[0].ignored], [plain_steps("NAdam", 3 + rank()), plain_steps("AdamW", 4, 2)])
    for net, seed in zip(nets, (0, 2, 4), strict=True):
        assert not torch.equal(net[0].weight, network(seed)[0].weight)
    return snapshot(net[0].weight for net in nets)


def warnings_of_preparing(*args):
    return warnings_of(lambda: prepare_one_by_one(*args))


@pytest.mark.parametrize("method", METHODS)
def test_what_is_shared_does_not_depend_on_the_order_of_preparing(ranks, tmp_path, method):
    results, warned = zip(*ranks(2).run(warnings_of_preparing, method, tmp_path), strict=True)
    assert identical(*results)
    assert "rank 0's" not in warned[0]


def train_again_after_free_memory(prepares_again):
    host, net = accelerator("demo"), network()
    model = host.prepare(net)
    host.free_memory()
    model = host.prepare(model) if prepares_again else model
    optimizer = host.prepare(adamw(net.parameters()))
    host.backward(loss_of(model, own_batches(1)[0]))
    optimizer.step()
    return snapshot(net.parameters())


@pytest.mark.parametrize("prepares_again", [False, True])
def test_a_model_stays_shared_after_free_memory(ranks, prepares_again):
    assert identical(*ranks(2).run(train_again_after_free_memory, prepares_again))


class ByHand(Run):
    """The optimizer has the last layer, and the script updates the first from its gradient."""

    def optimizer(self, model):
        return adamw(model[2].parameters())

    def after_step(self, step):
        with torch.no_grad():
            for param in self.net[0].parameters():
                param -= 0.1 * param.grad
                param.grad = None


def mean_first_step():
    model = network()
    loss_of(model, own_batches(1)[0]).backward()
    dist.all_reduce(model[0].weight.grad)
    return (model[0].weight - 0.1 * model[0].weight.grad / dist.get_world_size()).detach()


def update_by_hand(front, method, options, per_node):
    history = on_nodes(ByHand(front, method, options, steps=3), per_node)["history"]
    torch.testing.assert_close(history[1][0], mean_first_step())
    return history[-1][:2]


@pytest.mark.parametrize(
    ("front", "method", "options", "per_node"),
    [
        *((front, method, {}, 1) for front, method in PAIRS[:3]),
        ("accelerate", "mtdao", {}, 2),
        pytest.param("fabric", "demo", {"shard": True}, 2, marks=needs_fsdp2),
    ],
)
def test_a_parameter_that_is_updated_by_hand_learns_from_all_ranks(ranks, front, method, options, per_node):
    assert identical(*ranks(2 * per_node).run(update_by_hand, front, method, options, per_node))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rare, self.unused = network(), nn.Linear(20, 20), nn.Linear(20, 20)

    def forward(self, x):
        return self.body(self.rare(x) if rank() else x)


def step_an_optimizer_on_the_side():
    host, net = accelerator("demo"), Branches()
    model, optimizer = host.prepare(net, adamw(net.body.parameters()))
    side = adamw(net.rare.parameters())
    with collectives() as while_accumulating, host.no_sync(model):
        loss_of(model, own_batches(1)[0]).backward()
    loss_of(model, own_batches(1)[0]).backward()
    optimizer.step()
    side.step()
    assert (while_accumulating, net.unused.weight.grad) == ([], None)
    assert net.rare.weight.grad.any()
    with pytest.raises(RuntimeError, match="never handed over"):
        adamw(net.body.parameters()).step()
    return snapshot(net.parameters())


def test_unheld_gradients_are_averaged_as_by_ddp(ranks):
    assert identical(*ranks(2).run(step_an_optimizer_on_the_side))


def collectives_of_a_backward_pass_beside_a_teacher():
    host, net = accelerator("mtdao"), network()
    model, teacher, _ = host.prepare(net, network(), adamw(net.parameters()))
    with collectives() as names:
        host.backward(loss_of(model, teacher(own_batches(1)[0]).detach()))
    return names


def test_a_model_that_the_backward_pass_does_not_reach_costs_nothing(ranks):
    assert ranks(2).run(collectives_of_a_backward_pass_beside_a_teacher) == [[], []]


class WithNaNs(Run):
    def batches(self):
        batches = super().batches()
        batches[[0, 4] if rank() == 0 else [2], 0, 0] = torch.nan
        return batches


class WithOwnBackward(WithNaNs):
    def _loop(self, model, backward, *rest):
        super()._loop(model, torch.Tensor.backward, *rest)


@pytest.mark.parametrize(
    ("run", "front", "method"), [*((WithNaNs, *each) for each in PAIRS[:3]), (WithOwnBackward, "accelerate", "mtdao")]
)
def test_a_batch_that_is_left_out_leaves_no_trace_in_the_statistics(ranks, run, front, method):
    for result in ranks(2).run(run(front, method, steps=6, norm=True)):
        assert all(each.isfinite().all() for each in result["final"])


def what_outlives_a_run(front, method):
    run = WithCentres(front, method, steps=3, norm=True)
    run()
    inner = getattr(run.stepper, "optimizer", run.stepper)
    held = {"weights": run.net[0].weight, "centres": run.centres, "optimizer": inner}
    held = {name: weakref.ref(each) for name, each in held.items()}
    del run, inner
    gc.collect()
    return [name for name, each in held.items() if each() is not None]


@pytest.mark.parametrize(("front", "method"), PAIRS[:3])
def test_nothing_outlives_the_scripts_own_objects(ranks, front, method):
    assert ranks(2).run(what_outlives_a_run, front, method) == [[], []]
