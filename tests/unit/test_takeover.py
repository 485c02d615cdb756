import copy
import pickle
from functools import partial

import pytest
import torch
from marks import needs_muon
from reference_demo import Reference
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from lightning_demo.job.takeover import take_over
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions

LOSSLESS = {"topk": 64, "chunk": 8, "value_bits": 32}


class Lion(torch.optim.Optimizer):
    """It has the name of a well-known optimizer, and another step."""

    def __init__(self, params, lr=1e-4):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99), "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param -= param.grad


class RenamedAdamW(AdamW):
    pass


class CautiousAdamW(AdamW):
    def step(self, closure=None):
        return super().step(closure)


def weight(*shape):
    return nn.Parameter(torch.randn(shape or (8, 8), generator=torch.Generator().manual_seed(0)))


def run(optimizer, gradients):
    (param,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        param.grad = gradient.clone()
        optimizer.step()
    return param.detach()


def taken_over(optimizer, **options):
    take_over(optimizer, DeMoOptions.from_keywords(options))
    return optimizer


def gradients(count, *shape):
    return torch.randn(count, *(shape or (8, 8)), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("cls", [Adam, AdamW, RenamedAdamW])
def test_torchs_adam_gets_the_adam_rule(cls):
    optimizer = cls([weight()], lr=0.1)
    line = take_over(optimizer, DeMoOptions())
    assert f"takes over {cls.__name__} " in line
    assert "update=adam" in line
    assert "1 worker" in line
    assert not torch.equal(run(optimizer, gradients(1)), weight())
    assert type(pickle.loads(pickle.dumps(optimizer))) is DeMo


@pytest.mark.parametrize(
    "build",
    [
        *(getattr(torch.optim, name) for name in ("SGD", "NAdam", "RAdam", "Adamax", "Adagrad", "RMSprop")),
        *(CautiousAdamW, Lion, partial(AdamW, amsgrad=True)),
    ],
)
def test_any_other_optimizer_runs_as_itself(build):
    ours, alone = build([weight()], lr=0.1), build([weight()], lr=0.1)
    assert "update=own" in take_over(ours, DeMoOptions())
    assert type(ours) is type(alone)
    assert torch.equal(run(ours, gradients(3)), run(alone, gradients(3)))


@pytest.mark.filterwarnings("ignore:.*not saved by DeMo")  # Adagrad has state from the start
@pytest.mark.parametrize("cls", [torch.optim.Adagrad, Lion, CautiousAdamW])
def test_the_update_option_replaces_any_optimizers_step(cls):
    optimizer = taken_over(cls([weight()], lr=0.5), update="sign")
    optimizer.param_groups[0]["weight_decay"] = 0
    torch.testing.assert_close((run(optimizer, gradients(1)) - weight()).abs(), torch.full((8, 8), 0.5))


def test_lbfgs_is_refused_whatever_the_option():
    with pytest.raises(TypeError, match="cannot take over LBFGS"):
        taken_over(torch.optim.LBFGS([weight()]), update="sign")


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1}, {"maximize": True}])
def test_the_lossless_identity_rule_is_sgd(settings):
    ours = taken_over(SGD([weight()], lr=0.1, **settings), update="identity", **LOSSLESS)
    torch.testing.assert_close(run(ours, gradients(5)), run(SGD([weight()], lr=0.1, **settings), gradients(5)))


@pytest.mark.parametrize("settings", [{}, {"nesterov": True}, {"dampening": 0.5}])
@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_sgd_keeps_its_effective_step(settings, alpha):
    steady = gradients(1).expand(150, 8, 8)
    theirs, ours = (SGD([weight()], lr=0.01, momentum=0.9, **settings) for _ in range(2))
    moves = []
    for optimizer in (theirs, taken_over(ours, alpha=alpha, **LOSSLESS)):
        before = run(optimizer, steady).clone()
        moves.append(run(optimizer, steady[:1]) - before)
    torch.testing.assert_close(*moves)


@pytest.mark.parametrize("cls", [Adam, AdamW])
def test_adam_keeps_its_betas_eps_and_kind_of_weight_decay(cls):
    settings = {"topk": 9, "chunk": 8, "beta": 0.9, "alpha": 1.0, "transform": "dct", "value_bits": 32}
    optimizer = taken_over(cls([weight()], lr=0.1, betas=(0.8, 0.7), eps=0.3, weight_decay=0.4), **settings)
    reference = Reference(weight(), 1, update="adam", **settings)
    for gradient in gradients(5):
        l2, decay = (0.4, 0) if cls is Adam else (0, 0.4)
        reference.step([gradient + l2 * reference.weight], 0.1, decay, beta2=0.7, eps=0.3, beta1=0.8)
    assert reference.trusted.all()
    torch.testing.assert_close(run(optimizer, gradients(5)), reference.weight.float())


@needs_muon
@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_lossless_muon_is_muon(adjust_lr_fn):
    theirs, ours = (torch.optim.Muon([weight(24, 8)], 0.1, nesterov=False, adjust_lr_fn=adjust_lr_fn) for _ in range(2))
    taken_over(ours, alpha=0, beta=0.95, **LOSSLESS)
    # torch's Muon works in bf16.
    torch.testing.assert_close(run(ours, gradients(4, 24, 8)), run(theirs, gradients(4, 24, 8)), atol=0.01, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("built_first", [True, False])
def test_schedulers_drive_each_group(built_first):
    def one_cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)

    stock, ours = (AdamW([{"params": [weight()]}, {"params": [weight()]}], weight_decay=0) for _ in range(2))
    schedulers = [one_cycle(stock), one_cycle(ours if built_first else taken_over(ours, update="sign"))]
    if built_first:
        taken_over(ours, update="sign")
    params = [group["params"][0] for group in ours.param_groups]
    for gradient in gradients(6):
        before = copy.deepcopy(params)
        for param in params:
            param.grad = gradient
        ours.step()
        stock.step()
        for param, old, group in zip(params, before, stock.param_groups, strict=True):
            assert (param - old).abs().max().item() == pytest.approx(group["lr"], rel=1e-3)
        for scheduler in schedulers:
            scheduler.step()


def test_step_hooks_survive():
    optimizer, calls = AdamW([weight()]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("stepped"))
    run(taken_over(optimizer), gradients(2))
    assert calls == ["stepped"] * 2


def test_fused_optimizer_does_not_get_scaled_gradients():
    optimizer = taken_over(SGD([weight()], lr=1, fused=True), update="identity", **LOSSLESS)
    scaler = torch.amp.GradScaler("cpu", 64.0)
    (param,) = optimizer.param_groups[0]["params"]
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(param, weight() - 1)


@pytest.mark.parametrize(("cls", "settings", "update"), [(SGD, {"momentum": 0.9}, "identity"), (AdamW, {}, "sign")])
def test_existing_state_is_not_dropped_silently(cls, settings, update):
    optimizer = cls([weight()], lr=0.1, **settings)
    run(optimizer, gradients(1))
    with pytest.warns(UserWarning, match="not saved by DeMo, whose momentum starts from zero"):
        taken_over(optimizer, update=update)


@pytest.mark.parametrize("shape", [(), (70,), (41, 23), (9, 4, 3, 3)])
def test_adams_moments_carry_on(shape):
    history = torch.randn(6, *shape, generator=torch.Generator().manual_seed(1))
    ours, theirs = (AdamW([nn.Parameter(torch.zeros(shape))]) for _ in range(2))
    run(taken_over(ours, chunk=8), history)
    run(theirs, history[:5])
    taken_over(theirs, chunk=8)
    run(theirs, history[5:])
    (expected,), (adopted,) = ours.state.values(), theirs.state.values()
    assert adopted["step"] == 6
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(adopted[name], expected[name])


def test_checkpoint_loaded_too_early_is_refused():
    ours, fresh = taken_over(AdamW([weight()])), AdamW([weight()])
    run(ours, gradients(1))
    fresh.load_state_dict(ours.state_dict())
    with pytest.raises(RuntimeError, match="Load the optimizer's state after"):
        taken_over(fresh)


def test_a_demo_optimizer_keeps_its_own_options():
    assert "topk=8," in take_over(DeMo([weight()], topk=8), DeMoOptions())
    with pytest.raises(ValueError, match="given twice"):
        taken_over(DeMo([weight()], topk=8), topk=16)
