import copy

import pytest
import torch
from mtdao_runs import STEPS, advance, as_on_a_large_gpu_model, build, through_a_file, train
from ranks import identical, snapshot

PERIODS = {"weights_every": 4, "momenta_every": 3, "second_moment_every": 5}
VARIANTS = {
    "defaults": PERIODS,
    "nesterov on adopt, bf16": {**PERIODS, "base": "adopt", "outer": "nesterov", "wire": "bf16"},
    "compressed": {"sync_every": 4, "wire": "compressed", "diagnostics": True},
    "overlap": {**PERIODS, "overlap": True, "diagnostics": True},
    "overlap by two steps, compressed": {"sync_every": 8, "momenta_every": 8, "overlap": True, "wire": "compressed"},
}


def load_weights(params, weights):
    with torch.no_grad():
        for param, weight in zip(params, weights, strict=True):
            param.copy_(weight)


def stop_and_resume_at_every_step(options, dtype):
    expected = train(options, dtype=dtype)
    params, optimizer = build(options, dtype=dtype)
    for stop in range(STEPS):
        with optimizer.agreed_weights():
            agreed, saved = through_a_file((snapshot(params), optimizer.state_dict()))
        for is_managed in (False, True):
            new_params, new = build(options, dtype=dtype)
            engine = new._engine
            engine.is_managed = is_managed
            if is_managed and stop % 2:  # a front end may load the two in either order
                new.load_state_dict(saved)
                load_weights(new_params, agreed)
            else:
                load_weights(new_params, agreed)
                new.load_state_dict(saved)
            if is_managed:
                assert engine.is_agreed
                assert identical(snapshot(new_params), agreed)
                new.load_state_dict(through_a_file(new.state_dict()))
                engine.resume(new.param_groups, new.state)
            assert identical(snapshot(new_params), snapshot(params))
            assert identical(advance(new_params, new, range(stop, STEPS))[-1], expected[-1])
        assert identical(advance(params, optimizer, [stop])[0], expected[stop])


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_resumes_bit_exactly_and_saving_changes_nothing(ranks, options):
    ranks(2).run(stop_and_resume_at_every_step, options, torch.float32)


def test_resumes_bit_exactly_in_bf16(ranks):
    ranks(2).run(stop_and_resume_at_every_step, PERIODS, torch.bfloat16)


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_a_copy_carries_on_like_the_original(options):
    with as_on_a_large_gpu_model():
        params, optimizer = build(options)
        advance(params, optimizer, range(8))
        twins = copy.deepcopy((params, optimizer))
        assert identical(advance(*twins, range(8, STEPS))[-1], advance(params, optimizer, range(8, STEPS))[-1])
