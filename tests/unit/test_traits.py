"""What is found out about an optimizer by trying it, whatever its name."""

from unittest.mock import ANY

import pytest
import torch
from own_optimizers import build, case
from ranks import identical, snapshot
from toys import noise

from lightning_demo.sync.traits import traits_of

# Whether it is linear, its memory, whether it is Adam, its decoupled decay, and whether it divides each element alone.
EXPECTED = {
    "torch.optim.SGD": (True, 9, False, 0, False),
    "torch.optim.RMSprop": (False, 0, False, 0, True),
    "torch.optim.Adagrad": (False, 0, False, 0, True),
    "torch.optim.Adafactor": (False, 0, False, 1, False),
    "bitsandbytes.optim.Adam": (False, ANY, True, 1, True),  # unlike torch's Adam, it decouples the decay
    "bitsandbytes.optim.AdamW8bit": (False, ANY, True, 1, True),
    "torch.optim.RAdam": (False, ANY, False, 0, ANY),
    "timm.optim.Lamb": (False, ANY, False, 0, True),
    "pytorch_optimizer.AdaBelief": (False, ANY, False, 1, True),
}


@pytest.mark.parametrize("name", [case(name) for name in EXPECTED])
def test_traits_are_found_and_nothing_is_disturbed(name):
    params = [torch.nn.Parameter(noise(9, 9, seed=0))]
    optimizer, before, generator = build(name, params), snapshot(params), torch.get_rng_state()
    (traits,) = traits_of(optimizer, optimizer.param_groups)
    assert traits[:5] == EXPECTED[name]
    assert traits.memory > 3 or EXPECTED[name][1] == 0
    assert identical(params, before)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("name", [case("schedulefree.AdamWScheduleFree")])
def test_state_from_which_the_weights_are_written_is_found(name):
    optimizer = build(name, [torch.nn.Parameter(noise(9, 9, seed=0))])
    assert traits_of(optimizer, optimizer.param_groups)[0].weight_copies == {"z"}
