"""Scripts that count on all ranks having the same gradient, the same buffers or the same weights."""

import gc
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from fronts import METHODS, Run, accelerator, on_nodes, trainer
from lightning_toys import Toy
from ranks import collectives, identical, rank, snapshot
from recording import warnings_of
from torch import nn
from torch.nn import functional as F
from toys import adamw, loss_of, network, noise, own_batches

from lightning_demo.sync.engine import engine_of

both = pytest.mark.parametrize("method", METHODS)


@dataclass
class Skipping(Run):
    """Rank 1 skips a step."""

    clears: str = "the optimizer"
    at: int = 5
    cls: type = torch.optim.AdamW

    def optimizer(self, model):
        return self.cls(model.parameters(), lr=0.01)

    def _loop(self, model, backward, reduce, save):
        for step, batch in enumerate(self.batches()):
            is_bad = (step, rank()) == (self.at, 1)
            loss = loss_of(model, batch * (torch.nan if is_bad else 1))
            if self.clears == "before the backward pass":
                self.stepper.zero_grad()
            backward(loss)
            if not is_bad:
                self.stepper.step()
            if self.clears != "before the backward pass":
                (model if self.clears == "the model" else self.stepper).zero_grad(self.clears != "to zeros")


class SteppingWithoutGradient(Skipping):
    """Rank 1 takes that step with no gradient instead, at the point where the other script clears the bad one."""

    def _loop(self, model, backward, reduce, save):
        is_late = self.clears == "before the backward pass" and self.at + 1 < self.steps
        for step, batch in enumerate(self.batches()):
            # With hooks, autograd lets the weights change between the two passes.
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
                loss = loss_of(model, batch)
            if (step, rank()) == (self.at + is_late, 1):
                self.stepper.step()
            if (step, rank()) != (self.at, 1):
                backward(loss)
                self.stepper.step()
                self.stepper.zero_grad()


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize(
    ("front", "clears", "at", "cls"),
    [
        ("accelerate", "the optimizer", 5, torch.optim.AdamW),
        ("accelerate", "the model", 3, torch.optim.NAdam),
        ("fabric", "to zeros", 0, torch.optim.AdamW),
        ("fabric", "before the backward pass", 9, torch.optim.AdamW),
        ("accelerate", "before the backward pass", 3, torch.optim.AdamW),
    ],
)
def test_a_worker_whose_script_skips_a_step_sits_it_out(ranks, front, method, clears, at, cls):
    first, second = ranks(2).run(Skipping(front, method, clears=clears, at=at, cls=cls))
    expected = ranks(2).run(SteppingWithoutGradient(front, method, clears=clears, at=at, cls=cls))[0]
    assert identical(first["final"], second["final"], expected["final"])


class SkipsByHand(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(loss_of(self.net, batch))
        if (index, rank()) != (2, 1):
            self.optimizers().step()
        self.optimizers().zero_grad()


def fit_skipping(method):
    trainer(method).fit(model := SkipsByHand())
    return snapshot(model.parameters())


@both
def test_a_skipped_step_under_manual_optimization(ranks, method):
    assert identical(*ranks(2).run(fit_skipping, method))


def discard_a_gradient_before_every_step():
    host, net = accelerator("demo"), network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    for batch in own_batches(20):
        for is_real in (False, True):
            optimizer.zero_grad()
            host.backward(loss_of(model, batch))
            if is_real:
                optimizer.step()
    return engine_of(optimizer.optimizer).steps


def test_a_discard_that_comes_before_every_step_soon_costs_no_exchange(ranks):
    assert ranks(2).run(discard_a_gradient_before_every_step) == [23, 23]


class Quantizer(nn.Module):
    """A codebook starts from the first batch and follows the data. A head predicts the codes."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 8))
        self.register_buffer("codes", torch.zeros(8, 20))
        self.register_buffer("constant", torch.ones(100_000))

    def forward(self, batch):
        if not self.codes.any():
            self.codes.copy_(batch[:8])
        nearest = torch.cdist(batch, self.codes).argmin(dim=1)
        self.codes.index_add_(0, nearest, 0.01 * (batch - self.codes[nearest]))
        return F.cross_entropy(self.head(batch), nearest)


class Quantizing(Run):
    def model(self):
        torch.manual_seed(0)
        return Quantizer()

    def loss(self, model, batch, step):
        return model(batch)

    def batches(self):
        return noise(self.steps, 32, 20, seed=rank())

    def after_step(self, step):
        self.evaluated.append(self.net.codes.clone())
        if step == 8:
            self.window = collectives()
            self.names = self.window.__enter__()
        if step == 12:
            self.window.__exit__(None, None, None)
            self.losses = self.names.copy()


@pytest.mark.slow
@pytest.mark.parametrize(("front", "method"), [("trainer", "demo"), ("accelerate", "mtdao")])
def test_a_codebook_is_shared_early_and_stays_close_at_no_extra_collective(ranks, front, method):
    first, second = ranks(2).run(Quantizing(front, method, steps=100))
    assert torch.equal(first["evaluated"][0], second["evaluated"][0])
    assert (first["evaluated"][-1] - second["evaluated"][-1]).abs().max() < 0.25
    on_the_link = [name for name in first["losses"] if isinstance(name, str)]
    assert on_the_link == (["all_gather"] * 4 if method == "demo" else ["all_gather", "all_reduce"])
    model, held_out = Quantizer(), noise(1000, 20, seed=9)
    model.load_state_dict(dict(zip(model.state_dict(), first["final"], strict=True)))
    assert (model.head(held_out).argmax(dim=1) == torch.cdist(held_out, model.codes).argmin(dim=1)).float().mean() > 0.7


class Frozen(Quantizing):
    """The ranks' codebooks part at step 3, and then keep still."""

    def loss(self, model, batch, step):
        if step in (0, 3):
            self.net.codes.copy_(noise(8, 20, seed=step + rank()))
        return self.net.head(batch).square().mean() + 0 * model(self.net.codes.clone())


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize("overlap", [False, True])
def test_all_of_a_buffer_reaches_every_rank_of_every_node_for_few_bytes(ranks, method, overlap):
    options = {"overlap": overlap, **({"topk": 64} if method == "demo" else {})}
    results = ranks(4).run(on_nodes, Frozen("accelerate", method, options, steps=48))
    assert not torch.equal(results[0]["evaluated"][3], results[3]["evaluated"][3])
    assert identical(*([result["evaluated"][-1]] for result in results))
    assert results[0]["figures"]["comm/savings"] > (12 if method == "demo" else 1.2)


def write_to_the_weights(method, how, folder):
    host, net = accelerator(method), network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    for batch in own_batches(6):
        host.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    params = [param.data for param in net.parameters()]
    live = snapshot(params)
    with torch.no_grad():
        if how == "swap and swap back":
            torch._foreach_mul_(params, 0.9)
            model.eval()(batch)
            torch._foreach_copy_(params, live)
        else:
            host.wait_for_everyone()
            params[0][rank()] = 0
    host.save_state(folder) if folder else host.wait_for_everyone()
    return snapshot(params)


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize("how", ["swap and swap back", "prune differently"])
@pytest.mark.parametrize("saves", [False, True])
def test_weights_that_the_script_wrote_are_made_equal_at_a_barrier_or_a_save(ranks, tmp_path, method, how, saves):
    results = ranks(2).run(warnings_of, partial(write_to_the_weights, method, how, saves and tmp_path))
    assert identical(*(weights for weights, _ in results))
    is_copied = how == "prune differently"
    assert all(("has written different values" in warned) == is_copied for _, warned in results)


class WritesAtTheEnd(Toy):
    def on_train_end(self):
        self.net[0].bias.data.fill_(rank())


def fit_and_write(method):
    trainer(method).fit(model := WritesAtTheEnd())
    return snapshot(model.parameters())


@both
def test_a_fit_ends_with_one_model_whatever_its_last_hook_wrote(ranks, method):
    assert identical(*ranks(2).run(fit_and_write, method))


class LoadsItsBestWeights(Run):
    def after_step(self, step):
        if step == self.steps - 1:
            self.net.load_state_dict(network(seed=7).state_dict())


@both
def test_what_is_in_flight_does_not_move_weights_that_were_loaded_at_the_end(ranks, method):
    for result in ranks(2).run(LoadsItsBestWeights("trainer", method, {"overlap": True}, steps=8)):
        assert identical(result["final"], network(seed=7).state_dict().values())


def train_and_free(method):
    host, alive = accelerator(method), []
    for _ in range(3):
        net = network(norm=True)
        model, optimizer = host.prepare(net, adamw(net.parameters()))
        for batch in own_batches(2):
            host.backward(loss_of(model, batch))
            optimizer.step()
        alive.append(weakref.ref(net[0].weight))
        net, model, optimizer = host.free_memory(net, model, optimizer)
        gc.collect()
    return [each() for each in alive]


@both
def test_free_memory_frees_the_model(ranks, method):
    assert ranks(2).run(train_and_free, method) == [[None] * 3] * 2
