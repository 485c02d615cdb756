"""What is found out about an optimizer by trying it, whatever its name."""

import pytest
import torch
from own_optimizers import build, case
from ranks import identical, snapshot
from toys import noise

from lightning_demo.sync.traits import traits_of

# Whether it is linear, has a momentum and is Adam, and its decoupled decay.
EXPECTED = {
    "torch.optim.SGD": (True, True, False, 0),
    "torch.optim.RMSprop": (False, False, False, 0),
    "torch.optim.Adagrad": (False, False, False, 0),
    "torch.optim.RAdam": (False, True, False, 0),
    "torch.optim.Adafactor": (False, False, False, 1),
    "bitsandbytes.optim.Adam": (False, True, True, 1),  # unlike torch's Adam, it decouples the decay
    "bitsandbytes.optim.AdamW8bit": (False, True, True, 1),
    "timm.optim.Lamb": (False, True, False, 0),
    "pytorch_optimizer.AdaBelief": (False, True, False, 1),
}


@pytest.mark.parametrize("name", [case(name) for name in EXPECTED])
def test_traits_are_found_and_nothing_is_disturbed(name):
    params = [torch.nn.Parameter(noise(9, 9, seed=0))]
    optimizer, before, generator = build(name, params), snapshot(params), torch.get_rng_state()
    (traits,) = traits_of(optimizer, optimizer.param_groups)
    assert traits[:4] == EXPECTED[name]
    assert identical(params, before)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("name", [case("schedulefree.AdamWScheduleFree")])
def test_state_from_which_the_weights_are_written_is_found(name):
    optimizer = build(name, [torch.nn.Parameter(noise(9, 9, seed=0))])
    assert traits_of(optimizer, optimizer.param_groups)[0].weight_copies == {"z"}
