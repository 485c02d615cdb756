"""DeMo across nodes, on parameters that FSDP2 shards within each."""

import copy
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from conformance import LR, WEIGHT_DECAY
from marks import mostly_slow, needs_fsdp2
from node_jobs import SETTINGS, topology_of
from ranks import identical, rank, snapshot
from recording import recorded_warnings, through_a_file
from reference_demo import Reference
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from toys import noise

from lightning_demo.job.takeover import take_over
from lightning_demo.ops.shards import first_row, local
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import engine_of

pytestmark = needs_fsdp2


@cache
def mesh_of(shards):
    return init_device_mesh("cpu", (dist.get_world_size() // shards, shards), mesh_dim_names=("replicate", "shard"))


def network():
    """Its rows do not divide evenly, and the last layer leaves a rank with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 37), nn.Tanh(), nn.Linear(37, 3), nn.Tanh(), nn.Linear(3, 1))


class ShardedJob:
    def __init__(self, shards=2, plain=False, whole=True, before_take_over=None, **options):
        self.mesh, self.worker = mesh_of(shards), rank() // shards
        self.model = dist.fsdp.fully_shard(network(), mesh=self.mesh["shard"])
        self.params = [*self.model.parameters(), *[nn.Parameter(noise(30, 9, seed=0))] * whole]
        self.steps, options = 0, {**SETTINGS, **options}
        if plain:
            group = self.mesh["replicate"].get_group()
            self.optimizer = DeMo(self.params, LR, WEIGHT_DECAY, process_group=group, **options)
        else:
            self.optimizer = torch.optim.AdamW(self.params, LR, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY)
            if before_take_over:
                before_take_over(self)
            take_over(self.optimizer, DeMoOptions.from_keywords(options), topology_of(shards))

    def backward(self):
        self.optimizer.zero_grad()
        self.model(noise(5, 20, seed=10 * self.steps + rank())).sub(1).square().mean().backward()
        for param in self.params[6:]:
            param.grad = noise(*param.shape, seed=10 * self.steps + self.worker)
        self.steps += 1

    def run(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return self.weights()

    def weights(self):
        return snapshot(map(local, self.params))


def record(**options):
    job = ShardedJob(**options)
    initial, gradients = job.weights(), []
    sent = []
    for _ in range(3):
        job.backward()
        gradients.append(snapshot(local(param.grad) for param in job.params))
        job.optimizer.step()
        sent.append(engine_of(job.optimizer).traffic.take()["sent_bytes"])  # the first shares no second moments
    for param in job.params[:6]:  # FSDP2 must see what DeMo wrote
        assert torch.equal(param.full_tensor()[first_row(param) :][: len(local(param))], local(param))
    return initial, gradients, job.weights(), sent[0], engine_of(job.optimizer)._space.plan.packet_bytes


@pytest.mark.parametrize(
    "options",
    mostly_slow([{"gain": 1}, {"whole": False, "update": "identity"}, {"plain": True, "gain": 1}], every=2),
    ids=str,
)
def test_matches_the_equations_on_each_shard(ranks, options):
    initial, gradients, final, sent, packets = zip(*ranks(4).run(record, **options), strict=True)
    assert not final[1][4].numel()
    assert sent[0] == (packets[0] if options.get("plain") else packets[0] + packets[1])
    settings, compared = {**SETTINGS, "update": options.get("update", "adam")}, 0
    for place in range(2):
        assert identical(final[place], final[place + 2])
        for index, ours in enumerate(final[place]):
            if ours.numel():
                reference = Reference(initial[place][index], 2, **settings)
                for step in range(3):
                    reference.step([gradients[at][step][index] for at in (place, place + 2)], LR, WEIGHT_DECAY)
                expected, trusted = reference.result()
                torch.testing.assert_close(ours[trusted], expected[trusted].float(), atol=2e-5, rtol=0)
                compared += int(trusted.sum())
    assert compared > 0.6 * sum(weight.numel() for weight in final[0] + final[1])


def save(**options):
    job = ShardedJob(**options)
    job.run(2)
    return through_a_file((job.weights(), job.optimizer.state_dict())), job.run(2)


def resume(files, **options):
    weights, state_dict = files[rank()]
    job = ShardedJob(**options)
    for param, weight in zip(job.params, weights, strict=True):
        local(param).data.copy_(weight)
    job.optimizer.load_state_dict(state_dict)
    job.steps = 2
    return job.run(2)


def merged(files):
    entry = checkpoint.merge([state_dict["demo"] for _, state_dict in files])
    return [(weights, {**state_dict, "demo": entry}) for weights, state_dict in files]


@pytest.mark.parametrize(
    "options", mostly_slow([{}, {"overlap": True}, {"plain": True, "overlap": True}], every=2), ids=str
)
def test_resumes_exactly(ranks, options):
    files, expected = zip(*ranks(4).run(save, **options), strict=True)
    for source in (files, merged(files))[: 1 if options.get("plain") else 2]:
        assert all(map(identical, ranks(4).run(resume, source, **options), expected))


def load_on_four_shards(state_dict):
    with pytest.raises(ValueError, match=r"parameter 0 in 2 shard\(s\), and this run in 4.*Shard the model as it was"):
        ShardedJob(shards=4).optimizer.load_state_dict(state_dict)


def test_the_number_of_nodes_may_change_but_not_of_shards(ranks):
    files = merged([file for file, _ in ranks(4).run(save, overlap=True)])
    ranks(4).run(load_on_four_shards, files[0][1])
    first, second = ranks(2).run(resume, files, overlap=True)
    assert torch.equal(first[-1], second[-1])
    assert not torch.equal(first[0], files[0][0][0])


def spoil_one_shard():
    job = ShardedJob(whole=False)
    with recorded_warnings() as messages:
        job.backward()
        if rank() == 3:
            local(job.params[0].grad)[0, 0] = torch.nan
            local(job.params[1]).data[0] += 1
        job.optimizer.step()
        weights = job.run(1)
    assert ["ranks 2 to 3 is not finite" in messages[0], "differs between ranks 1 and 3" in messages[1]] == [True] * 2
    return weights


def test_nan_and_drift_in_one_shard(ranks):
    weights = ranks(4).run(spoil_one_shard)
    assert all(map(identical, weights[:2], weights[2:]))
    assert all(weight.isfinite().all() for weight in weights[3])


def adopt_sharded_state():
    kept = []

    def one_adamw_step(job):
        job.backward()
        job.optimizer.step()
        kept.append(copy.deepcopy(local(job.optimizer.state[job.params[0]]["exp_avg_sq"])))

    job = ShardedJob(shards=4, before_take_over=one_adamw_step)
    assert torch.equal(job.optimizer.state[job.params[0]]["exp_avg_sq"], kept[0])
    assert not identical(job.weights(), job.run(1))


def test_adams_sharded_state_is_adopted(ranks):
    ranks(4).run(adopt_sharded_state)


def be_refused():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = mesh_of(2)

    def adamw(mesh, *placements):
        return torch.optim.AdamW([nn.Parameter(distribute_tensor(torch.zeros(8, 8), mesh, placements))])

    with pytest.raises(ValueError, match="update='muon' orthogonalises whole matrices, but parameter 0 is sharded"):
        ShardedJob(update="muon")
    for optimizer in (adamw(mesh, Replicate(), Shard(0)), adamw(mesh["shard"], Shard(1))):
        with pytest.raises(
            TypeError, match=r"only \(Shard\(dim=0\),\) is supported. Use FSDP2 with a mesh of one node"
        ):
            take_over(optimizer, DeMoOptions(), topology_of(2))
    with pytest.raises(ValueError, match="belong to different workers"):
        take_over(adamw(mesh["replicate"], Shard(0)), DeMoOptions(), topology_of(2))
    with pytest.raises(ValueError, match=r"but its worker is ranks \[0, 1, 2, 3\]"):
        take_over(adamw(mesh["shard"], Shard(0)), DeMoOptions(), topology_of(4))
    with pytest.raises(ValueError, match="a plain optimizer needs process_group="):
        DeMo(adamw(mesh["shard"], Shard(0)).param_groups[0]["params"])

    optimizer = adamw(mesh["shard"], Shard(0))
    take_over(optimizer, DeMoOptions(), topology_of(2))
    optimizer.param_groups[0]["params"][0].grad = distribute_tensor(torch.ones(8, 8), mesh["shard"], [Replicate()])
    with pytest.raises(ValueError, match="parameter 0 is not sharded like the parameter"):
        optimizer.step()


def test_other_shardings_are_refused_with_the_fix(ranks):
    ranks(4).run(be_refused)
