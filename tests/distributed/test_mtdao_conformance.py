from dataclasses import replace

import pytest
import torch
from marks import mostly_slow, slow
from mtdao_runs import VARIANTS, advance, as_on_a_large_gpu_model, assert_matches_reference, build, train
from ranks import identical, snapshot
from reference_mtdao import Settings


def train_both_ways(settings):
    with as_on_a_large_gpu_model():
        masked = train(vars(settings))
    return train(vars(settings)), masked


@pytest.mark.parametrize("workers", [slow(1), slow(2), 3])
@pytest.mark.parametrize("name", mostly_slow(VARIANTS, every=2))
def test_variant_matches_the_equations(ranks, workers, name):
    settings = VARIANTS[name]
    for histories in zip(*ranks(workers).run(train_both_ways, settings), strict=True):
        assert_matches_reference(histories, settings)
        if not settings.overlap:
            for after_averaging in list(zip(*histories, strict=True))[
                settings.weights_every - 1 :: settings.weights_every
            ]:
                assert identical(*after_averaging)


def test_the_harness_notices_a_wrong_period(ranks):
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_reference(ranks(2).run(train, vars(Settings())), replace(Settings(), second_moment_every=4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_the_equations_on_cuda(ranks, settings):
    atol = 1e-2 if settings.base == "muon" else 2e-5  # a GPU orthogonalises in bf16
    assert_matches_reference(ranks(2).run(train, vars(settings), device="cuda"), settings, atol)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("base", ["adam", "adopt", "sgdm", "muon"])
def test_a_local_step_reads_nothing_on_the_host(base, dtype):
    params, optimizer = build({"base": base, "clip": 1.0}, device="cuda", dtype=dtype)
    before = advance(params, optimizer, range(2))[-1]
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not identical(before, snapshot(params))
