import copy
import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from marks import mostly_slow, needs_muon
from mtdao_runs import advance, as_on_a_large_gpu_model, assert_matches_reference, build, initial_weights, train
from ranks import collectives, identical, rank, snapshot
from recording import recorded_warnings
from reference_mtdao import Settings
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from toys import loss_of, network, own_batches

from lightning_demo.job.takeover import take_over
from lightning_demo.optim import MTDAO
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync.engine import engine_of


def taken_over(optimizer, **options):
    take_over(optimizer, MTDAOOptions.from_keywords(options))
    return optimizer


def fit(model, optimizer, batches, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return snapshot(model.parameters())


def two_groups(model):
    return [{"params": model[0].parameters(), "lr": 0.02, "weight_decay": 0}, {"params": model[2].parameters()}]


def sgd_under_ddp_and_at_period_one():
    for settings in ({}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.8, "dampening": 0.3, "maximize": True}):
        results = []
        for is_ddp in (True, False):
            model = network()
            optimizer = torch.optim.SGD(two_groups(model), lr=0.05, weight_decay=0.1, **settings)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], 9, cycle_momentum=bool(settings))
            if is_ddp:
                model = DistributedDataParallel(model)
            else:
                taken_over(optimizer, sync_every=1)
            results.append(fit(model, optimizer, own_batches(), cycle))
        torch.testing.assert_close(*results, atol=1e-6, rtol=0)


@pytest.mark.parametrize("workers", [2, 3])
def test_sgd_at_period_one_is_ddp(ranks, workers):
    ranks(workers).run(sgd_under_ddp_and_at_period_one)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("maximize", [False, True])
def test_local_adam_alone_is_torchs(cls, maximize):
    results = []
    for is_ours in (False, True):
        model = network()
        optimizer = cls(two_groups(model), lr=0.01, betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1, maximize=maximize)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        if is_ours:
            taken_over(optimizer, preset="local_adam", sync_every=3)
        results.append(fit(model, optimizer, own_batches(), scheduler))
    torch.testing.assert_close(*results, atol=1e-6, rtol=0)


@needs_muon
@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_local_muon_alone_is_torchs_and_carries_on_from_its_state(adjust_lr_fn):
    def matrices(params):
        return [param for param in params if param.ndim == 2 and param.numel()]

    params = initial_weights()
    theirs = torch.optim.Muon(matrices(params), lr=0.02, momentum=0.8, adjust_lr_fn=adjust_lr_fn)
    before = advance(params, theirs, range(4))[-1]
    twins, ours = copy.deepcopy((params, theirs))
    taken_over(ours, betas=0.8, omegas=0.8, momentum_warmup=0)  # Nesterov's form
    expected, actual = advance(params, theirs, range(6, 10))[-1], advance(twins, ours, range(6, 10))[-1]
    for start, torchs, own in zip(*map(matrices, (before, expected, actual)), strict=True):
        assert (own - torchs).norm() <= 0.04 * (torchs - start).norm()  # torch works in bf16


@pytest.mark.parametrize(
    ("lr", "steps", "options", "gains"),
    [
        (1e-4, 1, {}, (2, 2)),
        (3e-3, 1, {}, (2, 0.5)),
        (0.1, 1, {}, (0.2, 0.2)),
        (0.1, 250, {}, (1, 1)),
        (0.1, 150, {"momentum_warmup": 1}, (2, 2)),
        (0.1, 1, {"gain": 2}, (2, 2)),
        (0.1, 1, {"momentum_warmup": 0}, (2, 2)),
    ],
)
def test_a_fixed_periods_gain_warms_up_unless_the_step_is_small_for_the_fan_in(lr, steps, options, gains):
    params = [torch.zeros(3), torch.zeros(3, 100)]
    optimizer = MTDAO(params, lr, 0, sync_every=32, **options)
    for _ in range(steps):
        for param in params:
            param.zero_().grad = -torch.ones_like(param)
        optimizer.step()
    assert [float(param.mean()) / lr for param in params] == pytest.approx(gains, rel=1e-4)


def test_betas_on_sgd_keep_the_length_of_its_step():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = taken_over(torch.optim.SGD([weight], lr=0.1, momentum=0.9), betas=0.99)
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == pytest.approx(-1.0)


def collectives_and_bytes():
    params, optimizer = build({"sync_every": 4})
    with collectives() as between:
        advance(params, optimizer, range(3))
    assert engine_of(optimizer).traffic.take()["sent_bytes"] == 0
    with collectives() as at_averaging:
        advance(params, optimizer, [3])
    assert (between, at_averaging) == ([], ["all_gather", "all_reduce"])
    used = sum(param.numel() for param in params[:-1])
    assert 0 < engine_of(optimizer).traffic.take()["sent_bytes"] - 3 * 4 * used < 64

    for options, least, most in (({}, 10, 11), ({"wire": "bf16"}, 20, 22), ({"wire": "compressed"}, 200, 2000)):
        model = network().append(nn.Linear(20, 20).requires_grad_(False))
        optimizer = MTDAO(model.parameters(), sync_every=32, **options)
        fit(model, optimizer, own_batches(32))
        traffic, (ours, ddp) = engine_of(optimizer).traffic.take(), engine_of(optimizer).profile()[:2]
        assert least < traffic["ddp_bytes"] / traffic["sent_bytes"] < most
        assert traffic["ddp_bytes"] == 32 * ddp
        assert 0 < traffic["sent_bytes"] - 32 * ours < 64


def test_only_averagings_cost_collectives_and_bytes(ranks):
    ranks(2).run(collectives_and_bytes)


def lossy_wires():
    common = {"sync_every": 3, "gain": 2}  # so that every parameter's change is white noise of one size
    exact = train(common)
    with as_on_a_large_gpu_model():
        rounded = train({**common, "wire": "bf16"})
        compressed = train({**common, "momenta_every": 3, "second_moment_every": 3, "wire": "compressed"})

    def distance(first, second):
        return math.sqrt(sum((a - b).square().sum() for a, b in zip(first, second, strict=True)))

    def errors(history):
        """After each averaging, as a share of the distance travelled."""
        start = snapshot(initial_weights())
        return [distance(exact[step], history[step]) / distance(exact[step], start) for step in (2, 5, 8, 11)]

    assert all(0 < error < 2**-8 for error in errors(rounded))
    # The largest eighth of white noise's coefficients holds half of its energy, so one averaging misses by sqrt(1/2).
    # What it leaves out is sent later, and only that makes the error fall.
    first, second, third, last = errors(compressed)
    assert first == pytest.approx(math.sqrt(0.5), abs=0.02)
    assert first > second > third > last
    assert 0 < last < 0.5
    return rounded[11] + compressed[11]


@pytest.mark.parametrize("workers", mostly_slow([2, 3], every=2))
def test_lossy_wires_stay_close_and_keep_the_workers_identical(ranks, workers):
    assert identical(*ranks(workers).run(lossy_wires))


def test_what_the_compressor_leaves_out_arrives_later():
    weight = torch.zeros(64, 64, requires_grad=True)
    change = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    optimizer = MTDAO([weight], 1.0, base="sgdm", betas=[], omegas=[], sync_every=1, wire="compressed")
    errors = []
    for step in range(20):
        weight.grad = -change * (step == 0)
        optimizer.step()
        errors.append(float((weight.detach() - change).norm() / change.norm()))
    assert errors[0] > 0.5
    assert errors[-1] < 0.01


def odd_parameters(options):
    torch.manual_seed(rank())  # construction makes the ranks equal
    table, convolution = nn.Embedding(30, 8, sparse=True), nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
    others = [nn.Parameter(torch.ones(6, 6, dtype=dtype)) for dtype in (torch.bfloat16, torch.float16, torch.float64)]
    params = [table.weight, *convolution.parameters(), *others]
    late, frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3), requires_grad=False)
    with recorded_warnings():  # torch's, of the weight that is listed twice
        optimizer = MTDAO([*params, others[0], frozen], 0.01, 0.1, sync_every=3, **options)
    before = snapshot([*params, late, frozen])
    for step in range(6):
        if step == 1:
            optimizer.add_param_group({"params": [late], "lr": 0.1})
        if step == 4:
            assert identical([frozen], before[-1:])
            frozen.requires_grad_()
        optimizer.zero_grad()
        outputs = [table(torch.tensor([rank(), 5])), convolution(torch.randn(1, 2, 5, 5)), *others, late, frozen]
        sum((output.float() * torch.rand(output.shape)).square().sum() for output in outputs).backward()
        optimizer.step()
    after = snapshot([*params, late, frozen])
    assert not any(torch.equal(a, b) or a.dtype != b.dtype for a, b in zip(before, after, strict=True))
    assert all(weight.isfinite().all() for weight in after)
    assert convolution.weight.is_contiguous(memory_format=torch.channels_last)
    return after


@pytest.mark.parametrize("options", [{}, {"base": "adopt", "clip": 1.0, "wire": "compressed"}], ids=str)
def test_odd_parameters_train_and_may_join_in_mid_period(ranks, options):
    assert identical(*ranks(2).run(odd_parameters, options))


def overflow_on_rank_one():
    results = []
    for is_scaled in (True, False):
        model, scaler = network(), torch.amp.GradScaler("cpu", enabled=is_scaled)
        optimizer = MTDAO(model.parameters(), 0.01, 0.1, sync_every=3)
        for step, batch in enumerate(own_batches(6)):
            optimizer.zero_grad()
            overflows = rank() == 1 and step in (1, 2)  # an ordinary step and an averaging
            if is_scaled or not overflows:
                scaler.scale(loss_of(model, batch) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(snapshot(model.parameters()))
    assert identical(*results)
    return results[0]


def test_an_overflow_is_a_step_without_a_gradient(ranks):
    assert identical(*ranks(2).run(overflow_on_rank_one))


@pytest.mark.parametrize("base", ["adam", "adopt", "sgdm", "muon"])
def test_a_masked_gradient_changes_nothing_and_stops_the_run_if_it_persists(base):
    model = network()
    optimizer = taken_over(torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1), base=base, clip=1.0)
    with as_on_a_large_gpu_model():
        before = fit(model, optimizer, own_batches(3))
        state = copy.deepcopy(optimizer.state_dict()["demo"]["workers"])
        with pytest.warns(UserWarning, match="gradient on rank 0 is not finite at step 3"):
            assert identical(before, fit(model, optimizer, own_batches(2) * torch.nan))
        for index, entry in optimizer.state_dict()["demo"]["workers"][0].items():
            assert entry["step"] == 3
            torch.testing.assert_close(entry["rows"], state[0][index]["rows"], atol=0, rtol=0)
        with pytest.raises(FloatingPointError, match="10 steps in a row"):
            fit(model, optimizer, own_batches(9) * torch.nan)


def disagreements():
    with pytest.raises(RuntimeError, match="sync_every is 2 on rank 0 but 3 on rank 1"):
        build({"sync_every": 2 + rank()})

    params, optimizer = build({"sync_every": 2})
    if rank():
        optimizer.add_param_group({"params": [torch.ones(3, requires_grad=True)]})
    with pytest.raises(RuntimeError, match=r"parameter 9 is absent on rank 0 but \[3\]"):
        advance(params, optimizer, range(2))

    params, optimizer = build({"sync_every": 2})
    engine_of(optimizer).steps = 2 * rank()
    with pytest.raises(RuntimeError, match="out of step: the step is 1 on rank 0 but 3 on rank 1"):
        advance(params, optimizer, range(2))

    params, optimizer = build({"sync_every": 2})
    optimizer.param_groups[0]["lr"] *= 1 + rank()
    for param in params:  # the last one never has a gradient
        param.detach().add_(rank())
    with recorded_warnings() as messages:
        history = advance(params, optimizer, range(4))
    assert [message.split(" differ")[0] for message in messages] == ["The ranks' learning rates", "Parameter 0"]
    return [*history[1], *history[3], torch.tensor(optimizer.param_groups[0]["lr"])]


def test_disagreements_are_named_on_every_rank_or_repaired(ranks):
    assert identical(*ranks(2).run(disagreements))


def agree_in_mid_period(options, after):
    params, optimizer = build(options)
    history = []
    for step in range(13):
        history += advance(params, optimizer, [step])
        if step in after:
            with torch.inference_mode(), optimizer.agreed_weights():
                history[-1] = snapshot(params)
            with collectives() as names, optimizer.agreed_weights():
                assert not names
    return history


@pytest.mark.parametrize(
    "settings",
    [Settings(weights_every=4), Settings(weights_every=4, outer="nesterov", outer_lr=0.7), Settings(overlap=True)],
    ids=["plain", "nesterov", "overlap"],
)
def test_training_goes_on_from_an_extra_averaging(ranks, settings):
    histories = ranks(3).run(agree_in_mid_period, vars(settings), after := (0, 1, 5, 8))
    assert all(identical(*(history[step] for history in histories)) for step in after)
    assert_matches_reference(histories, settings, agree_after=after)


def lose_rank_1_in_mid_averaging():
    group = dist.new_group(timeout=timedelta(seconds=1))
    params, optimizer = build({"sync_every": 2, "outer": "nesterov", "process_group": group})
    twins = build({"sync_every": 100})
    with as_on_a_large_gpu_model():
        expected = advance(*twins, range(2))[-1]
        advance(params, optimizer, [0])
        if rank() == 1:  # it leaves after most of the buckets
            reducer_calls, start_sum_ = (
                iter(range(12)),
                (replicate := engine_of(optimizer).topology.replicate).start_sum_,
            )
            replicate.start_sum_ = lambda tensor: (next(reducer_calls), start_sum_(tensor))[1]
        with pytest.raises(RuntimeError):
            advance(params, optimizer, [1])
    assert identical(snapshot(params), expected)
    for param, twin in zip(params[:8], twins[0], strict=False):
        ours, untouched = optimizer.state[param], twins[1].state[twin]
        assert "outer_momentum" not in ours
        assert all(torch.equal(ours[name], value) for name, value in untouched.items() if torch.is_tensor(value))
    dist.barrier()


def test_a_failed_averaging_changes_nothing(ranks):
    ranks(2).run(lose_rank_1_in_mid_averaging)


def diagnostics_of_steady_gradients():
    weight = torch.zeros(2, requires_grad=True)
    options = {"base": "sgdm", "betas": 0.5, "omegas": 0.0, "momentum_warmup": 0, "sync_every": 2}
    optimizer = MTDAO([weight], 1.0, diagnostics=True, **options)
    for _ in range(4):
        weight.grad = torch.eye(2)[rank()]
        optimizer.step()
    return engine_of(optimizer).diagnostics


def test_diagnostics_match_a_case_worked_out_on_paper(ranks):
    # Each worker moves by 2 along its own axis. The momentum was (3/8, 3/8); a quarter is kept, and 3/4 added.
    expected = {
        "mtdao/half_life": 1.0,
        "mtdao/momentum_survival": 0.25,
        "mtdao/mutual_information": 0.5 * math.log(1 + 2 * (3 / 32) ** 2 / 0.75**2),
        "mtdao/drift": math.sqrt(2),
        "mtdao/cosine_mean_change": math.sqrt(0.5),
        "mtdao/cosine_momentum": math.sqrt(0.5),
    }
    assert ranks(2).run(diagnostics_of_steady_gradients) == [pytest.approx(expected)] * 2


def long_periods():
    with pytest.warns(UserWarning, match="every 128 steps, but its slowest momentum has a half-life of 6.6"):
        build({"preset": "local_adam", "sync_every": 128})
    with pytest.warns(UserWarning, match="every 32 steps, but the run has only 20"):
        engine_of(build({"sync_every": 32})[1]).expect_steps(20)
    params, optimizer = build({"sync_every": 32})
    with recorded_warnings() as messages:
        engine_of(build({})[1]).expect_steps(2)
        engine_of(optimizer).expect_steps(32)
        advance(params, optimizer, range(2))
    assert not messages
    with pytest.warns(UserWarning, match="the run has only 2"):
        engine_of(optimizer).finish()


def test_a_period_that_is_too_long_is_warned_of(ranks):
    ranks(2).run(long_periods)


def clip_under_a_loss_scaler():
    results = []
    for is_scaled, clip in ((True, 0.01), (False, 0.01), (False, None)):
        model, scaler = network(), torch.amp.GradScaler("cpu", enabled=is_scaled)
        optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=True)  # which unscales for itself
        taken_over(optimizer, base="own", clip=clip, sync_every=2)
        for batch in own_batches(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(snapshot(model.parameters()))
    scaled, clipped, unclipped = results
    torch.testing.assert_close(scaled, clipped, atol=1e-6, rtol=0)
    assert not torch.allclose(clipped[0], unclipped[0], atol=1e-4)


def test_clip_acts_on_the_unscaled_gradient_under_the_scripts_own_fused_optimizer(ranks):
    ranks(2).run(clip_under_a_loss_scaler)
