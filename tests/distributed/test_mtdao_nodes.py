"""Four ranks as two workers, against two ranks that are a worker each."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from marks import mostly_slow, needs_fsdp2
from mtdao_runs import LR, STEPS, WEIGHT_DECAY, advance, as_on_a_large_gpu_model, initial_weights
from ranks import collectives, identical, rank, snapshot
from recording import through_a_file
from toys import BATCH, loss_of, network

from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.ops import shards
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import engine_of

PERIODS = {"weights_every": 4, "momenta_every": 3, "second_moment_every": 5, "diagnostics": True}
VARIANTS = [PERIODS, {**PERIODS, "wire": "compressed"}, {**PERIODS, "wire": "bf16", "overlap": True}]


def adamw_on(topology, params, options):
    optimizer = torch.optim.AdamW(params, LR, weight_decay=WEIGHT_DECAY)
    take_over(optimizer, MTDAOOptions.from_keywords(options), topology)
    return optimizer


def train_as_workers_of(ranks_per_worker):
    topology, results = Topology.form(ranks_per_worker), []
    for options in VARIANTS:
        params = initial_weights()
        optimizer = adamw_on(topology, params, options)
        with as_on_a_large_gpu_model():
            with collectives() as names:
                advance(params, optimizer, range(2), topology.worker)
            assert not names
            own = advance(params, optimizer, range(2, STEPS), topology.worker)[-1]
            with optimizer.agreed_weights():
                results.append(
                    (own + snapshot(params), engine_of(optimizer).traffic.take(), engine_of(optimizer).diagnostics)
                )
    return results


def test_a_node_is_one_worker_and_sends_no_more(ranks):
    alone = ranks(2).run(train_as_workers_of, 1)
    for at, results in enumerate(ranks(4).run(train_as_workers_of, 2)):
        for (weights, traffic, diagnostics), expected in zip(results, alone[at // 2], strict=True):
            assert identical(weights, expected[0])
            assert traffic["sent_bytes"] == pytest.approx(expected[1]["sent_bytes"], rel=0.07)  # headers and padding
            assert traffic["ddp_bytes"] == expected[1]["ddp_bytes"]
            assert traffic["node_bytes"] > expected[1]["node_bytes"] == 0
            assert diagnostics == pytest.approx(expected[2])


def model_on(topology):
    """Its last layer has one row, so one rank's shard is empty."""
    model = network().append(torch.nn.Linear(20, 1))
    if topology.intra_node.size > 1:
        from torch.distributed._composable.fsdp import fully_shard
        from torch.distributed.device_mesh import DeviceMesh

        fully_shard(model, mesh=DeviceMesh.from_group(topology.intra_node.group or dist.group.WORLD, "cpu"))
    return model


def fit(model, optimizer, steps):
    topology = engine_of(optimizer).topology
    for step in steps:
        batch = torch.randn(2 * BATCH, 20, generator=torch.Generator().manual_seed(10 * step + topology.worker))
        engine_of(optimizer).restore_local()
        optimizer.zero_grad()
        loss_of(model, batch.chunk(topology.intra_node.size)[topology.intra_node.rank]).backward()
        optimizer.step()
    return whole(model)


def whole(model):
    return snapshot(param.full_tensor() if shards.is_dtensor(param) else param for param in model.parameters())


def train_sharded(ranks_per_worker, options, others=None):
    topology = Topology.form(ranks_per_worker)
    model = model_on(topology)
    optimizer = adamw_on(topology, model.parameters(), options)
    fit(model, optimizer, range(5))
    saved = through_a_file(optimizer.state_dict())  # in mid-period, so it has the worker's own weights
    expected, diagnostics = fit(model, optimizer, range(5, 9)), engine_of(optimizer).diagnostics
    diagnostics.pop("mtdao/mutual_information", None)  # it takes one variance for each shard

    with optimizer.agreed_weights():
        agreed = whole(model)

    def resumed(state_dict):
        model = model_on(topology)
        optimizer = adamw_on(topology, model.parameters(), options)
        optimizer.load_state_dict(state_dict)
        return fit(model, optimizer, range(5, 9))

    assert identical(resumed(saved), expected)
    return {"agreed": agreed, "own": expected, "diagnostics": diagnostics, "resumed": others and resumed(others)}, saved


def merged(state_dicts):
    return {**state_dicts[0], checkpoint.KEY: checkpoint.merge(each[checkpoint.KEY] for each in state_dicts)}


@needs_fsdp2
@pytest.mark.parametrize("more", mostly_slow([{"clip": 0.1}, {"overlap": True, "outer": "nesterov"}], every=2), ids=str)
def test_fsdp_matches_whole_weights_and_their_checkpoints_are_interchangeable(ranks, more):
    options = {**PERIODS, **more}
    _, saved = zip(*ranks(2).run(train_sharded, 1, options), strict=True)
    sharded, saved = zip(*ranks(4).run(train_sharded, 2, options, merged(saved)), strict=True)
    plain, _ = zip(*ranks(2).run(train_sharded, 1, options, merged(saved)), strict=True)
    for at, results in enumerate(sharded):
        torch.testing.assert_close(results, plain[at // 2], atol=1e-3, rtol=0)
        torch.testing.assert_close(results["resumed"], results["own"], atol=1e-3, rtol=0)


def compressed_shards_and_refusals():
    results, saved = train_sharded(2, {"sync_every": 3, "wire": "compressed"})
    topology = Topology.form(2)
    model = model_on(topology)
    with pytest.raises(ValueError, match="belong to different workers"):
        adamw_on(Topology.of_group(), model.parameters(), {})
    with pytest.raises(ValueError, match="whole matrices, but parameter 0 is sharded"):
        adamw_on(topology, model.parameters(), {"base": "muon"})
    first = topology.world.all_gather_object(saved)[0]
    optimizer = adamw_on(topology, model.parameters(), {})
    if rank() == 1:
        with pytest.raises(ValueError, match="lacks row 35 of parameter 0"):
            optimizer.load_state_dict(first)
    return results["own"]


@needs_fsdp2
def test_shards_take_the_compressed_wire_and_must_stay_within_a_worker(ranks):
    assert identical(*ranks(4).run(compressed_shards_and_refusals))
