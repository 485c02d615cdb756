"""What a step of DeMo asks of a GPU, and of the host that feeds it."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from fake_gpu import GPU, fake_gpu, set_gradients, transformer_parameters

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.step_counts import StepCounts
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01)


class Factored(torch.optim.SGD):
    """Like Adafactor and Muon, it divides by more than an element's own gradients."""

    def step(self, closure=None):
        gradients = [param.grad for param in self.param_groups[0]["params"]]
        torch._foreach_div_(gradients, torch._foreach_norm(gradients))
        return super().step(closure)


class Run(NamedTuple):
    optimizer: type = torch.optim.AdamW
    dtype: torch.dtype = torch.float32
    workers: int = 2  # eight exchange in two hops
    ranks_per_worker: int = 1
    overlap: bool = False
    clips: bool = False

    def count(self, blocks):
        """An ordinary step, and the next, which also measures the buffer and shares the second moments."""
        with fake_gpu(self.workers, self.ranks_per_worker) as gpu:
            params, steps = transformer_parameters(blocks, self.dtype), []
            optimizer = self.optimizer(params)
            take_over(optimizer, DeMoOptions(overlap=self.overlap), gpu.topology)
            set_gradients(params)
            for step in (0, 3, 4, 5):  # the second moments are first shared in the fourth
                engine_of(optimizer).steps = step
                with gpu.counting() as counts:
                    engine_of(optimizer).restore_local()
                    if self.clips:
                        torch.nn.utils.clip_grad_norm_(params, 1.0)
                    optimizer.step()
                steps.append(counts)
        return steps[-2:]


# Each with the most operations of an ordinary step, and its collectives.
RUNS = {
    "AdamW": (Run(), 80, 1),
    "AdamW with overlap": (Run(overlap=True), 95, 1),
    "AdamW on eight nodes, clipped": (Run(dtype=torch.bfloat16, workers=8, ranks_per_worker=2, clips=True), 200, 6),
    "SGD, clipped": (Run(SGD, clips=True), 150, 2),
    "SGD in two hops": (Run(SGD, torch.bfloat16, workers=8), 180, 2),
    "RMSprop with overlap": (Run(torch.optim.RMSprop, overlap=True), 110, 1),
    "factored": (Run(Factored, torch.bfloat16), 100, 1),
    "all at once": (Run(torch.optim.RMSprop, torch.bfloat16, workers=8, overlap=True, clips=True), 240, 4),
}


def launches(counts):
    """A table of addresses is uploaded only if it has changed, which is up to the allocator."""
    return {line: times for line, times in counts.operations.items() if not line.startswith("ops/transfers.py")}


@pytest.mark.parametrize("name", RUNS)
def test_a_step_does_not_grow_with_the_tensors_or_wait_for_the_device(name):
    run, operations, collectives = RUNS[name]
    (ordinary, sharing), larger = run.count(blocks=2), run.count(blocks=3)
    assert ordinary.operations.total() <= operations, ordinary.operations
    assert sharing.operations.total() <= operations + 40, sharing.operations
    assert ordinary.collectives.total() == collectives, ordinary.collectives
    assert not ordinary.waits
    assert sharing.waits.total() <= 2, sharing.waits  # to see that all ranks will come
    for few, many in zip((ordinary, sharing), larger, strict=True):
        assert (launches(many), many.collectives, many.waits) == (launches(few), few.collectives, few.waits)
        assert many.operations.total() <= operations + 40


def test_three_hundred_tensors():
    ordinary, _ = Run(torch.optim.RMSprop, torch.bfloat16, overlap=True, clips=True).count(blocks=25)
    assert ordinary.operations.total() <= 200, ordinary.operations
    assert ordinary.scripts_operations


def test_an_adam_that_runs_as_itself_and_counts_on_the_device_costs_no_wait():
    ordinary, _ = Run(partial(torch.optim.AdamW, amsgrad=True, fused=True)).count(blocks=1)
    assert ordinary.operations.total() <= 120, ordinary.operations
    assert not ordinary.waits


def test_the_host_follows_counts_that_are_on_the_device():
    with fake_gpu():
        counts, known = {index: torch.ones((), device=GPU) for index in range(2)}, StepCounts()

        def after_step_of(*stepped):
            for index in stepped:
                counts[index] += 1
            known.follow(counts | {2: 7}, stepped)
            return [known.latest[index] for index in range(3)]

        assert [after_step_of(0, 1), after_step_of(0), after_step_of(0, 1)] == [[2, 2, 7], [3, 2, 7], [4, 3, 7]]
        counts[0] = torch.zeros((), device=GPU)
        assert after_step_of(0, 1) == [1, 4, 7]
        counts[1].zero_()
        after_step_of(0, 1)
        assert after_step_of(0, 1) == [3, 2, 7]


def test_the_counts_see_loops_and_waits():
    """Without the kernels, DeMo takes a tensor at a time, and reads flags on the host."""
    with fake_gpu() as gpu:
        params = transformer_parameters(blocks=1)
        optimizer = SGD(params)
        take_over(optimizer, DeMoOptions(fused=False), gpu.topology)
        set_gradients(params)
        with gpu.counting() as counts:
            optimizer.step()
        assert params[0].device == GPU
    assert counts.operations.total() > 20 * len(params)
    assert counts.waits
