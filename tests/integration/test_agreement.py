"""Evaluation, checkpoints and the end of training see one model."""

import pytest
import torch
import torch.distributed as dist
from fronts import FRONTS, METHODS, PERIOD, Run
from ranks import collectives, identical, rank, snapshot
from recording import warnings_of
from torch import nn
from toys import loss_of, network, overflow_at, own_batches

from lightning_demo.optim import MTDAO

everywhere = pytest.mark.parametrize(("front", "method"), [(front, method) for front in FRONTS for method in METHODS])


def plain_mtdao():
    model = network()
    optimizer = MTDAO(model.parameters(), lr=0.01, weight_decay=0.1, sync_every=PERIOD, beta2=0.99)
    history = []
    for batch in own_batches(10):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        history.append(snapshot(model.parameters()))
    with optimizer.agreed_weights():
        return history, snapshot(model.parameters())


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("workers", [1, 3])
def test_mtdao_is_the_plain_optimizer_and_ends_on_the_mean(ranks, front, workers):
    results, expected = ranks(workers).run(Run(front, "mtdao", {"beta2": 0.99})), ranks(workers).run(plain_mtdao)
    for result, (own, agreed) in zip(results, expected, strict=True):
        assert identical(result["history"][-1], own[-1 if workers == 1 else 2 * PERIOD - 1])  # the last agreed weights
        assert identical(result["final"], agreed, results[0]["final"])
    for final, *own in zip(results[0]["final"], *(own[-1] for own, _ in expected), strict=True):
        torch.testing.assert_close(final, torch.stack(own).mean(dim=0))


class Steered(Run):
    """Spectral norm's buffers steer training, and BatchNorm's only record it."""

    def model(self):
        model = super().model()
        nn.utils.parametrizations.spectral_norm(model[0])
        if self.fp16 and not self.resume_after:
            overflow_at(model, step=2, ranks=[1])
        return model


@pytest.mark.each_value_once
@everywhere
def test_evaluating_and_saving_see_one_model_and_change_nothing(ranks, tmp_path, front, method):
    """MT-DAO averages for each, which changes nothing only at the end of a period."""
    options, save_after = ({"sync_every": 3}, (3, 6)) if method == "mtdao" else ({}, (5, 6))
    quiet = ranks(2).run(Steered(front, method, options, norm=True))
    watching = {"evaluate_every": 3, "path": tmp_path / "at", "save_after": save_after}
    busy = ranks(2).run(Steered(front, method, options, norm=True, **watching))
    assert len(busy[0]["evaluated"]) == 3
    for seen in zip(busy[0]["evaluated"], busy[1]["evaluated"], strict=True):
        assert identical(*seen)
    for left_alone, watched in zip(quiet, busy, strict=True):
        assert left_alone["losses"] == watched["losses"]
        assert identical(left_alone["final"], watched["final"], quiet[0]["final"])


@pytest.mark.each_value_once
@everywhere
@pytest.mark.parametrize(("fp16", "options"), [(False, {"overlap": True}), (True, {"rank_files": True})])
def test_resume_in_mid_period_is_bit_exact(ranks, tmp_path, front, method, fp16, options):
    common = {"options": options, "norm": True, "fp16": fp16, "path": tmp_path / "saved"}
    whole = ranks(2).run(Steered(front, method, save_after=(3, PERIOD + 1), **common))
    resumed = ranks(2).run(Steered(front, method, resume_after=PERIOD + 1, **common))
    for expected, result in zip(whole, resumed, strict=True):
        assert result["losses"] == expected["losses"][PERIOD + 1 :]
        assert identical(result["final"], expected["final"])


class Counting(Run):
    """Records the collectives from the end of step 5 to that of step 7, and from there to that of step 8."""

    def after_step(self, step):
        if step in (6, 7):
            self.window.__exit__(None, None, None)
        if step in (4, 6):
            self.window = collectives()
            self.evaluated.append(self.window.__enter__())


@pytest.mark.parametrize("front", FRONTS)
def test_no_collective_runs_between_averagings(ranks, front):
    for result in ranks(2).run(Counting(front, "mtdao", norm=True)):
        between, at_the_averaging = result["evaluated"]
        assert between == []
        assert "all_reduce" in at_the_averaging
        assert len(at_the_averaging) <= 4


class Chatty(Run):
    def after_step(self, step):
        dist.all_reduce(torch.zeros(1))


@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_a_collective_on_every_step_is_pointed_out(ranks, front):
    assert "runs a collective across all ranks on every step" in ranks(2).run(warnings_of, Chatty(front, "mtdao"))[0][1]
    assert "on every step" not in ranks(2).run(warnings_of, Run(front, "mtdao"))[0][1]


def test_a_run_shorter_than_the_period_is_pointed_out(ranks):
    _, warned = ranks(2).run(warnings_of, Run("trainer", "mtdao", {"sync_every": 50}))[0]
    assert "the run has only 10" in warned


class AloneOnRank0(Run):
    def after_step(self, step):
        if step == 5 and rank() == 0:
            with torch.no_grad():
                self.net.eval()(own_batches(1)[0])
            self.evaluated.append(snapshot(self.net.state_dict().values()))


def test_a_rank_that_evaluates_and_exports_alone_sees_the_last_agreed_weights(ranks):
    result, other = ranks(2).run(AloneOnRank0("accelerate", "mtdao"))
    assert identical(result["evaluated"][0], other["history"][5], other["history"][PERIOD - 1])
    assert identical(result["final"], other["final"], ranks(2).run(Run("accelerate", "mtdao"))[0]["final"])


class Teacher(Run):
    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)
        with torch.no_grad():
            model.eval()(batch)
        return loss


def test_an_evaluation_inside_a_training_step_leaves_the_weights_alone(ranks):
    taught, plain = (ranks(2).run(cls("accelerate", "mtdao"))[1] for cls in (Teacher, Run))
    assert taught["losses"] == plain["losses"]


def test_evaluating_after_every_step_averages_every_time(ranks):
    (first, warned), (second, _) = ranks(2).run(warnings_of, Run("fabric", "mtdao", steps=24, evaluate_every=1))
    assert "evaluates the model after every step" in warned
    assert all(map(identical, first["evaluated"], second["evaluated"]))
    assert not any(map(identical, first["evaluated"], first["evaluated"][1:]))
