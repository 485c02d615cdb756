"""Ranks that take different paths or drift apart, in ways that training survives."""

from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from fronts import METHODS, PERIOD, Run, trainer
from lightning_toys import Toy, Validating
from ranks import identical, rank, snapshot
from recording import warnings_of
from scenarios import Overflowing, Thawed
from torch import nn
from toys import loader, loss_of, network

from lightning_demo.sync.engine import engine_of

both = pytest.mark.parametrize("method", METHODS)
everywhere = pytest.mark.parametrize(
    ("front", "method"), [(front, method) for front in ("trainer", "accelerate") for method in METHODS]
)


def assert_one_sound_model(results):
    assert identical(*(result["final"] for result in results))
    assert all(weight.isfinite().all() for weight in results[0]["final"])


@pytest.mark.each_value_once
@everywhere
@pytest.mark.parametrize("at", [1, PERIOD - 1])
def test_fp16_overflow_on_one_rank(ranks, front, method, at):
    plain, fused = (ranks(2).run(Overflowing(front, method, fp16=True, at=at, fused=fused)) for fused in (False, True))
    assert_one_sound_model([*plain, *fused])
    assert plain[0]["lr"] == plain[1]["lr"] == pytest.approx(0.01 * 0.9**10)


class BadBatch(Run):
    def loss(self, model, batch, step):
        return super().loss(model, batch * (torch.nan if (rank(), step) == (1, 2) else 1), step)


@everywhere
def test_nan_batch_is_dropped_with_a_warning(ranks, front, method):
    results, warned = zip(*ranks(2).run(warnings_of, BadBatch(front, method)), strict=True)
    assert_one_sound_model(results)
    assert "The gradient on rank 1 is not finite at step 2" in warned[1]


class Heads(Run):
    def model(self):
        torch.manual_seed(0)
        return _Heads(nn.Linear(20, 20) for _ in range(3))


class _Heads(nn.ModuleList):
    def forward(self, batch):
        return self[rank()](batch)


@everywhere
def test_heads_used_by_one_rank_or_by_none(ranks, front, method):
    results = ranks(2).run(Heads(front, method))
    assert_one_sound_model(results)
    start = snapshot(Heads(front, method).model().parameters())
    assert [torch.equal(*pair) for pair in zip(start, results[0]["final"], strict=True)] == [False] * 4 + [True] * 2


class Nudged(Run):
    def after_step(self, step):
        if (rank(), step) == (1, 0):
            self.net[0].weight.data[0, 0] += 1


@everywhere
def test_nudged_weight_does_not_stay_different(ranks, front, method):
    results, warned = zip(*ranks(2).run(warnings_of, Nudged(front, method, steps=2 * PERIOD)), strict=True)
    assert identical(results[0]["history"][-1], results[1]["history"][-1])
    assert ("Parameter 0 differs between ranks" if method == "demo" else "written different values") in warned[0]


class Plateau(Run):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        self.schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return optimizer

    def after_step(self, step):
        self.schedule.step(step if rank() else -step)


@everywhere
def test_plateau_scheduler_on_an_unsynced_metric(ranks, front, method):
    results, warned = zip(*ranks(2).run(warnings_of, Plateau(front, method)), strict=True)
    assert_one_sound_model(results)
    assert all("sync_dist=True" in each for each in warned)


@everywhere
def test_backbone_thawed_in_mid_run(ranks, front, method):
    results = ranks(2).run(Thawed(front, method))
    assert_one_sound_model(results)
    start, (history, final) = network()[0].weight, (results[1]["history"], results[1]["final"])
    assert torch.equal(history[5][0], start)
    assert not torch.equal(final[0], start)


@dataclass
class Adapters(Run):
    base_width: int = 20

    def model(self):
        base = nn.Sequential(nn.Linear(20, self.base_width), nn.Linear(self.base_width, 20)).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(20, 8, bias=False), nn.Linear(8, 20, bias=False))

    def after_step(self, step):
        self.evaluated = engine_of(self.stepper.optimizer).profile()[:2], self.host._demo_session.savings.totals()


@both
def test_frozen_weights_cost_no_bytes(ranks, method):
    (small, small_totals), (large, large_totals) = (
        ranks(2).run(Adapters("accelerate", method, base_width=width))[0]["evaluated"] for width in (20, 5000)
    )
    assert small == large
    assert 0 < small_totals["sent_bytes"] == large_totals["sent_bytes"] < 10 * 4 * 320


def differ_in(what, method):
    model, options = Toy(), {}
    if what == "options":
        options["timeout"] = 100 + rank()
    elif what == "method":
        method = METHODS[rank()]
    else:
        model.train_dataloader = lambda: loader(10 if rank() else 7)
    with pytest.raises(RuntimeError) as caught:
        trainer(method, options).fit(model)
    return str(caught.value)


@pytest.mark.parametrize(
    ("what", "method", "message"),
    [
        ("options", "mtdao", "timeout is 100.0 on rank 0 but 101.0 on rank 1"),
        ("method", None, "method is demo on rank 0 but mtdao on rank 1"),
        ("batches", "demo", "the number of batches is 7 on rank 0 but 10 on rank 1"),
        ("batches", "mtdao", "the number of batches is 7 on rank 0 but 10 on rank 1"),
    ],
)
def test_difference_is_named_before_training(ranks, what, method, message):
    assert all(message in each for each in ranks(2).run(differ_in, what, method))


def stop_on_rank_1(method, hook):
    def stop(trainer, *_, **__):
        if rank() == 1 and trainer.global_step >= 3:
            trainer.should_stop = True

    model = Validating()
    host = trainer(method, max_epochs=5000, callbacks=[pl.callbacks.LambdaCallback(**{hook: stop})])
    host.fit(model)
    return host.global_step, snapshot(model.parameters())


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_should_stop_on_one_rank_stops_all_at_one_step(ranks, method, hook):
    steps, weights = zip(*ranks(3).run(stop_on_rank_1, method, hook), strict=True)
    assert len(set(steps)) == 1
    assert 3 <= steps[0] < 8 * 5000
    assert identical(*weights)


class Worsening(Validating):
    def validation_step(self, batch):
        self.log("loss", loss_of(self.net, batch) + rank() * 100 * self.current_epoch)


def stop_early(method, min_epochs):
    callback = pl.callbacks.EarlyStopping("loss", patience=1)
    host = trainer(method, min_epochs=min_epochs, max_epochs=9, callbacks=[callback])
    host.fit(Worsening())
    return host.global_step


@pytest.mark.parametrize("min_epochs", [None, 4])
def test_early_stopping_stops_where_ddp_does(ranks, min_epochs):
    steps = [ranks(2).run(stop_early, method, min_epochs) for method in ("ddp", *METHODS)]
    assert steps == [[8 * (min_epochs or 2)] * 2] * 3
