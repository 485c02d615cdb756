"""The reducers, and what is left of an engine's state when an exchange fails."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from node_jobs import Job, topology_of
from ranks import identical, rank, snapshot
from recording import through_a_file

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.job.takeover import take_over
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.engine import engine_of
from lightning_demo.sync.reducers import AllGather, AllReduce


def reduce(cls):
    traffic = Traffic()
    reducer = cls(topology_of(2), traffic)
    own, shares, workers, _ = reducer.wait(reducer.start(torch.tensor([1.0, 10.0]) * rank(), worker_bytes=16, shared=1))
    return own.tolist(), shares.tolist(), list(workers), traffic.take()["sent_bytes"]


@pytest.mark.parametrize(
    ("cls", "own", "shares"),
    [(AllGather, [[1, 10], [3, 30]], [[[0], [2]], [[1], [3]]]), (AllReduce, [4, 40], [[2], [4]])],
)
def test_a_payload_goes_to_the_other_workers_and_its_shared_part_to_the_whole_node(ranks, cls, own, shares):
    results = ranks(4).run(reduce, cls)
    assert results[1] == results[3] == (own, shares, [0, 1], 16)


def test_costs():
    assert (AllGather.cost(100, 4), AllReduce.cost(100, 4)) == ((300, 3), (150, 6))


class Counting(AllGather):
    """A reducer with state, and with a cost of its own."""

    count = 0

    @staticmethod
    def cost(nbytes, workers, header=0):
        return AllGather.cost(nbytes, workers)._replace(sent_bytes=7)

    def wait(self, exchange):
        self.count += 1 + rank()
        return super().wait(exchange)

    def state_dict(self):
        return {rank(): self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict.get(rank(), 0)


def with_another_reducer():
    first, second = (Job(1, update="sign") for _ in range(2))
    for job in (first, second):
        job.engine._space.reducer = Counting(job.topology, job.engine.traffic)
    first.run(3)
    second.optimizer.load_state_dict(first.checkpoint()["optimizer"])
    return (
        second.engine._space.reducer.count,
        first.engine.profile().sent_bytes,
        first.engine.traffic.take()["sent_bytes"],
    )


def test_an_engine_saves_its_reducers_state_and_counts_bytes_by_its_cost(ranks):
    assert ranks(2).run(with_another_reducer) == [(3, 7, 21), (6, 7, 21)]


@contextmanager
def link_down(topology):
    """Exchanges between the workers start, and fail when they are waited for."""

    def start(tensor):
        return mock.Mock(side_effect=RuntimeError("Connection reset by peer"))

    with (
        mock.patch.multiple(topology.replicate, start_all_gather=start, start_sum_=start),
        pytest.raises(RuntimeError, match="Connection reset"),
    ):
        yield


def taken_over(options):
    weight = torch.zeros(40, 24, requires_grad=True)
    optimizer, topology = torch.optim.SGD([weight], lr=1), Topology.form(1)
    take_over(optimizer, options, topology)
    weight.grad = torch.randn(40, 24, generator=torch.Generator().manual_seed(rank()))
    return weight, optimizer, topology


def fail_a_demo_step(transform):
    weight, optimizer, topology = taken_over(DeMoOptions(chunk=8, topk=7, beta=1.0, transform=transform))
    with link_down(topology):
        optimizer.step()
    assert not weight.any()

    # With alpha=0, nothing ever leaves the momentum.
    alone = torch.zeros_like(weight, requires_grad=True)
    alone.grad = weight.grad
    keeping = DeMo([alone], chunk=8, topk=7, alpha=0.0, update="identity", transform=transform)
    keeping.step()
    saved = through_a_file(optimizer.state_dict())["demo"]["workers"][rank()][0]["tiles"][0]["momentum"]
    torch.testing.assert_close(saved, keeping.state[alone]["momentum"])

    topology.rebuild(1)
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert weight.any()
    return snapshot([weight])


@pytest.mark.parametrize("transform", ["dct", "random"])
def test_a_packet_that_does_not_arrive_stays_in_the_momentum_and_goes_over_the_rebuilt_groups(ranks, transform):
    assert identical(*ranks(2).run(fail_a_demo_step, transform))


def fail_an_averaging(overlap):
    weight, optimizer, topology = taken_over(MTDAOOptions(sync_every=1, overlap=overlap))
    own = -weight.grad
    with link_down(topology):
        optimizer.step()
        weight.grad = None
        optimizer.step()
    assert torch.equal(weight, own)
    assert not optimizer.state[weight]["anchor"].any()

    topology.rebuild(1)
    weight.grad = None
    for _ in range(2):
        optimizer.step()
    engine_of(optimizer).finish()
    return own, weight.detach()


@pytest.mark.parametrize("overlap", [False, True])
def test_what_an_averaging_failed_to_send_goes_with_the_next(ranks, overlap):
    own, weights = zip(*ranks(2).run(fail_an_averaging, overlap), strict=True)
    assert torch.equal(*weights)
    torch.testing.assert_close(weights[0], sum(own) / 2)


def regroup():
    job = Job(1)
    topology = Topology.form(1)
    job.engine.connect(topology)
    job.run(2)
    groups = [topology.world.group, topology.replicate.group]
    assert topology.rebuild(1) is topology
    assert topology.world.group not in groups
    for group in {*groups}:
        torch.distributed.destroy_process_group(group)
    return job.run(2), Job(1).run(4)


def test_training_carries_on_bit_for_bit_over_rebuilt_groups(ranks):
    for rebuilt, expected in ranks(2).run(regroup):
        assert identical(rebuilt, expected)


def train_with_a_tied_weight_listed_twice(index):
    def build():
        weight = torch.zeros(8, 8, requires_grad=True)
        with pytest.warns(UserWarning, match="duplicate"):
            return weight, DeMo([weight, weight], overlap=True)

    (weight, optimizer), (resumed, other) = build(), build()
    weight.grad = torch.ones(8, 8)
    optimizer.step()
    saved = optimizer.state_dict()
    packets = saved["demo"]["in_flight"]
    packets["tiles"], packets["rates"] = ({index: each[0]} for each in (packets["tiles"], packets["rates"]))
    other.load_state_dict(saved)
    for each in (optimizer, other):
        engine_of(each).finish()
    return weight.detach(), resumed.detach()


@pytest.mark.parametrize("index", [0, 1])
def test_pending_packets_load_under_either_index_of_a_weight_that_is_listed_twice(index):
    expected, resumed = train_with_a_tied_weight_listed_twice(index)
    assert expected.any()
    assert torch.equal(resumed, expected)
