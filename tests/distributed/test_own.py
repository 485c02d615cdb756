"""Both methods around the script's own optimizer."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from conformance import gain_of
from marks import mostly_slow
from own_optimizers import ALL, build, builder, case
from ranks import identical, rank, snapshot
from recording import through_a_file, warnings_of
from reference_own import OwnReference
from torch import nn
from toys import loss_of, network, noise, take_steps

from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.options.job import METHODS
from lightning_demo.sync.engine import engine_of

both_methods = pytest.mark.parametrize("method", METHODS)
LOSSLESS = {"demo": {"topk": 64, "chunk": 8, "value_bits": 32}, "mtdao": {"sync_every": 1}}


def as_itself(optimizer, method, topology=None, **options):
    options = {METHODS[method].rule_option: "own", **({"sync_every": 4} if method == "mtdao" else {}), **options}
    optimizer.start_up_line = take_over(optimizer, METHODS[method].from_keywords(options), topology)
    return optimizer


def weights(dtype=torch.float32):
    return [nn.Parameter(0.3 * noise(*shape, seed=0).to(dtype)) for shape in ((64, 64), (37,))]


def agreed(optimizer):
    engine_of(optimizer).finish()
    engine_of(optimizer).swap_in_average()
    return snapshot(param for group in optimizer.param_groups for param in group["params"])


def eagerly(function, *args):
    """torchao compiles its step, which takes a C++ compiler and a minute."""
    with torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext():
        return function(*args)


def alone_and_as_one_worker(name, method):
    results = []
    for is_ours in (False, True):
        params = weights()
        optimizer = build(name, params)
        cls = type(optimizer)
        if is_ours:
            as_itself(optimizer, method, Topology.of_group(dist.new_subgroups(1)[0]))
        take_steps(optimizer, 9)
        assert type(optimizer) is cls
        results.append(snapshot(params))
    return results


@pytest.mark.each_value_once
@both_methods
@pytest.mark.parametrize("name", ALL)
def test_one_worker_is_the_optimizer_alone(ranks, name, method):
    alone, ours = ranks(2).run(eagerly, alone_and_as_one_worker, name, method)[0]
    assert identical(alone, ours)
    assert not identical(ours, weights())


def fit(name, method):
    """The first and the last held-out loss, and the weights. Without a method the gradients are averaged, as by DDP."""
    model, held_out = network(), noise(256, 20, seed=9)
    optimizer, first = build(name, list(model.parameters())), loss_of(model, held_out).item()
    if method:
        as_itself(optimizer, method)
    for batch in noise(60, 32, 20, seed=rank()):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for param in () if method else model.parameters():
            dist.all_reduce(param.grad.div_(2))
        optimizer.step()
    if method:
        agreed(optimizer)
    if "ScheduleFree" in name:
        optimizer.eval()
    return first, loss_of(model, held_out).item(), snapshot(model.parameters())


@pytest.mark.parametrize("name", mostly_slow(ALL, every=6))
def test_two_workers_learn_as_much_as_under_ddp_and_end_with_one_model(ranks, name):
    first, under_ddp, _ = ranks(2).run(eagerly, fit, name, None)[0]
    assert under_ddp < first
    for method in METHODS:
        (_, last, ours), (_, _, others) = ranks(2).run(eagerly, fit, name, method)
        assert identical(ours, others)
        assert 0.8 < (first - last) / (first - under_ddp) < 1.3, method


def resume_midway(name, method):
    params = weights()
    optimizer = as_itself(build(name, params), method)
    take_steps(optimizer, 6)
    saved = through_a_file((snapshot(params), optimizer.state_dict()))
    take_steps(optimizer, 4, first=6)
    loaded = [nn.Parameter(each) for each in saved[0]]
    resumed = as_itself(build(name, loaded), method)
    resumed.load_state_dict(saved[1])
    take_steps(resumed, 4, first=6)
    return snapshot(params), snapshot(loaded)


@pytest.mark.each_value_once
@both_methods
@pytest.mark.parametrize("name", ALL)
def test_resume_is_bit_exact(ranks, name, method):
    for straight, resumed in ranks(2).run(eagerly, resume_midway, name, method):
        assert identical(straight, resumed)


ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5, eps=1e-3)
RMSPROP = partial(torch.optim.RMSprop, lr=0.01, eps=1e-3)
# What the script builds, and what DeMo should find out about it.
EQUATIONS = {
    "SGD": (builder("torch.optim.SGD"), {"memory": 9, "decay": 0, "beta2": None}),
    "AdamW": (ADAMW, {"memory": 9, "decay": 0.005, "beta2": 0.999, "eps": 1e-3}),
    "RMSprop": (RMSPROP, {"memory": 0, "decay": 0, "beta2": 0.99}),
    "with momentum": (partial(RMSPROP, momentum=0.5), {"memory": 1, "decay": 0, "beta2": 0.99}),
}
SMALL_PACKET = {"topk": 7, "chunk": 8, "value_bits": 32, "gain": 1.5}


def step_one_parameter(build_optimizer, shape):
    param = nn.Parameter(noise(*shape, seed=0))
    optimizer = as_itself(build_optimizer([param]), "demo", **SMALL_PACKET)
    for step in range(5):
        param.grad = 0.01 * noise(*shape, seed=10 * step + rank() + 1)
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize("shape", [(21, 13), (37,)])
@pytest.mark.parametrize("name", EQUATIONS)
def test_demo_matches_the_equations(ranks, name, shape):
    theirs, traits = EQUATIONS[name]
    reference = OwnReference(noise(*shape, seed=0), 2, theirs, **traits, **SMALL_PACKET)
    for step in range(5):
        reference.step([0.01 * noise(*shape, seed=10 * step + worker + 1) for worker in range(2)])
    first, second = ranks(2).run(step_one_parameter, theirs, shape)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, reference.result()[0].float(), atol=5e-6, rtol=0)


def adamw_both_ways():
    """In float64, so that reading a step off the weights loses nothing. The first step has a learning rate of zero."""
    results = []
    for update in ("adam", "own"):
        params = weights(torch.float64)
        optimizer = ADAMW(params)
        take_over(optimizer, METHODS["demo"](update=update, value_bits=32))
        for step in range(8):
            optimizer.param_groups[0]["lr"] = 0.002 * step
            for param in params:
                param.grad = (1 + 3 * rank()) * noise(*param.shape, seed=10 * step + rank()).double()
            optimizer.step()
        results.append(snapshot(params))
    return results


def test_adam_is_the_fused_form_of_adamw_as_itself(ranks):
    fused, itself = ranks(2).run(adamw_both_ways)[0]
    assert (fused[0] - weights(torch.float64)[0]).abs().max() > 0.01
    torch.testing.assert_close(fused, itself, atol=1e-6, rtol=0)


def sgd_with_everything_sent(method):
    ours, theirs = weights(), weights()
    optimizer = as_itself(build("torch.optim.SGD", ours, lr=0.3), method, **LOSSLESS[method])
    under_ddp = build("torch.optim.SGD", theirs, lr=0.3)
    for step in range(8):
        take_steps(optimizer, 1, first=step)
        for param, twin in zip(ours, theirs, strict=True):
            twin.grad = param.grad / 2
            dist.all_reduce(twin.grad)
        under_ddp.step()
    torch.testing.assert_close(ours, theirs)


@both_methods
def test_sgd_with_everything_sent_is_ddp_weight_decay_included(ranks, method):
    ranks(2).run(sgd_with_everything_sent, method)


def train_with_masks(name, method, options):
    """A padding row, an idle expert, and single elements get no gradient."""
    table, experts = nn.Parameter(noise(200, 64, seed=0)), nn.Parameter(noise(4, 30, 20, seed=1))
    masks = [noise(200, 64, seed=2) > -1, torch.ones(4, 30, 20, dtype=torch.bool)]
    masks[0][0], masks[1][2] = False, False
    optimizer = torch.optim.AdamW([table, experts], 0.01, weight_decay=0) if name == "AdamW" else None
    optimizer = optimizer or build(name, [table, experts], weight_decay=0)
    take_over(optimizer, METHODS[method].from_keywords(options))
    before = snapshot([table, experts])
    for step in range(12):
        for param, mask in zip((table, experts), masks, strict=True):
            param.grad = mask * noise(*param.shape, seed=10 * step + rank())
        optimizer.step()
    for old, new, mask in zip(before, agreed(optimizer), masks, strict=True):
        assert torch.equal(new[~mask], old[~mask])
        assert (new != old)[mask].float().mean() > 0.1


@pytest.mark.parametrize(
    ("method", "options"), [("demo", {}), ("demo", {"overlap": True}), ("mtdao", {"sync_every": 4})]
)
@pytest.mark.parametrize("name", ["AdamW", "torch.optim.SGD", "torch.optim.RMSprop"])
def test_what_gets_no_gradient_does_not_move(ranks, name, method, options):
    ranks(2).run(train_with_masks, name, method, options)


def state_dtypes_and_line(method):
    optimizer = as_itself(build("bitsandbytes.optim.AdamW8bit", [nn.Parameter(noise(512, 512, seed=0))]), method)
    take_steps(optimizer, 2)
    (entry,) = optimizer.state.values()
    return entry["state1"].dtype, entry["state2"].dtype, optimizer.start_up_line


@pytest.mark.parametrize("name", [case("bitsandbytes.optim.AdamW8bit")])
@pytest.mark.parametrize(("method", "added"), [("demo", "buffer adds 1.05 MB"), ("mtdao", "adds 1.05 MB")])
def test_8_bit_state_stays_8_bit_and_the_start_up_line_gives_the_memory(ranks, name, method, added):
    *dtypes, line = ranks(2).run(state_dtypes_and_line, method)[0]
    assert dtypes == [torch.uint8] * 2
    assert added in line


def take_steps_below_bf16s_resolution(method):
    param = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = build("torchao.optim.AdamW8bit", [param], lr=5e-4, weight_decay=0, bf16_stochastic_round=True)
    as_itself(optimizer, method, gain=1)
    torch.manual_seed(rank())
    for _ in range(200):
        param.grad = torch.ones_like(param)
        optimizer.step()
    return agreed(optimizer)[0].float().mean().item()


@both_methods
@pytest.mark.parametrize("name", [case("torchao.optim.AdamW8bit")])
def test_stochastic_rounding_is_kept(ranks, name, method):
    assert 1 - ranks(2).run(eagerly, take_steps_below_bf16s_resolution, method)[0] == pytest.approx(0.1, rel=0.2)


def measured_gain(shared):
    """``shared`` is the share of a gradient's variance that all workers have in common."""
    param = nn.Parameter(torch.zeros(64, 64))
    optimizer = torch.optim.AdamW([param])
    take_over(optimizer, METHODS["demo"]())
    gains = []
    for step in range(80):
        common, own = noise(64, 64, seed=10 * step), noise(64, 64, seed=10 * step + rank() + 1)
        param.grad = shared**0.5 * common + (1 - shared) ** 0.5 * own
        optimizer.step()
        gains.append(gain_of(optimizer))
    return sum(gains) / len(gains)


@pytest.mark.parametrize("shared", mostly_slow([0, 0.5, 1], every=2))
def test_the_gain_is_what_the_mean_of_the_gradients_loses_in_size(ranks, shared):
    (gain,) = set(ranks(3).run(measured_gain, shared))
    assert gain == pytest.approx((shared + (1 - shared) / 3) ** -0.5, rel=0.05)


def gain_after_large_common_gradients():
    """Beside the ratio of the second moments that this worker's gradients and the workers' mean would give."""
    param = nn.Parameter(torch.zeros(64, 64))
    optimizer = torch.optim.AdamW([param], betas=(0.9, 0.99))
    take_over(optimizer, METHODS["demo"]())
    own_moment = mean_moment = 0
    for step in range(70):
        common = 3 * noise(64, 64, seed=10 * step) * (step < 20)
        gradients = torch.stack([common + noise(64, 64, seed=10 * step + each + 1) for each in range(3)])
        own_moment = 0.99 * own_moment + gradients[rank()].square().mean()
        mean_moment = 0.99 * mean_moment + gradients.mean(dim=0).square().mean()
        param.grad = gradients[rank()]
        optimizer.step()
    return gain_of(optimizer), (own_moment / mean_moment).sqrt().item()


def test_the_gain_remembers_as_long_as_the_second_moment(ranks):
    for gain, expected in ranks(3).run(gain_after_large_common_gradients):
        assert gain == pytest.approx(expected, rel=0.07)


def resume_on_other_workers(saved, method):
    params = [nn.Parameter(each.clone()) for each in saved["weights"]]
    optimizer = as_itself(build("torch.optim.SGD", params), method)
    _, warned = warnings_of(lambda: optimizer.load_state_dict(saved["optimizer"]))
    assert all("momentum_buffer" in optimizer.state[param] for param in params)
    take_steps(optimizer, 2, first=6)
    return agreed(optimizer), warned


def save_every_worker(method):
    optimizer = as_itself(build("torch.optim.SGD", weights()), method)
    take_steps(optimizer, 6)
    mean = agreed(optimizer)
    optimizer.consolidate_state_dict()
    return through_a_file({"weights": mean, "optimizer": optimizer.state_dict()})


@both_methods
def test_resume_on_another_number_of_workers(ranks, method):
    saved = ranks(2).run(save_every_worker, method)[0]
    results, warned = zip(*ranks(3).run(resume_on_other_workers, saved, method), strict=True)
    assert identical(*results)
    assert all("2 workers" in each for each in warned)
    assert 0 < (results[0][0] - saved["weights"][0]).abs().mean() < 0.1


class Communicating(torch.optim.SGD):
    def step(self, closure=None):
        dist.all_reduce(torch.zeros(1))
        return super().step(closure)


def refuse_an_optimizer_that_communicates(method):
    with pytest.raises(TypeError, match="Communicating communicates between ranks in its step"):
        take_steps(as_itself(Communicating(weights(), lr=0.1), method), 1)


@both_methods
def test_an_optimizer_that_communicates_is_refused(ranks, method):
    ranks(2).run(refuse_an_optimizer_that_communicates, method)


class NeedsTheModel(torch.optim.RMSprop):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.01)
        self.shapes = {param: param.shape for param in model.parameters()}

    def step(self, closure=None):
        assert all(self.shapes[param] == param.shape for param in self.param_groups[0]["params"])
        loss = super().step(closure)
        self.zero_grad()
        return loss


class TakesNoOtherParameters(torch.optim.SGD):
    def step(self, closure=None):
        assert len(self.param_groups[0]["params"]) == 2
        return super().step(closure)


def train_odd_optimizers(method):
    """The first frees its gradients too, and has a group that is frozen at set-up."""
    results = []
    for make in (NeedsTheModel, lambda model: torch.optim.RMSprop(model.parameters(), lr=0.01)):
        model = network()
        optimizer = as_itself(make(model.requires_grad_(make is not NeedsTheModel)), method)
        assert not engine_of(optimizer).own.traits[0].is_linear
        model.requires_grad_(True)
        take_steps(optimizer, 4)
        results.append(agreed(optimizer))
    assert identical(*results)
    with pytest.raises(TypeError, match="a copy of it could not take a step.*set the `gain` option"):
        take_steps(as_itself(TakesNoOtherParameters(weights(), lr=0.1), method), 1)
    take_steps(as_itself(TakesNoOtherParameters(weights(), lr=0.1), method, gain=1), 1)


@both_methods
def test_an_optimizer_that_cannot_be_built_anew_is_copied_or_else_refused(ranks, method):
    ranks(2).run(train_odd_optimizers, method)


def push_bf16_weights_up(method):
    """Both the steps and the decay are below the weights' resolution."""
    param = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    optimizer = as_itself(torch.optim.AdamW([param], 1e-3, weight_decay=1.0, amsgrad=True), method)
    for _ in range(30):
        param.grad = -torch.ones_like(param)
        optimizer.step()
    return agreed(optimizer)[0].min().item()


@both_methods
def test_a_decay_that_the_optimizer_rounds_away_is_not_applied(ranks, method):
    assert ranks(2).run(push_bf16_weights_up, method)[0] >= 1


def train_with_a_trip(has_trip):
    """Casting replaces the weights' storage, as a move between devices does."""
    model = network()
    optimizer = as_itself(build("torch.optim.SGD", list(model.parameters())), "demo")
    take_steps(optimizer, 2)
    if has_trip:
        model.double()
        optimizer.state_dict()
        model.float()
    take_steps(optimizer, 2, first=2)
    return snapshot(model.parameters())


def test_training_goes_on_after_a_save_with_the_model_elsewhere(ranks):
    assert identical(*(ranks(2).run(train_with_a_trip, has_trip)[0] for has_trip in (False, True)))
