"""The exchange in which each tile's owner sums it and compresses the sum again."""

import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from conformance import assert_matches_reference, train
from fronts import METHODS, Run, on_nodes
from marks import needs_fsdp2, slow
from node_jobs import SETTINGS, Job, topology_of
from ranks import identical, rank, snapshot
from recording import recorded_warnings, through_a_file
from toys import noise

from lightning_demo.job.takeover import take_over
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import engine_of

TWO_HOPS = {"exchange": "two_hops"}
WORKERS = 5  # with fewer, and exact values, an owner has room to send the whole sum


@pytest.mark.parametrize("transform", ["identity", "dct"])
def test_it_matches_the_equations(ranks, transform):
    settings = {**SETTINGS, **TWO_HOPS, "topk": 2, "value_bits": 32, "transform": transform, "gain": 1.5, "eps": 0.3}
    histories = ranks(WORKERS).run(train, settings)
    for after_step in zip(*histories, strict=True):
        assert identical(*after_step)
    assert_matches_reference(histories[0][-1], settings, WORKERS)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_reference(histories[0][-1], {**settings, "exchange": "all_gather"}, WORKERS)


def eventful_run(ranks_per_worker, **options):
    """A worker sits a step out, and a parameter is thawed, which moves the cuts between a worker's ranks."""
    job = Job(ranks_per_worker, **TWO_HOPS, **options)
    job.params[6].requires_grad_(False)
    with recorded_warnings() as messages:
        job.run(2)
        job.backward()
        if job.topology.worker == 1:
            job.params[-1].grad.view(-1)[-1] = math.nan
        job.optimizer.step()
        job.params[6].requires_grad_(True)
        job.run(3)
    assert [message for message in messages if "is not finite at step 2" in message]
    return job.finish()


@pytest.mark.parametrize("options", [{}, slow({"overlap": True}), slow({"update": "local_muon"})], ids=str)
def test_ranks_a_worker_do_not_change_the_result(ranks, options):
    weights = ranks(4).run(eventful_run, 2, gain=1, transform="identity", **options)
    assert identical(*weights)
    torch.testing.assert_close(weights[0], ranks(2).run(eventful_run, 1, gain=1, transform="identity", **options)[0])


def idle_parameter():
    job = Job(1, **TWO_HOPS)
    before = job.run(3)
    kept = through_a_file(job.engine._space.reducer.state_dict())["errors"][6]
    job.backward()
    job.params[6].grad = None
    job.optimizer.step()
    assert torch.equal(job.params[6], before[6])
    assert all(run.any() for run in kept.values())
    assert identical(list(kept.values()), list(job.engine._space.reducer.state_dict()["errors"][6].values()))


def test_a_parameter_with_no_gradient_keeps_its_weights_and_its_owners_errors(ranks):
    ranks(2).run(idle_parameter)


def fail_in_the_second_hop():
    job = Job(1, **TWO_HOPS)
    weights, errors = job.run(2), through_a_file(job.engine._space.reducer.state_dict())
    first_hop = [dist.irecv]
    with (
        mock.patch.object(dist, "irecv", lambda *args: (first_hop.pop() if first_hop else broken)(*args)),
        pytest.raises(RuntimeError, match="Connection reset"),
    ):
        job.run(1)
    torch.testing.assert_close(job.engine._space.reducer.state_dict(), errors, atol=0, rtol=0)
    assert identical(snapshot(job.params), weights)


def broken(*_):
    raise RuntimeError("Connection reset by peer")


def test_a_failed_exchange_changes_no_weight_and_no_error(ranks):
    ranks(2).run(fail_in_the_second_hop)


def with_collectives_in_between(overlap_is_slow):
    """The plain optimizer shares the default group with the script, whose collectives overtake the second hop."""
    weight = torch.zeros(40, 40, requires_grad=True)
    optimizer = DeMo([weight], lr=0.1, overlap=True, chunk=8, topk=2, **TWO_HOPS)
    for step in range(6):
        weight.grad = noise(40, 40, seed=10 * step + rank())
        time.sleep(0.02 * (overlap_is_slow and rank() == step % 3))
        optimizer.step()
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 3
    engine_of(optimizer).finish()
    return [weight.detach()]


def test_a_scripts_collectives_may_overtake_an_exchange(ranks):
    assert identical(
        *ranks(3).run(with_collectives_in_between, True), *ranks(3).run(with_collectives_in_between, False)
    )


def start(cls, weights, **options):
    weight = torch.nn.Parameter(weights.clone())
    optimizer = cls([weight], lr=0.1, weight_decay=0)
    take_over(optimizer, DeMoOptions(chunk=8, value_bits=32, **options), topology_of(1))
    return weight, optimizer


def train_and_save(cls):
    weight, optimizer = start(cls, noise(24, 16, seed=0), topk=2, **TWO_HOPS)
    for step in range(6):
        weight.grad = noise(24, 16, seed=10 * step + rank())
        optimizer.step()
    return through_a_file((weight.detach(), optimizer.state_dict()))


def resume_and_send_everything(cls, weights, state_dict, exchange):
    weight, optimizer = start(cls, weights, topk=64, exchange=exchange)
    with recorded_warnings():
        optimizer.load_state_dict(state_dict)
    weight.grad = torch.zeros_like(weight)
    optimizer.state[weight].get("exp_avg", weight.grad).zero_()
    optimizer.step()
    return weight.detach()


@pytest.mark.each_value_once
@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize(
    ("workers", "exchange"), [(WORKERS, "two_hops"), (3, "two_hops"), (2, "auto"), (WORKERS, "all_gather")]
)
def test_the_owners_errors_reach_the_weights_after_any_resume(ranks, cls, workers, exchange):
    (weights, state_dict), *_ = saves = ranks(WORKERS).run(train_and_save, cls)
    entry = checkpoint.merge(state["demo"] for _, state in saves)
    unsent = torch.zeros(6, 8, 8)
    for first, run in entry["reducer"]["errors"][0].items():
        unsent[first::WORKERS] = run
    assert unsent.abs().max() > 0.01
    unsent += sum(worker[0]["tiles"][0]["momentum"] for worker in entry["workers"].values()) / WORKERS
    expected = weights - unsent.view(3, 2, 8, 8).transpose(1, 2).reshape(24, 16)
    for ours in ranks(workers).run(resume_and_send_everything, cls, weights, {**state_dict, "demo": entry}, exchange):
        torch.testing.assert_close(ours, expected)


class Momentum(Run):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


@pytest.mark.parametrize(
    ("cls", "front", "method", "options"),
    [
        slow((Run, "trainer", "demo", {})),
        (Momentum, "fabric", "demo", {"overlap": True, "rank_files": True}),
        slow((Run, "fabric", "demo", {"overlap": True})),
        pytest.param(Run, "accelerate", "demo", {"shard": True, "update": "local_muon"}, marks=needs_fsdp2),
        (Run, "accelerate", "mtdao", {"wire": "compressed", "overlap": True, "sync_every": 5}),
    ],
)
def test_a_job_on_nodes_resumes_exactly(ranks, tmp_path, cls, front, method, options):
    arguments = {"options": {**options, **TWO_HOPS}, "path": tmp_path / "saved", "norm": True}
    whole = ranks(4).run(on_nodes, cls(front, method, save_after=(5,), **arguments))
    resumed = ranks(4).run(on_nodes, cls(front, method, resume_after=5, **arguments))
    for expected, result in zip(whole, resumed, strict=True):
        assert result["losses"] == expected["losses"][5:]
        assert identical(result["final"], expected["final"], whole[0]["final"])


def average(ranks_per_worker):
    weight = torch.zeros(200, 70, requires_grad=True)
    optimizer, topology = torch.optim.SGD([weight], lr=1), topology_of(ranks_per_worker)
    take_over(optimizer, MTDAOOptions(sync_every=1, wire="compressed", topk=8, **TWO_HOPS), topology)
    weight.grad = noise(200, 70, seed=topology.worker)
    optimizer.step()
    return weight.detach(), optimizer.state[weight]["error"], -weight.grad


@pytest.mark.parametrize("ranks_per_worker", [1, 2])
def test_mtdao_keeps_what_an_owner_has_left_out(ranks, ranks_per_worker):
    weights, errors, changes = zip(*ranks(4).run(average, ranks_per_worker), strict=True)
    assert identical(*([each] for each in weights))
    assert weights[0].any()
    torch.testing.assert_close(weights[0] + sum(errors) / 4, sum(changes) / 4)


@pytest.mark.parametrize("method", METHODS)
def test_it_is_refused_where_it_cannot_serve(method):
    with pytest.raises(ValueError, match="Remove exchange"):
        DeMo([torch.ones(1)], update="sign", **TWO_HOPS) if method == "demo" else MTDAOOptions(**TWO_HOPS)
