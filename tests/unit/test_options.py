from collections import UserList

import numpy as np
import pytest
import torch

from accelerate_plugin import DeMoPlugin
from lightning_demo import DeMoStrategy
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoKeywords, DeMoOptions
from lightning_demo.options.job import JobOptions


def optimizer(**options):
    return DeMo([torch.zeros(2, requires_grad=True)], **options)


@pytest.mark.parametrize("construct", [optimizer, DeMoStrategy, DeMoPlugin])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 8}, TypeError, "'top_k'. Did you mean 'topk'.*Valid options: topk, chunk, beta"),
        ({"unused": True}, TypeError, "Unknown DeMo option 'unused'"),
        ({"topk": 0}, ValueError, "topk must be a whole number from 1 to 4096"),
        ({"topk": 17, "chunk": 4}, ValueError, "topk must be a whole number from 1 to 16"),
        ({"topk": 8.5}, ValueError, "got 8.5"),
        ({"topk": True}, ValueError, "got True"),
        ({"chunk": "64"}, ValueError, "chunk must be a whole number from 2 to 512"),
        ({"beta": 1.5}, ValueError, "beta must be a number from 0 to 1"),
        ({"alpha": float("nan")}, ValueError, "alpha must be a number from 0 to 1"),
        ({"alpha": 0, "beta": 1}, ValueError, "grows for ever"),
        (
            {"update": "sing"},
            ValueError,
            "'auto', 'adam', 'own', 'local_muon', 'sign', 'identity', 'muon'.*Did you mean 'sign'",
        ),
        ({"transform": "fft"}, ValueError, "'dct', 'random', 'identity'"),
        ({"value_bits": 8}, ValueError, "one of 1, 32"),
        ({"overlap": "yes"}, ValueError, "overlap must be true or false"),
        ({"preset": "papers"}, ValueError, "one of 'paper'"),
    ],
)
def test_bad_option_fails_at_construction(construct, options, error, message):
    with pytest.raises(error, match=message):
        construct(**options)


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": "1e-3"}, {"weight_decay": float("nan")}])
def test_bad_rate(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be a finite number"):
        optimizer(**options)


def test_bad_start_method():
    with pytest.raises(ValueError, match="'popen', 'spawn', 'fork'"):
        DeMoStrategy(start_method="spwan")


def test_keywords_and_options_are_one_list():
    assert tuple(DeMoKeywords.__annotations__) == DeMoOptions.names()


def test_none_is_the_default():
    assert DeMoOptions.from_keywords(dict.fromkeys(DeMoOptions.names())) == DeMoOptions()


def test_numpy_numbers_become_plain_ones():
    options = DeMoOptions.from_keywords({"topk": np.int64(8), "beta": np.float32(0.5), "value_bits": np.int8(32)})
    assert (type(options.topk), type(options.beta), type(options.value_bits)) == (int, float, int)


def test_any_sequence_is_a_list():
    """As Hydra's and OmegaConf's are."""
    assert JobOptions(shard=UserList(["Block"])).shard == ("Block",)
