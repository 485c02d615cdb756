"""What ``compare`` concludes from the records of three runs."""

import json
import math
import random

import pytest

from lightning_demo.cli.comparison import Comparison
from lightning_demo.compare.runs import Run
from lightning_demo.compare.verdict import judge, time_steps
from lightning_demo.options.trial import HELD_STEPS, Trial

STEPS = 50


def run_of(score, curve=lambda step: 2 + 3 / (step + 1), rate=lambda step: 1, seconds=lambda step: 1, metric=None):
    """``score`` is the loss on the common batches, or with ``metric`` the value of a validation."""
    run, now = Run(STEPS), 0
    run.add("0", {"rank": 0, "ranks": 1, "accumulation": 1, "trial": vars(Trial("", STEPS, None, {}))})
    facts = {"method": "DeMo", "workers": 1, "engine": 0, "optimizer": 0, "sent_bytes": 1000, "ddp_bytes": 100_000}
    for step in range(STEPS + HELD_STEPS):
        now += seconds(step)
        loss = curve(step) if step < STEPS else 7 if metric else score
        run.add("0", {**facts, "loss": loss, "time": now, "samples": 8, "rate": rate(step), "peak_rate": 1})
    if metric:
        name, is_maximized, step = metric
        run.add("0", {"validated_at": step, "metric": (name, score, is_maximized), "is_final": False})
    return run


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ((2.015, 2, 2), "same"),
        ((2.1, 2, 1.8), "same"),
        ((2.1, 2, 2.05), "worse"),
        ((-2.1, -2, -2), "better"),
        ((math.nan, 2, 2), "worse"),
        ((2, math.nan, 2), "unknown"),
    ],
)
def test_the_verdict_allows_for_noise(scores, verdict):
    comparison = Comparison(["train"], *map(run_of, scores))
    assert json.loads(json.dumps(comparison.as_json(), allow_nan=False))["verdict"] == verdict
    assert "100.0 times fewer" in comparison.as_text()
    assert "Loss: " in comparison.as_html()


@pytest.mark.parametrize(
    ("metric", "verdict", "judged_on"),
    [
        (("val_loss", False, STEPS), "better", "val_loss"),
        (("val_acc", True, STEPS - 5), "worse", "val_acc"),
        (("val_loss", False, 10), "same", None),
    ],
    ids=["a loss", "an accuracy", "too long ago"],
)
def test_a_recent_validation_decides(metric, verdict, judged_on):
    found = judge(*(run_of(score, metric=metric) for score in (0.5, 0.8, 0.8)))
    assert (found.name, found.scores.metric) == (verdict, judged_on)


def test_a_seed_that_draws_another_task_is_not_taken_for_noise():
    found = judge(run_of(3), run_of(2), run_of(9))
    assert (found.name, found.seed_draws_data) == ("worse", True)
    assert found.scores.values[2] == pytest.approx(2.07, abs=0.01)


def test_a_batch_that_overflowed_does_not_hide_what_was_learnt():
    runs = (run_of(2, curve=lambda step: math.nan if step in (0, 45) else 2 + 3 / step) for _ in range(3))
    assert judge(*runs).name == "same"


@pytest.mark.parametrize(
    ("rate", "is_warming_up"),
    [
        (lambda step: step / 2000, True),
        (lambda step: (1 + step // 20) / 5, True),
        (lambda step: 0.2, True),
        (lambda step: min(step / 10, 1), False),
        (lambda step: min(step / 10, 0.5), False),
        (lambda step: min(step / 10, 1 - step / 100), False),
        (lambda step: 1 - step % 30 / 30 if step < 30 else step / 100, False),
    ],
    ids=["by steps", "by epochs", "in its first epoch", "then constant", "below the base rate", "decaying", "cyclic"],
)
def test_a_warm_up_is_too_early(rate, is_warming_up):
    assert judge(*(run_of(2, rate=rate) for _ in range(3))).name == ("too early" if is_warming_up else "same")


@pytest.mark.parametrize(
    ("score", "verdict"), [(2, "too early"), (1.9, "too early"), (3, "worse"), (math.inf, "worse")]
)
@pytest.mark.parametrize("spread", [0, 0.2])
def test_a_run_that_has_hardly_learnt_only_shows_great_harm(score, verdict, spread):
    noise = random.Random(0)
    losses = [2.04 - step / 1000 + noise.gauss(0, spread) for step in range(STEPS)]
    assert judge(*(run_of(each, curve=losses.__getitem__) for each in (score, 2, 2))).name == verdict


@pytest.mark.parametrize(
    ("seconds", "ratio", "is_beyond_noise"),
    [
        ((lambda step: 1.1, lambda step: 1, lambda step: 1), 1.1, True),
        ((lambda step: 1.1, lambda step: 0.9, lambda step: 1.1), 1.1, False),
        ((lambda step: 1 + (step >= 41), lambda step: 1, lambda step: 1), 1.2, False),
        ((lambda step: 99 if step < 3 else 2, lambda step: 1, lambda step: 1), 2, True),
    ],
    ids=["steady", "DDP's runs differ", "a burst of other load", "compiling at first"],
)
def test_the_time_has_a_noise_estimate(seconds, ratio, is_beyond_noise):
    timing = time_steps(*(run_of(2, seconds=each) for each in seconds))
    assert timing.ratio == pytest.approx(ratio)
    assert (timing.ratio - 1 > timing.noise) == is_beyond_noise
