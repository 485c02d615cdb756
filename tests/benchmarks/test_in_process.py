"""The in-memory transport on which the benchmarks simulate workers."""

import pytest
import torch
from in_process import Workers


@pytest.fixture
def workers():
    with Workers(3) as workers:
        yield workers


def test_collectives_give_every_worker_its_own_copy_of_the_result(workers):
    def exchange(rank):
        world, copied = workers.topologies[rank].world, torch.full((2,), rank)
        gathered = world.all_gather(torch.tensor(rank)).add_(1)
        total = world.sum_(torch.tensor(10**rank)).add_(1)
        world.broadcast([copied], source=1)
        return gathered.tolist(), total.item(), copied.add_(1).tolist(), world.all_gather_object("x" * rank)

    assert workers.run(exchange) == [([1, 2, 3], 112, [2, 2], ["", "x", "xx"])] * 3


def test_a_collective_may_be_awaited_in_a_later_step(workers):
    pending = workers.run(lambda rank: workers.topologies[rank].world.start_sum_(torch.tensor(rank)))
    assert workers.run(lambda rank: pending[rank]().item()) == [3, 3, 3]


@pytest.mark.parametrize("failing", range(3))
def test_a_workers_error_is_raised_while_the_others_wait_for_it(workers, failing):
    with pytest.raises(ZeroDivisionError):
        workers.run(lambda rank: workers.topologies[rank].world.sum_(torch.tensor(1 / (rank - failing))))


def test_a_worker_that_skips_a_collective_is_named(workers):
    with pytest.raises(RuntimeError, match="waits for a sum .* which rank 1 never started"):
        workers.run(lambda rank: rank == 1 or workers.topologies[rank].world.sum_(torch.ones(1)))


def test_collectives_that_do_not_match_are_refused(workers):
    with pytest.raises(RuntimeError, match=r"started a sum of \[\d\] .* but another rank started a sum of \[\d\]"):
        workers.run(lambda rank: workers.topologies[rank].world.sum_(torch.ones(rank + 1)))
