"""MT-DAO's default: a period and a gain that follow what the workers measure."""

import copy

import pytest
import torch
from marks import mostly_slow
from mtdao_runs import SHAPES, WEIGHT_DECAY, build, initial_weights
from ranks import collectives, identical, rank, snapshot
from recording import through_a_file
from reference_mtdao import DefaultReference
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from toys import network

from lightning_demo.job.takeover import take_over
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync.engine import engine_of

STEPS = 64


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def gradients(step, worker, kind):
    """Noise around a common direction. ``kind`` may give each worker a direction or a scale of its own."""

    bias = 5.0 * (kind == "skewed" or (kind == "skewed later" and step >= 20))
    scale = 10.0**worker if kind == "unequal" else 1.0
    parts = zip(draw(1000 + 10 * step + worker), draw(0), draw(1 + worker), strict=True)
    return [scale * (noise + 0.1 * common + bias * own) for noise, common, own in parts]


def advance(params, optimizer, steps, kind="alike", lr=0.01):
    """The weights and the logged period after each step."""
    history, periods = [], []
    optimizer.param_groups[0]["lr"] = lr
    for step in steps:
        for param, gradient in zip(params, gradients(step, rank(), kind), strict=True):
            param.grad = gradient
        optimizer.step()
        history.append(snapshot(params))
        periods.append(engine_of(optimizer).diagnostics.get("mtdao/period"))
    return history, periods


def train(kind, lr):
    return advance(*build({"wire": "fp32"}), range(STEPS), kind, lr)


@pytest.mark.parametrize(
    ("kind", "lr", "longest", "last"),
    mostly_slow(
        [
            ("alike", 0.01, 8, 8),
            ("alike", 0.3, 1, 1),  # a step moves the weights too far
            ("skewed", 0.01, 1, 1),
            ("skewed later", 0.01, 3, 1),
            ("unequal", 0.01, 1, 1),
        ],
        every=2,
    ),
)
def test_the_default_matches_the_equations(ranks, kind, lr, longest, last):
    histories, periods = zip(*ranks(2).run(train, kind, lr), strict=True)
    assert periods[0] == periods[1]
    assert (max(periods[0]), periods[0][-1]) == (longest, last)
    reference = DefaultReference(initial_weights(), workers=2)
    for step in range(STEPS):
        reference.step([gradients(step, worker, kind) for worker in range(2)], lr, WEIGHT_DECAY)
        for worker, history in enumerate(histories):
            expected = [weight.float() for weight in reference.weights(worker)]
            torch.testing.assert_close(history[step], expected, atol=2e-3 * lr, rtol=1e-5)
    assert reference.differ == (kind != "alike")


def period_on_a_bowl(curvature):
    """Noise drives each worker up the bowl's side, so its gradient grows within a period by the curvature."""
    weight = torch.ones(4000, requires_grad=True)
    optimizer, generator = torch.optim.SGD([weight], lr=0.01), torch.Generator().manual_seed(rank())
    take_over(optimizer, MTDAOOptions())
    periods = []
    for _ in range(160):
        weight.grad = curvature * (weight.detach() - 1) + torch.randn(4000, generator=generator)
        optimizer.step()
        periods.append(engine_of(optimizer).diagnostics["mtdao/period"])
    return sum(periods[-40:]) / 40


def test_the_period_is_short_where_drift_makes_the_gradients_grow(ranks):
    assert ranks(2).run(period_on_a_bowl, 1)[0] > 12
    assert ranks(2).run(period_on_a_bowl, 150)[0] < 3


def resume_at(stops, options):
    expected = advance(*build(options), range(STEPS))[0][-1]
    for stop in stops:
        params, optimizer = build(options)
        advance(params, optimizer, range(stop))
        weights, saved = through_a_file((snapshot(params), optimizer.state_dict()))
        params, optimizer = build(options)
        for param, weight in zip(params, weights, strict=True):
            param.detach().copy_(weight)
        optimizer.load_state_dict(saved)
        assert identical(advance(params, optimizer, range(stop, STEPS))[0][-1], expected)


@pytest.mark.parametrize("options", mostly_slow([{}, {"overlap": True}], every=2), ids=str)
def test_it_resumes_bit_exactly_in_the_trial_and_in_mid_period(ranks, options):
    ranks(2).run(resume_at, (5, 51), options)


def exchanges():
    params, optimizer = build({})
    advance(params, optimizer, range(40))
    count = 0
    for step in range(40, STEPS):
        announced = engine_of(optimizer)._exchanges_next()
        with collectives() as names:
            advance(params, optimizer, [step])
        assert bool(names) == announced
        count += announced
    return count


def test_only_the_steps_that_say_so_exchange(ranks):
    assert 0 < ranks(2).run(exchanges)[0] <= 5


class Tables(nn.Module):
    """Only rank 0 uses the last layer, and no rank the one before."""

    def __init__(self, is_sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.body = nn.Embedding(8, 20, sparse=is_sparse), network().requires_grad_(not is_sparse)
        self.unused, self.last = (nn.Linear(20, 20).requires_grad_(not is_sparse) for _ in range(2))

    def forward(self, rows):
        hidden = self.body(self.table(rows))
        return (hidden if rank() else self.last(hidden)) - (1 if rank() else -1)


def on_own_data_under_ddp_and_mtdao(cls, arguments):
    results = []
    for is_ddp in (True, False):
        model = Tables(is_sparse=cls is torch.optim.SparseAdam)
        optimizer = cls([param for param in model.parameters() if param.requires_grad], lr=0.003, **arguments)
        scaler = torch.amp.GradScaler("cpu", 2.0 ** (4 + rank() * (not is_ddp)), enabled="fused" in arguments)
        wrapped = DistributedDataParallel(model, find_unused_parameters=True) if is_ddp else model
        if not is_ddp:
            take_over(optimizer, MTDAOOptions(wire="fp32", base="own" if "fused" in arguments else "auto"))
        for _ in range(30):
            optimizer.zero_grad()
            scaler.scale(wrapped(torch.arange(4) + 3 * rank()).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("cls", "arguments"),
    mostly_slow(
        [
            (torch.optim.AdamW, {"betas": (0.8, 0.99)}),
            (torch.optim.AdamW, {"fused": True}),
            (torch.optim.SGD, {"momentum": 0.9}),
            (torch.optim.Adagrad, {"initial_accumulator_value": 1e-4}),
            (torch.optim.SparseAdam, {}),
        ],
        every=2,
    ),
    ids=str,
)
def test_workers_with_data_of_their_own_take_ddps_steps(ranks, cls, arguments):
    ranks(2).run(on_own_data_under_ddp_and_mtdao, cls, arguments)
