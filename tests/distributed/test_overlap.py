"""Packets that are applied one step late. test_nodes.py has the cases with several ranks a worker."""

import copy
import math
import time

import pytest
import torch
from conformance import STEPS, assert_matches_reference, initial_weights
from node_jobs import SETTINGS, Job, reading_headers
from ranks import collectives, identical, rank
from recording import recorded_warnings
from toys import take_steps

from lightning_demo.optim import DeMo
from lightning_demo.sync.driver import driver_of


def compare_histories(ranks_per_worker, options):
    """These gradients do not depend on the weights, so the delay is the only difference."""
    prompt, late = Job(ranks_per_worker, **options), Job(ranks_per_worker, overlap=True, **options)
    expected = initial_weights()
    for _ in range(STEPS):
        assert identical(late.run(1), expected)
        expected = prompt.run(1)
        for job in (prompt, late):
            job.optimizer.param_groups[0]["lr"] *= 0.8
    assert identical(late.finish(), expected)
    assert identical(late.finish(), expected)
    late.run(1)
    assert identical(late.finish(), prompt.run(1))


@pytest.mark.each_value_once
@pytest.mark.parametrize("options", [{"update": "sign"}, {"update": "identity", "transform": "random"}], ids=str)
@pytest.mark.parametrize(("size", "each"), [(1, 1), (2, 1), (4, 2)])
def test_weights_are_one_step_behind_until_finish(ranks, size, each, options):
    ranks(size).run(compare_histories, each, options)


def finish_under_the_adam_rule():
    job = Job(1, overlap=True, gain=1.5)
    job.run(STEPS)
    return job.finish()


def test_the_adam_rule_matches_its_equations(ranks):
    assert_matches_reference(ranks(2).run(finish_under_the_adam_rule)[0], {**SETTINGS, "gain": 1.5, "overlap": True}, 2)


def step_before_the_peer_does(flag):
    job = Job(1, overlap=True)
    deadline = time.monotonic() + 60
    while rank() == 1 and not flag.exists():
        assert time.monotonic() < deadline, "rank 0's step waited for the exchange"
        time.sleep(0.01)
    job.run(1)
    assert not job.outcome.was_skipped()
    assert not job.outcome.overflowed_elsewhere()
    flag.touch()
    return job.finish()


def test_step_does_not_wait_for_its_exchange(ranks, tmp_path):
    assert identical(*ranks(2).run(step_before_the_peer_does, tmp_path / "stepped"))


def go_back_to_a_checkpoint(options):
    job = Job(1, overlap=True)
    job.run(2)
    saved = job.checkpoint()
    with collectives() as names:
        expected = job.finish()
    assert not names

    other = Job(1, saved["weights"], **options)
    other.run(1)
    for param, weight in zip(other.params, saved["weights"], strict=True):
        param.data.copy_(weight)
    other.optimizer.load_state_dict(saved["optimizer"])
    other.optimizer.load_state_dict(other.checkpoint()["optimizer"])
    assert identical(other.finish(), expected)
    assert not identical(expected, saved["weights"])


@pytest.mark.parametrize("options", [{"overlap": True}, {}, {"topk": 3, "value_bits": 32}], ids=str)
def test_a_load_replaces_what_is_in_flight_whatever_the_options(ranks, options):
    ranks(2).run(go_back_to_a_checkpoint, options)


def test_a_copy_has_what_is_in_flight():
    optimizer = DeMo(initial_weights(), overlap=True)
    take_steps(optimizer, 2)
    twin = copy.deepcopy(optimizer)
    for each in (optimizer, twin):
        take_steps(each, 2, first=2)
    assert identical(optimizer.param_groups[0]["params"], twin.param_groups[0]["params"])


def train_scaled(overflows, overlap, late):
    job, scaler = Job(1, overlap=overlap, update="sign"), torch.amp.GradScaler("cpu", 64.0)
    skipped = []
    with reading_headers(late), recorded_warnings() as messages:
        for step in range(5):
            job.optimizer.zero_grad()
            loss = sum((param * (param.detach() * 0 + step - rank()).cos()).sum() for param in job.params)
            scaler.scale(loss * (math.inf if rank() in overflows.get(step, ()) else 1)).backward()
            with driver_of(job.engine).under_scaler(scaler):
                scaler.step(job.optimizer)
                scaler.update()
            skipped += [step] * job.outcome.was_skipped()
    assert not messages
    return job.finish(), scaler.get_scale(), skipped


@pytest.mark.each_value_once
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("overflows", "scale", "skipped"),
    [({1: [1]}, 32, []), ({1: [0, 1]}, 32, [2]), ({1: [1], 2: [0]}, 32, []), ({1: [1], 2: [1]}, 16, [])],
)
def test_loss_scalers_end_up_equal(ranks, overflows, scale, skipped, late):
    expected, _, _ = ranks(2).run(train_scaled, overflows, False, late)[0]
    for weights, *rest in ranks(2).run(train_scaled, overflows, True, late):
        assert identical(weights, expected)
        assert rest == [scale, skipped]
