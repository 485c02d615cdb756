"""Scripts that clear, reload, overwrite or export the optimizer's state."""

import copy
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fronts import METHODS, Run, accelerator
from ranks import identical, snapshot
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from toys import loss_of, network, own_batches

from lightning_demo.sync.engine import engine_of

# The first gets one of our rules, and the second runs as itself.
every_rule = pytest.mark.parametrize(
    ("method", "cls"), [(method, cls) for method in METHODS for cls in (torch.optim.AdamW, torch.optim.NAdam)]
)


@dataclass
class Touching(Run):
    cls: type = torch.optim.AdamW
    how: str = "not at all"

    def optimizer(self, model):
        self.inner = self.cls(model.parameters(), lr=0.01)
        return self.inner

    def after_step(self, step):
        if step == 0:
            self.early = copy.deepcopy(self.inner.state_dict())
        if step != 5:  # which is in mid-period
            return
        if self.how == "replace":
            self.inner.state = defaultdict(dict)
        elif self.how == "clear":
            self.inner.state.clear()
        elif self.how == "reload":
            self.inner.load_state_dict(copy.deepcopy(self.inner.state_dict()))
        elif self.how == "go back":
            self.inner.load_state_dict(self.early)


@pytest.mark.each_value_once
@every_rule
@pytest.mark.parametrize("how", ["replace", "clear", "reload", "go back"])
def test_a_run_whose_state_is_cleared_or_reloaded_ends_with_one_model(ranks, method, cls, how):
    first, second = ranks(2).run(Touching("accelerate", method, cls=cls, how=how))
    untouched = ranks(2).run(Touching("accelerate", method, cls=cls))[0]
    assert identical(first["final"], second["final"])
    assert identical(first["final"], untouched["final"]) == (how == "reload")


def start(method, cls, options=None):
    host, model = accelerator(method, options), network()
    optimizer = cls(model.parameters(), lr=0.01, weight_decay=0)
    model, prepared = host.prepare(model, optimizer)

    def train(batches, factor=1):
        for batch in batches:
            host.backward(factor * loss_of(model, batch))
            prepared.step()
            prepared.zero_grad()
        return snapshot(model.parameters())

    return model, optimizer, train


def zero_the_moments(method, in_place):
    nothing_waits = {"topk": 4096, "value_bits": 32} if method == "demo" else None
    model, optimizer, train = start(method, torch.optim.AdamW, nothing_waits)
    before = train(own_batches(8))
    for param in model.parameters():
        assert optimizer.state[param]["exp_avg_sq"].shape == param.shape
        assert optimizer.state[param]["exp_avg_sq"].min() > 0
        for name in ("exp_avg", "exp_avg_sq"):
            if in_place:
                optimizer.state[param][name].zero_()
            else:
                optimizer.state[param][name] = torch.zeros_like(param)
    assert identical(before, train(own_batches(1), factor=0))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("in_place", [True, False])
def test_with_adams_moments_zeroed_a_zero_gradient_moves_nothing(ranks, method, in_place):
    ranks(2).run(zero_the_moments, method, in_place)


def resume_through_torchs_checkpoint_api(method, cls, folder):
    model, optimizer, train = start(method, cls)
    train(own_batches(6))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    straight = train(own_batches(5))

    model, optimizer, train = start(method, cls)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert engine_of(optimizer).steps == 6
    assert identical(train(own_batches(5)), straight)


@every_rule
def test_torch_distributed_checkpoint_resumes_exactly(ranks, tmp_path, method, cls):
    ranks(2).run(resume_through_torchs_checkpoint_api, method, cls, tmp_path)
