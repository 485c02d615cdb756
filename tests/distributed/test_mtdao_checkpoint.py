import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from marks import mostly_slow
from mtdao_runs import STEPS, advance, as_on_a_large_gpu_model, build, initial_weights, train
from ranks import identical, rank, snapshot
from recording import recorded_warnings, through_a_file
from torch.nn.parallel import DistributedDataParallel
from toys import loss_of, network

from lightning_demo.job.takeover import take_over
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync.engine import engine_of

PERIODS = {"weights_every": 4, "momenta_every": 3, "second_moment_every": 5}
VARIANTS = {
    "plain": PERIODS,
    "nesterov on adopt, bf16": {**PERIODS, "base": "adopt", "outer": "nesterov", "wire": "bf16"},
    "muon": {**PERIODS, "base": "muon"},
    "compressed": {"sync_every": 4, "wire": "compressed", "diagnostics": True},
    "overlap": {**PERIODS, "overlap": True, "diagnostics": True},
    "overlap by two steps, compressed": {"sync_every": 8, "momenta_every": 8, "overlap": True, "wire": "compressed"},
}


def load_weights(params, weights):
    with torch.no_grad():
        for param, weight in zip(params, weights, strict=True):
            param.copy_(weight)


def stop_and_resume_at_every_step(options, dtype):
    """Each checkpoint is taken between averagings, as it is, so the run that saved them is the one that did not."""
    expected = train(options, dtype=dtype)
    params, optimizer = build(options, dtype=dtype)
    for stop in range(STEPS):
        engine_of(optimizer).show_agreed_weights()
        agreed, saved = through_a_file((snapshot(params), optimizer.state_dict()))
        for is_managed in (False, True):
            new_params, new = build(options, dtype=dtype)
            engine = engine_of(new)
            engine._is_managed = is_managed
            if is_managed and stop % 2:  # a front end may load the two in either order
                new.load_state_dict(saved)
                load_weights(new_params, agreed)
            else:
                load_weights(new_params, agreed)
                new.load_state_dict(saved)
            if is_managed:
                assert engine.is_synchronized
                assert identical(snapshot(new_params), agreed)
                new.load_state_dict(through_a_file(new.state_dict()))
            assert identical(advance(new_params, new, range(stop, STEPS))[-1], expected[-1])
        assert identical(advance(params, optimizer, [stop])[0], expected[stop])


@pytest.mark.parametrize("name", mostly_slow(reversed(VARIANTS), every=4))
def test_resumes_bit_exactly_and_saving_changes_nothing(ranks, name):
    ranks(2).run(stop_and_resume_at_every_step, VARIANTS[name], torch.float32)


@pytest.mark.slow
def test_resumes_bit_exactly_in_bf16(ranks):
    ranks(2).run(stop_and_resume_at_every_step, PERIODS, torch.bfloat16)


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_a_copy_carries_on_like_the_original(options):
    with as_on_a_large_gpu_model():
        params, optimizer = build(options)
        advance(params, optimizer, range(8))
        twins = copy.deepcopy((params, optimizer))
        assert identical(advance(*twins, range(8, STEPS))[-1], advance(params, optimizer, range(8, STEPS))[-1])


def save_in_mid_period(options, is_partial=False):
    params, optimizer = build(options)
    own = advance(params, optimizer, range(5))[-1]
    momenta = [optimizer.state[param]["momentum_0"].clone() for param in params[:2]]
    if not is_partial:
        optimizer.consolidate_state_dict()
    return own, momenta, through_a_file(optimizer.state_dict())


def resume_elsewhere(options, weights, saved):
    params, optimizer = build(options)
    load_weights(params, weights)
    with recorded_warnings() as messages:
        optimizer.load_state_dict(saved)
    loaded = snapshot(params), [optimizer.state[param]["momentum_0"].clone() for param in params[:2]]
    with recorded_warnings() as later:
        advance(params, optimizer, range(5, 12))
        engine_of(optimizer).finish()
    assert not later
    return loaded, messages, [optimizer.state[param]["anchor"] for param in params[:8]]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("options", [PERIODS, VARIANTS["overlap"]], ids=["plain", "overlap"])
def test_other_workers_start_from_the_mean(ranks, workers, options):
    own, momenta, saved = zip(*ranks(2).run(save_in_mid_period, options), strict=True)
    means = tuple([(a + b) / 2 for a, b in zip(*each, strict=True)] for each in (own, momenta))
    loaded, messages, anchors = zip(*ranks(workers).run(resume_elsewhere, options, own[0], saved[0]), strict=True)
    torch.testing.assert_close(loaded, [means] * workers)
    assert all("comes from 2 workers" in message for (message,) in messages)
    assert identical(*anchors)


@pytest.mark.parametrize(
    "options", [VARIANTS["nesterov on adopt, bf16"], VARIANTS["overlap"]], ids=["plain", "overlap"]
)
def test_a_partial_checkpoint_keeps_the_replicas_consistent(ranks, options):
    own, _, saved = ranks(2).run(save_in_mid_period, options, is_partial=True)[0]
    _, messages, anchors = zip(*ranks(2).run(resume_elsewhere, options, own, saved), strict=True)
    assert messages[0] == []
    assert "partial" in messages[1][0]
    assert identical(*anchors)


def test_another_base_is_refused_and_the_optimizer_stays_whole():
    saved = save_in_mid_period(PERIODS)[2]
    params, optimizer = build({"base": "adopt"})
    with pytest.raises(ValueError, match="only makes sense with base='adam', but this run has base='adopt'"):
        optimizer.load_state_dict(saved)
    assert identical(advance(params, optimizer, range(STEPS))[-1], train({"base": "adopt"})[-1])


def test_a_state_dict_from_before_the_first_step_leaves_later_weights_alone():
    params, optimizer = build(PERIODS)
    optimizer.load_state_dict(optimizer.state_dict())
    load_weights(params, [torch.full_like(param, 3) for param in params])
    assert all((weight - 3).abs().max() < 1 for weight in advance(params, optimizer, range(4))[-1][:2])


def losses_after_ddp(make_optimizer, variants):
    """The worst validation loss in the steps after a checkpoint: under DDP, and then under each variant."""
    generator = torch.Generator().manual_seed(rank())
    validation = torch.randn(256, 20, generator=torch.Generator().manual_seed(9))

    def worst_loss(model, optimizer, steps):
        losses = []
        for batch in torch.randn(steps, 16, 20, generator=generator):
            optimizer.zero_grad()
            (
                model(batch) - batch.roll(1, dims=1) - torch.randn(16, 20, generator=generator) / 4
            ).square().mean().backward()
            optimizer.step()
            mean = network()  # apart from the model, as agreed_weights() would end the period
            with torch.no_grad():
                for own, param in zip(model.parameters(), mean.parameters(), strict=True):
                    dist.all_reduce(param.copy_(own).div_(dist.get_world_size()))
                losses.append(float(loss_of(mean, validation)))
        return max(losses)

    model = network()
    wrapped, optimizer = DistributedDataParallel(model), make_optimizer(model.parameters())
    worst_loss(wrapped, optimizer, 150)
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    worst = [worst_loss(wrapped, optimizer, 30)]
    for options, when in variants:
        model = network()
        model.load_state_dict(weights)
        optimizer = make_optimizer(model.parameters())
        if when == "before":
            optimizer.load_state_dict(copy.deepcopy(saved))
        take_over(optimizer, MTDAOOptions.from_keywords({"sync_every": 8} | options))
        if when == "after":
            optimizer.load_state_dict(saved)
        worst.append(worst_loss(model, optimizer, 30))
    return worst


def test_a_ddp_checkpoint_resumes_without_a_loss_spike(ranks):
    variants = [({}, "before"), ({}, "after"), ({"base": "adopt"}, "after"), ({"sync_every": None}, "after")]
    variants += [({"gain": 2}, "after"), ({"gain": 2}, "never")]  # the default gain's warm-up would hide a fresh start
    ddp, *adopted, fresh = ranks(2).run(losses_after_ddp, partial(torch.optim.AdamW, lr=0.01), variants)[0]
    assert max(adopted) < 1.25 * ddp
    assert fresh > 1.5 * ddp


@pytest.mark.parametrize("make_optimizer", [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW])
def test_the_same_rule_carries_on_from_torchs_state_exactly(make_optimizer):
    params = initial_weights()
    theirs = make_optimizer(params, lr=0.05)
    advance(params, theirs, range(4))
    twins, ours = copy.deepcopy((params, theirs))
    take_over(ours, MTDAOOptions.from_keywords({"preset": "local_adam"} if "betas" in ours.defaults else {}))
    torch.testing.assert_close(advance(twins, ours, range(6, 10)), advance(params, theirs, range(6, 10)))


def test_the_muon_base_takes_adams_first_moment_alone():
    params = initial_weights()
    optimizer = torch.optim.AdamW(params)
    advance(params, optimizer, range(1))
    gradient = params[3].grad
    take_over(optimizer, MTDAOOptions(base="muon"))
    torch.testing.assert_close(optimizer.state[params[3]], {"unshared": (), "step": 1, "momentum_0": gradient})


def test_state_that_is_of_no_use_is_warned_of():
    params = initial_weights()
    optimizer = torch.optim.SGD(params, 0.1, momentum=0.9)
    advance(params, optimizer, range(1))
    with pytest.warns(UserWarning, match="'adam' rule cannot use this optimizer state"):
        take_over(optimizer, MTDAOOptions(base="adam"))
    assert not optimizer.state


def resume_with_no_state_on(lost):
    options = {"sync_every": 2, "outer": "nesterov"}
    params, optimizer = build(options)
    advance(params, optimizer, range(3))
    with optimizer.agreed_weights():
        weights, saved = through_a_file((snapshot(params), optimizer.state_dict()))
    if rank() == lost:
        saved["demo"]["workers"] = {}
    params, optimizer = build(options)
    load_weights(params, weights)
    with recorded_warnings() as messages:
        optimizer.load_state_dict(saved)
        history = advance(params, optimizer, range(3, 12))
    assert ("partial" in messages[0]) == (rank() == lost)
    return [weight for after_averaging in history[::2] for weight in after_averaging]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_that_finds_no_state_at_all_is_brought_into_line(ranks, lost):
    assert identical(*ranks(2).run(resume_with_no_state_on, lost))
