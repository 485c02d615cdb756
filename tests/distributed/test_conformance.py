import itertools

import pytest
import torch
from conformance import assert_matches_reference, assert_matches_reference_in_bf16, initial_weights, train
from marks import mostly_slow
from ranks import identical, snapshot

from lightning_demo.ops import muon

VARIANTS = [
    {"update": update, "transform": transform, "value_bits": value_bits, "alpha": alpha}
    for update, transform, value_bits, alpha in itertools.product(
        ["adam", "sign", "identity", "muon"], ["dct", "random", "identity"], [1, 32], [0.2, 1.0]
    )
]


# Each rule, transform and width of value meets each number of workers.
CASES = [(variant, 1 + (at + at // 4 + shift) % 3) for at, variant in enumerate(VARIANTS) for shift in (0, 1)]


@pytest.mark.parametrize(
    ("variant", "workers"),
    mostly_slow(CASES, every=5),
    ids=lambda each: "-".join(map(str, each.values())) if isinstance(each, dict) else None,
)
def test_variant_matches_the_equations(ranks, workers, variant):
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, **variant}
    if variant["update"] == "adam":
        settings |= {"gain": 1.5, "eps": 0.3}
    histories = ranks(workers).run(train, settings)
    for after_step in zip(*histories, strict=True):
        assert identical(*after_step)
    # Newton-Schulz magnifies rounding, and spreads one tile's near-tie over its whole matrix.
    leeway = {"atol": 1e-3, "least_trusted": 0.4} if variant["update"] == "muon" else {}
    assert_matches_reference(histories[0][-1], settings, workers, **leeway)


def test_paper_preset_is_the_papers_settings(ranks):
    paper = {"topk": 8, "chunk": 64, "beta": 0.999, "alpha": 0.2, "update": "sign", "transform": "dct"}
    weights = ranks(2).run(train, {"preset": "paper"})[0][-1]
    assert_matches_reference(weights, {**paper, "value_bits": 32, "preset": "paper"}, 2)


def test_defaults_are_the_documented_ones(ranks):
    defaults = {"topk": 64, "chunk": 64, "beta": 1, "alpha": 1, "update": "adam", "transform": "identity"}
    chosen = {"topk": 64, "gain": 1.5, "eps": 0.3}
    assert_matches_reference(ranks(2).run(train, chosen)[0][-1], {**defaults, "value_bits": 1, **chosen}, 2)


def train_with_measured_gain(settings):
    gains = []
    return train(settings, gains=gains)[-1], gains


@pytest.mark.parametrize("workers", [2, 3])
def test_a_measured_gain_and_its_row_factors_match_the_equations(ranks, workers):
    settings = {"topk": 7, "chunk": 8, "beta": 1, "alpha": 1, "update": "adam", "transform": "identity"}
    settings |= {"value_bits": 1, "eps": 0.3}
    weights, gains = ranks(workers).run(train_with_measured_gain, settings)[0]
    assert gains[-1] == pytest.approx(workers**0.5, rel=0.25)  # as the gradients are all noise
    assert_matches_reference(weights, {**settings, "measured_gains": gains}, workers)


def test_without_a_process_group_is_one_worker(ranks):
    assert not torch.distributed.is_initialized()
    assert identical(train({}, small_slabs=False)[-1], ranks(1).run(train, {}, small_slabs=False)[0][-1])


def test_the_harness_notices_a_wrong_setting():
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, "update": "sign", "transform": "dct", "value_bits": 1}
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_reference(train({**settings, "alpha": 0.9})[-1], {**settings, "alpha": 1.0})


@pytest.mark.parametrize("transform", ["dct", "random"])
@pytest.mark.parametrize("value_bits", [1, 32])
def test_the_bound_for_muon_on_a_gpu_admits_bf16_and_notices_a_short_step(monkeypatch, transform, value_bits):
    monkeypatch.setattr(muon, "dtype_on", lambda device: torch.bfloat16)
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, "alpha": 1.0}
    settings |= {"update": "muon", "transform": transform, "value_bits": value_bits}
    weights = train(settings)[-1]
    assert_matches_reference_in_bf16(weights, settings)
    too_short = [start.lerp(end, 0.88) for start, end in zip(snapshot(initial_weights()), weights, strict=True)]
    with pytest.raises(AssertionError, match="off by"):
        assert_matches_reference_in_bf16(too_short, settings)
