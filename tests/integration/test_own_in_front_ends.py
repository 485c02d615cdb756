"""The script's own optimizer in each front end: one model for validation and saves, and an exact resume."""

from dataclasses import dataclass

import pytest
import torch
from fronts import FRONTS, METHODS, OverflowsOnce, on_nodes
from marks import needs_fsdp2
from own_optimizers import build, case
from ranks import identical
from scenarios import is_finite

everywhere = pytest.mark.parametrize(("front", "method"), [(front, method) for front in FRONTS for method in METHODS])


@dataclass
class Own(OverflowsOnce):
    name: str = "torch.optim.NAdam"

    def optimizer(self, model):
        self.inner = build(self.name, model.parameters())
        return self.inner

    def after_step(self, step):
        assert type(self.inner).__name__ == self.name.rsplit(".", 1)[1]
        assert is_finite(dict(self.inner.state))


@pytest.mark.each_value_once
@everywhere
def test_evaluating_and_saving_see_one_model_and_change_nothing(ranks, tmp_path, front, method):
    """MT-DAO averages for each, which changes nothing only at the end of a period."""
    options, save_after = ({"sync_every": 3}, (3, 6)) if method == "mtdao" else ({}, (5, 6))
    quiet = ranks(2).run(Own(front, method, options))
    busy = ranks(2).run(Own(front, method, options, evaluate_every=3, path=tmp_path / "at", save_after=save_after))
    assert identical(quiet[0]["history"][-1], quiet[1]["history"][-1])
    assert len(busy[0]["evaluated"]) == 3
    for seen in zip(busy[0]["evaluated"], busy[1]["evaluated"], strict=True):
        assert identical(*seen)
    for left_alone, watched in zip(quiet, busy, strict=True):
        assert left_alone["losses"] == watched["losses"]
        assert identical(left_alone["final"], watched["final"], quiet[0]["final"])


def assert_resumes_exactly(run, front, method, **arguments):
    whole = run(Own(front, method, save_after=(5,), **arguments))
    for expected, result in zip(whole, run(Own(front, method, resume_after=5, **arguments)), strict=True):
        assert result["losses"] == expected["losses"][5:]
        assert identical(result["final"], expected["final"], whole[0]["final"])
    return whole


@pytest.mark.each_value_once
@everywhere
@pytest.mark.parametrize(("fp16", "options"), [(False, {"overlap": True}), (True, {"rank_files": True})])
def test_resume_is_bit_exact_with_overlap_and_after_an_overflow(ranks, tmp_path, front, method, fp16, options):
    assert_resumes_exactly(ranks(2).run, front, method, options=options, fp16=fp16, path=tmp_path / "saved")


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("front", "overlap"), [("trainer", False), ("accelerate", True)])
@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=needs_fsdp2)])
def test_nodes_and_shards(ranks, tmp_path, front, overlap, method, shard):
    arguments = {"options": {"shard": shard, "overlap": overlap}, "path": tmp_path / "saved"}
    whole = assert_resumes_exactly(lambda run: ranks(4).run(on_nodes, run), front, method, **arguments)
    assert identical(*(each["history"][-1] for each in whole))


class ScheduleFree(Own):
    """Its script evaluates at the weights that ``optimizer.eval()`` puts in."""

    def after_step(self, step):
        if step in (5, 9):
            self.host.barrier() if self.front == "fabric" else self.host.wait_for_everyone()
            self.inner.eval()
            self._see()
            self.inner.train()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [case("schedulefree.AdamWScheduleFree")])
def test_schedule_free_evaluates_one_model(ranks, name, method):
    first, second = ranks(2).run(ScheduleFree("accelerate", method, name=name))
    for ours, theirs in zip(first["evaluated"], second["evaluated"], strict=True):
        torch.testing.assert_close(ours, theirs)
    assert not identical(first["evaluated"][-1], first["history"][-1])


class Delegating(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.steps = inner, 0

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, closure=None):
        self.steps += 1
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


class Wrapped(Own):
    def optimizer(self, model):
        self.wrapper = Delegating(super().optimizer(model))
        return self.wrapper

    def after_step(self, step):
        assert self.wrapper.steps == step + 1 - self.resume_after


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_a_wrapper_keeps_its_step_and_changes_nothing(ranks, tmp_path, front, method):
    plain, path = ranks(2).run(Own(front, method, path=tmp_path / "plain", save_after=(5,))), tmp_path / "saved"
    for run in (Wrapped(front, method, path=path, save_after=(5,)), Wrapped(front, method, path=path, resume_after=5)):
        assert identical(plain[0]["final"], *(result["final"] for result in ranks(2).run(run)))
