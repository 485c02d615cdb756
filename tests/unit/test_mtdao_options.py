import json

import numpy as np
import pytest
import torch

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.optim import MTDAO
from lightning_demo.options import MTDAOKeywords, MTDAOOptions


def test_keywords_and_options_have_the_same_names():
    assert tuple(MTDAOKeywords.__annotations__) == MTDAOOptions.names()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"betas": [0.9, np.float32(0.5)], "omegas": (0.1, 0.9), "momenta_every": [np.int64(8), "never"]},
        {"betas": [], "omegas": [], "second_moment_every": "never", "momentum_warmup": 0},
        *({"preset": preset} for preset in MTDAOOptions.presets),
    ],
    ids=str,
)
def test_options_survive_json(keywords):
    options = MTDAOOptions.from_keywords(keywords)
    assert MTDAOOptions.from_keywords(json.loads(json.dumps(vars(options)))) == options


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"betas": [0.9, 0.99], "omegas": [0.6, 0.6]}, "omegas must sum to 1 or less"),
        ({"betas": [0.9, 0.99]}, "one entry for each momentum, but have 2 and 1"),
        ({"omegas": [0.1, 0.2]}, "one entry for each momentum, but have 1 and 2"),
        ({"momenta_every": [4, 8]}, "one for each of the 1 betas"),
        ({"sync_every": 0}, "sync_every must be a whole number, 1 or more"),
        ({"weights_every": "never"}, "weights_every must be a whole number"),
        ({"momenta_every": 0.5}, "momenta_every must be .* or 'never'"),
        ({"second_moment_every": -1}, "second_moment_every must be"),
        ({"period_warmup": -1}, "period_warmup must be a whole number, 0 or more"),
        ({"betas": 1}, "betas must be below 1"),
        ({"beta2": "0.9"}, "beta2 must be a number"),
        ({"clip": 0}, "clip must be a finite number above 0"),
        ({"gain": float("inf")}, "gain must be a finite number"),
        ({"wire": "compresed"}, "Did you mean 'compressed'"),
        ({"preset": "dilocco"}, "Did you mean 'diloco'"),
        ({"overlap": 1}, "overlap must be true or false"),
    ],
)
def test_bad_options_are_refused_at_construction(keywords, message):
    with pytest.raises(ValueError, match=message):
        MTDAO([torch.ones(1, requires_grad=True)], **keywords)


def test_periods_follow_sync_every_unless_the_wire_is_compressed():
    def periods(**keywords):
        return list(MTDAORule(MTDAOOptions.from_keywords(keywords)).periods.values())

    assert periods(weights_every=4) == [32, 32, 4]
    assert periods(sync_every=8, second_moment_every=64) == [8, 64, 8]
    assert periods(sync_every=32, wire="compressed") == ["never", "never", 32]
    two = {"betas": [0.9, 0.99], "omegas": [0.1, 0.2]}
    assert periods(sync_every=32, wire="compressed", momenta_every=4, **two) == [4, 4, "never", 32]
    assert periods(preset="qhadopt") == [1, 1, 1]


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, ["measured", ["measured"], "measured", "measured"]),
        ({"gain": 3, "momenta_every": 16}, ["measured", [16], "measured", 3]),
        ({"wire": "compressed"}, ["measured", ["never"], "never", "measured"]),
        ({"sync_every": 32}, [32, [32], 32, None]),
        ({"outer": "nesterov"}, [32, [32], 32, None]),
        ({"preset": "paper"}, [32, [32], 32, 1]),
    ],
    ids=str,
)
def test_only_what_is_left_open_is_measured(keywords, expected):
    settings = MTDAORule(MTDAOOptions.from_keywords(keywords)).settings()
    assert [settings[name] for name in ("weights_every", "momenta_every", "second_moment_every", "gain")] == expected


def test_the_period_of_the_weights_alone_doubles_during_its_warmup():
    rule = MTDAORule(MTDAOOptions(sync_every=8, period_warmup=16))

    def steps(name):
        return [step for step in range(1, 33) if name in rule.due(step)]

    assert steps("weights") == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
    assert steps("momentum_0") == steps("second_moment") == [8, 16, 24, 32]


@pytest.mark.parametrize(("base", "used"), [("auto", "own"), ("adopt", "adopt")])
def test_an_optimizer_that_has_no_rule_runs_as_itself_unless_a_base_is_named(base, used):
    optimizer = torch.optim.RMSprop([torch.ones(1, requires_grad=True)])
    assert f"base={used}" in take_over(optimizer, MTDAOOptions(base=base))


def test_complex_parameters_are_refused():
    with pytest.raises(TypeError, match="parameter 0 is torch.complex64"):
        MTDAO([torch.ones(1, dtype=torch.complex64, requires_grad=True)])
