"""The engine beside an optimizer."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo.engine import DeMoEngine
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import engine_of, has_engine
from lightning_demo.sync.shares import NodeShares

both = pytest.mark.parametrize("cls", [DeMo, MTDAO])


def weight():
    param = torch.zeros(8, 8, requires_grad=True)
    param.grad = torch.ones(8, 8)
    return param


def test_an_engine_serves_an_optimizer_that_keeps_its_class_state_and_step():
    param = weight()
    optimizer = torch.optim.SGD([param], lr=0.25, momentum=0.5)
    assert not has_engine(optimizer)
    engine = DeMoEngine(optimizer, DeMoRule(DeMoOptions(update="sign")), Topology.of_group())
    driver_of(engine).attach()
    optimizer.step()
    assert type(optimizer) is torch.optim.SGD
    assert engine_of(optimizer) is engine
    assert param.unique().tolist() == [-0.5]  # a step of each
    assert optimizer.state[param].keys() == {"momentum_buffer"}
    assert engine.state[param].keys() == {"step", "momentum"}


@both
def test_the_scripts_hooks_see_the_weights_before_and_after_the_step(cls):
    param, seen = weight(), []
    optimizer = cls([param], lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(bool(param.any())))
    optimizer.register_step_post_hook(lambda *_: seen.append(bool(param.any())))
    assert optimizer.step(lambda: "loss") == "loss"
    assert seen == [False, True]


@both
def test_a_subclass_steps_exactly_when_it_calls_its_parent(cls):
    class EveryOther(cls):
        calls = 0

        def step(self, closure=None):
            self.calls += 1
            if self.calls % 2 == 0:
                super().step(closure)
                assert engine_of(self).steps == self.calls // 2

    cls([weight()])  # torch wraps the step of each class that is instantiated
    optimizer = EveryOther([weight()])
    for _ in range(5):
        optimizer.step()
    optimizer.zero_grad()
    assert engine_of(optimizer).steps == 2


@both
def test_replacing_the_optimizers_state_replaces_the_engines(cls):
    optimizer = cls([param := weight()])
    for _ in range(2):
        optimizer.step()
    optimizer.state = defaultdict(dict)
    optimizer.step()
    assert engine_of(optimizer).state[param]["step"] == 1


@both
def test_a_copy_has_an_engine_of_its_own(cls):
    optimizer = cls([weight()])
    twin = copy.deepcopy(optimizer)
    twin.step()
    assert (engine_of(optimizer).steps, engine_of(twin).steps) == (0, 1)


@both
def test_the_state_is_freed_with_the_optimizer_without_a_garbage_collection(cls):
    optimizer = cls([param := weight()])
    optimizer.step()
    tensors = [weakref.ref(value) for value in optimizer.state[param].values() if torch.is_tensor(value)]
    gc.collect()  # a first step imports modules, whose frames hold on to their callers'
    gc.disable()
    try:
        del optimizer
        assert [tensor() is None for tensor in tensors] == [True] * len(tensors) != []
    finally:
        gc.enable()


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 9)), min_size=1, max_size=6), st.integers(1, 9))
def test_the_shares_of_a_node_are_even_and_join_to_the_payload(runs, ranks):
    shares, payload = NodeShares(runs, ranks), torch.arange(sum(count * size for count, size in runs))
    assert torch.equal(shares.join(torch.stack([shares.take(payload, place) for place in range(ranks)])), payload)
    assert max(abs(size - len(payload) / ranks) for size in shares.sizes) <= max(size for _, size in runs)
