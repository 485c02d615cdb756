"""What DeMo's defaults promise: DDP's solution, a topk that follows the run, and room for the script's writes."""

import pytest
import torch
import torch.distributed as dist
from losses.optimizers import Lion
from node_jobs import topology_of
from ranks import identical, rank, snapshot
from recording import through_a_file
from torch import nn
from toys import loss_of, network, noise, take_steps

from lightning_demo.job.takeover import take_over
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

OPTIMIZERS = {
    "AdamW": lambda params, lr: torch.optim.AdamW(params, lr, weight_decay=0),
    "RMSprop": torch.optim.RMSprop,
    "SGD": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.5),
}


def start(name, params, lr=0.01, each=1, **options):
    optimizer = OPTIMIZERS[name](params, lr)
    take_over(optimizer, DeMoOptions(**options), topology_of(each))
    return optimizer


def pull_with_unequal_weights(name):
    """Rank 0 pulls to 1 with the weight 9, and rank 1 to 0 with the weight 1. DDP comes to rest at 0.9."""
    param = nn.Parameter(torch.full((16, 16), 0.5))
    optimizer = start(name, [param])
    for step in range(128):
        optimizer.param_groups[0]["lr"] = (0.01 if name == "SGD" else 0.03) * (1 - step / 128)
        param.grad = (param.detach() - (1 - rank())) * (9 - 8 * rank()) + 0.1 * noise(16, 16, seed=2 * step + rank())
        optimizer.step()
    return param.mean().item()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_workers_that_differ_come_to_rest_where_ddp_does(ranks, name):
    (resting_point,) = set(ranks(2).run(pull_with_unequal_weights, name))
    assert resting_point == pytest.approx(0.9, abs=0.02)


def with_everything_sent_and_equal_gradients():
    ours, theirs = ([nn.Parameter(noise(30, 20, seed=0))] for _ in range(2))
    optimizers = start("AdamW", ours, topk=4096, value_bits=32), OPTIMIZERS["AdamW"](theirs, 0.01)
    for step in range(8):
        for (param,), optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = noise(30, 20, seed=step)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_workers_that_agree_and_send_everything_take_adams_steps(ranks):
    ranks(3).run(with_everything_sent_and_equal_gradients)


def steps_of_steady_rows(update):
    """In units of the learning rate. Two rows have one steady gradient on all workers, and the others have noise."""
    param, steady = nn.Parameter(torch.zeros(64, 64)), 0.01 * noise(2, 64, seed=99).sign()
    optimizer = start("AdamW", [param], 1e-3, topk=4096, value_bits=32, update=update)
    for step in range(24):
        before = param.detach().clone()
        param.grad = torch.cat([steady, noise(62, 64, seed=4 * step + rank())])
        optimizer.step()
    steps = (before - param.detach()) / 1e-3
    return (steps[:2] * steady.sign()).mean().item(), steps[2:].square().mean().sqrt().item(), steps


def test_the_gain_lengthens_only_the_steps_that_noise_has_shortened(ranks):
    # The expected lengths are those of Adam's steps under DDP.
    (steady, noisy, fused), (_, _, own) = (ranks(4).run(steps_of_steady_rows, each)[0] for each in ("adam", "own"))
    assert steady == pytest.approx(1, rel=0.1)
    assert noisy == pytest.approx((0.1 / 1.9 * (1 + 0.9**24) / (1 - 0.9**24)) ** 0.5, rel=0.1)
    torch.testing.assert_close(fused, own, atol=0.02, rtol=0)


def change_when_topk_rises(exchange):
    """Of the weights, in a step whose own length is next to nothing."""
    param = nn.Parameter(noise(64, 64, seed=0))
    optimizer = start("AdamW", [param], 0.5, exchange=exchange)
    take_steps(optimizer, 2)
    assert engine_of(optimizer).rule.topk == 64
    optimizer.param_groups[0]["lr"], before = 1e-6, param.detach().clone()
    take_steps(optimizer, 1, 2)
    assert engine_of(optimizer).rule.topk == 256
    return (param.detach() - before).abs().max().item()


@pytest.mark.parametrize("exchange", ["all_gather", "two_hops"])
def test_a_backlog_that_raises_topk_does_not_land_on_the_weights(ranks, exchange):
    assert max(ranks(2).run(change_when_topk_rises, exchange)) < 1e-4


def first_topk(cls):
    optimizer = cls([nn.Parameter(noise(64, 64, seed=0))], 1e-4)
    take_over(optimizer, DeMoOptions())
    take_steps(optimizer, 1)
    return engine_of(optimizer).rule.topk


def test_topk_starts_higher_for_steps_that_compress_worse(ranks):
    classes = torch.optim.AdamW, torch.optim.RMSprop, Lion
    assert [ranks(2).run(first_topk, cls)[0] for cls in classes] == [64, 256, 1024]


def topks_of(lr, skew, **options):
    """At each step, and the same after a resume at step 10."""
    runs, saved = [], None
    for first in (0, 10):
        param = nn.Parameter(noise(64, 64, seed=0) if saved is None else saved[0])
        optimizer, topks = start("AdamW", [param], lr, **options), []
        if saved is not None:
            optimizer.load_state_dict(saved[1])
        for step in range(first, 20):
            param.grad = noise(64, 64, seed=2 * step + rank()) + skew * noise(64, 64, seed=99 + rank())
            optimizer.step()
            topks.append(engine_of(optimizer).rule.topk)
            saved = through_a_file((param.detach(), optimizer.state_dict())) if step == 9 else saved
        runs.append((topks, param.detach()))
    (topks, straight), (resumed_topks, resumed) = runs
    assert resumed_topks == topks[10:]
    assert torch.equal(straight, resumed)
    assert engine_of(optimizer).diagnostics == ({} if "topk" in options else {"demo/topk": topks[-1]})
    return topks


@pytest.mark.parametrize(
    ("lr", "skew", "options", "last"),
    [
        (1e-3, 0, {}, 64),
        (0.055, 0, {}, 256),
        (0.5, 0, {}, 1024),
        (1e-3, 3, {}, 256),
        (0.2, 3, {"topk": 64}, 64),
        (0.5, 0, {"overlap": True}, 1024),
    ],
)
def test_topk_rises_with_what_waits_or_with_skew_unless_it_is_given(ranks, lr, skew, options, last):
    first, second = ranks(2).run(topks_of, lr, skew, **options)
    assert first == second
    assert (first[0], first[-1]) == (64, last)


def calm_down():
    param = nn.Parameter(noise(64, 64, seed=0))
    optimizer, topks = start("AdamW", [param], 0.5), []
    for lr, first, steps in ((0.5, 0, 8), (1e-4, 8, 58), (1e-4, 66, 64)):
        optimizer.param_groups[0]["lr"] = lr
        take_steps(optimizer, steps, first)
        topks.append(engine_of(optimizer).rule.topk)
    return topks


def test_topk_falls_again(ranks):
    assert ranks(2).run(calm_down) == [[1024, 256, 64]] * 2


def weights_with(name, **options):
    optimizer = start(name, [nn.Parameter(noise(30, 20, seed=0))], **options)
    take_steps(optimizer, 3)
    return snapshot(optimizer.param_groups[0]["params"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_option_at_its_default_changes_nothing(ranks, name):
    defaults = {"alpha": 1, "beta": 1, "transform": "identity", "update": "adam" if name == "AdamW" else "own"}
    assert identical(ranks(2).run(weights_with, name)[0], ranks(2).run(weights_with, name, **defaults)[0])


def roll_back(name, each, dtype=torch.float32, **options):
    """After steps that went astray, the best weights come back through ``.data``, and the optimizer starts afresh."""
    best = noise(130, 70, seed=0).to(dtype)
    param = nn.Parameter(best.clone())
    optimizer = start(name, [param], 1.0, each, topk=64, **options)
    for step in range(5):
        param.grad = noise(130, 70, seed=10 * step + rank() // each).to(dtype)
        optimizer.step()
    param.data.copy_(best)
    optimizer.param_groups[0]["lr"] = 1e-6
    for _ in range(5):
        optimizer.step()
    engine_of(optimizer).finish()
    return (param - best).abs().max().item()


@pytest.mark.parametrize(
    ("name", "size", "each", "options"),
    [
        ("AdamW", 2, 1, {}),
        ("SGD", 2, 1, {"dtype": torch.bfloat16}),
        ("AdamW", 4, 2, {"exchange": "two_hops", "overlap": True}),
        ("RMSprop", 4, 1, {"exchange": "two_hops"}),
    ],
)
def test_nothing_of_earlier_steps_lands_on_weights_that_the_script_wrote(ranks, name, size, each, options):
    assert max(ranks(size).run(roll_back, name, each, **options)) < 1e-3


def climb_under_a_mask(is_masked):
    """The script writes in its closure, as a Lightning module does in its training step."""
    param, mask = nn.Parameter(torch.zeros(64, 64)), noise(64, 64, seed=0) > 0
    optimizer = start("SGD", [param], topk=64)

    def closure():
        param.data.masked_fill_(mask & is_masked, 0)
        param.grad = -1 - 0.1 * noise(64, 64, seed=1)

    for _ in range(100):
        optimizer.step(closure)
    return param[~mask].mean().item()


def test_a_mask_at_every_step_does_not_slow_the_other_weights(ranks):
    masked, free = (ranks(2).run(climb_under_a_mask, is_masked)[0] for is_masked in (True, False))
    assert masked == pytest.approx(free, rel=0.05)


def weights_during_and_between_steps(name):
    model, seen = network(), {"during": [], "between": []}
    optimizer = start(name, list(model.parameters()), overlap=True, topk=64)
    for batch in noise(4, 8, 20, seed=rank()):
        engine_of(optimizer).restore_local()
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        seen["during"].append(snapshot(model.parameters()))
        optimizer.step()
        seen["between"].append(snapshot(model.parameters()))
    engine_of(optimizer).finish()
    dist.barrier()
    return seen


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_under_overlap_a_workers_packet_stands_in_only_during_its_training_pass(ranks, name):
    first, second = ranks(2).run(weights_during_and_between_steps, name)
    assert all(map(identical, first["between"], second["between"]))
    assert not any(map(identical, first["during"][1:], second["during"][1:]))
