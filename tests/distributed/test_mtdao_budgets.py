"""What MT-DAO's steps and averagings ask of a GPU, and of the host that feeds it."""

from collections import Counter
from typing import NamedTuple

import pytest
import torch
from fake_gpu import Counts, fake_gpu, set_gradients, transformer_parameters

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.mtdao.pace import Pace
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync import wires
from lightning_demo.sync.engine import engine_of


def together(*blocks):
    return Counts(**{name: sum((vars(each)[name] for each in blocks), Counter()) for name in vars(Counts())})


class Run(NamedTuple):
    options: dict = {}
    dtype: torch.dtype = torch.float32
    ranks_per_worker: int = 1
    optimizer: type = torch.optim.AdamW

    def count(self, blocks, steps, pace):
        """Each step as a front end runs it, with the agreed weights shown between steps."""
        with fake_gpu(ranks_per_worker=self.ranks_per_worker) as gpu:
            params, counts = transformer_parameters(blocks, self.dtype), []
            optimizer = self.optimizer(params)
            take_over(optimizer, MTDAOOptions.from_keywords(self.options), gpu.topology)
            engine = engine_of(optimizer)
            engine._schedule.pace, engine.steps = pace, 3
            set_gradients(params)
            for _ in range(steps):
                with gpu.counting() as before_forward:
                    engine.restore_local()
                with gpu.counting() as after_backward:
                    optimizer.step()
                    engine.show_agreed_weights()
                counts.append(together(before_forward, after_backward))
        return counts

    def period(self, blocks):
        """Two local steps, and an averaging of weights and moments with the step after it, in which overlap ends it."""
        *_, first, second, third, fourth = self.count(blocks, 6, Pace(target=4, readings=12))
        return first, second, together(third, fourth)


TWO_HOPS = {"wire": "compressed", "exchange": "two_hops", "overlap": True}
# Each with the most operations of the two steps around an averaging, and their collectives.
RUNS = {
    "default": (Run(), 100, 2),
    "bf16 weights on nodes, with overlap": (Run({"overlap": True}, torch.bfloat16, ranks_per_worker=2), 110, 3),
    "a fixed period and an outer step": (Run({"sync_every": 4, "outer": "nesterov", "clip": 1.0}), 100, 2),
    "compressed": (Run({"wire": "compressed"}), 150, 2),
    "compressed in two hops": (Run(TWO_HOPS, torch.bfloat16, ranks_per_worker=2), 290, 5),
    "the script's own optimizer": (Run({"clip": 1.0}, torch.bfloat16, optimizer=torch.optim.RMSprop), 100, 2),
}


def launches(counts):
    """A table of addresses may be uploaded only if it has changed, which is up to the allocator."""
    return Counter({line: n for line, n in counts.operations.items() if not line.startswith("ops/transfers.py")})


def assert_no_more(few, many):
    assert not launches(many) - launches(few)
    assert (many.collectives, many.waits) == (few.collectives, few.waits)


@pytest.mark.parametrize("name", RUNS)
def test_a_period_does_not_grow_with_the_tensors(name):
    run, operations, collectives = RUNS[name]
    smaller = run.period(blocks=1)
    *local_steps, averaging = smaller
    for step in local_steps:
        assert step.operations.total() <= 40, step.operations
        assert not step.collectives
        assert not step.waits
    assert averaging.operations.total() <= operations, averaging.operations
    assert averaging.collectives.total() == collectives, averaging.collectives
    assert averaging.waits.total() <= 4, averaging.waits  # for what goes into the header
    for few, many in zip(smaller, run.period(blocks=2), strict=True):
        assert_no_more(few, many)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neither_do_the_steps_on_shared_gradients_that_open_a_run(dtype):
    few, many = (Run(dtype=dtype).count(blocks, 2, Pace())[-1] for blocks in (1, 2))
    assert few.operations.total() <= 100, few.operations
    assert (few.collectives.total(), few.waits.total()) == (4, 5), few
    assert_no_more(few, many)


def test_three_hundred_tensors():
    *_, local, averaging = Run().count(25, 3, Pace(target=6, readings=12))
    assert local.operations.total() <= 40, local.operations
    assert averaging.operations.total() <= 60, averaging.operations
    assert (local.collectives.total(), local.waits.total(), averaging.collectives.total()) == (0, 0, 2)


def test_an_averaging_has_a_collective_for_each_bucket_of_bytes(monkeypatch):
    monkeypatch.setattr(wires, "BUCKET_ELEMENTS", 60_000)  # the model has 53,440 elements
    (averaging,) = Run({"sync_every": 1}).count(1, 1, Pace())
    assert averaging.collectives.total() == 1 + 3, averaging.collectives


@pytest.mark.parametrize(("options", "most"), [({"base": "muon"}, 26), ({"diagnostics": True}, 44)], ids=str)
def test_what_still_takes_a_tensor_at_a_time(options, most):
    """``most`` is the operations that one more tensor adds to a step that averages. A block has twelve."""
    few, many = (Run(options | {"sync_every": 1}).count(blocks, 2, Pace())[-1] for blocks in (1, 2))
    assert many.operations.total() - few.operations.total() <= 12 * most
    assert (many.collectives, many.waits) == (few.collectives, few.waits)
