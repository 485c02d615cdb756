"""Checkpoints that a release wrote must open whole in every later one. The files in data/ are never regenerated.

Each was saved after step 5 of the run below. Beside it is what that run went on to do.
"""

import pytest
import torch
import torch.distributed.fsdp
from commands import DATA
from fronts import Run, on_nodes
from marks import needs_fsdp2
from node_jobs import topology_of
from recording import warnings_of
from torch import nn
from toys import adamw, loss_of, noise

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.moments import to_tiles
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

_MTDAO = {"gain": 2, "momentum_warmup": 0.1, "period_warmup": 0, "omegas": 0.9}  # whatever the defaults become
# The front end, the method, the options, and the ranks in each of two nodes, by format.
SAVED = {}
SAVED[1] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_nodes_overlap.ckpt": ("fabric", "demo", {"rank_files": True, "overlap": True}, 2),
    "mtdao.ckpt": ("trainer", "mtdao", {**_MTDAO, "wire": "compressed", "outer": "nesterov"}, 1),
    "mtdao_overlap": ("accelerate", "mtdao", {**_MTDAO, "overlap": True, "sync_every": 5}, 1),
    "demo_shards": ("accelerate", "demo", {"shard": True}, 2),
}
SAVED[2] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_own_nodes_overlap.ckpt": ("fabric", "demo", {"rank_files": True, "overlap": True}, 2),
    "demo_own_shards": ("accelerate", "demo", {"shard": True}, 2),
    "demo_two_hops.ckpt": ("trainer", "demo", {"exchange": "two_hops", "update": "local_muon", "overlap": True}, 2),
    "mtdao_own.ckpt": ("trainer", "mtdao", {"gain": 2}, 1),
}
SAVED[3] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_own_nodes_overlap.ckpt": ("fabric", "demo", {"overlap": True}, 2),
    "demo_shards": ("accelerate", "demo", {"shard": True, "exchange": "two_hops"}, 2),
    "mtdao_measured.ckpt": ("trainer", "mtdao", {"sync_every": None}, 1),
}


class Small(Run):
    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(20, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 20))

    def optimizer(self, model):
        is_own = "own" in self.path.name
        return torch.optim.NAdam(model.parameters(), lr=0.01) if is_own else super().optimizer(model)


def carry_on(version, name, **arguments):
    front, method, options, per_node = SAVED[version][name]
    run = Small(front, method, options, steps=7, path=DATA / f"v{version}" / name, **arguments)
    result, warned = warnings_of(lambda: on_nodes(run, per_node))
    return result["final"], warned


def held_out_loss(weights):
    model = Small("", "").model()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return loss_of(model.train(), noise(4096, 20, seed=9)).item()


@pytest.mark.parametrize(
    ("version", "name"),
    [pytest.param(v, name, marks=[needs_fsdp2] * ("shards" in name)) for v in SAVED for name in SAVED[v]],
)
def test_it_resumes(ranks, version, name):
    """Before format 3, DeMo had other rules, so such a run now takes other steps to the same loss."""
    expected = torch.load(DATA / f"v{version}" / "two_steps_later.pt", weights_only=True)[name]
    for final, warned in ranks(2 * SAVED[version][name][3]).run(carry_on, version, name, resume_after=5):
        assert "partial" not in warned
        assert (0.98 if version == 1 else 0.95) < held_out_loss(final) / held_out_loss(expected) < 1.02
        if name.startswith("mtdao") or version > 2:
            torch.testing.assert_close(final, expected, atol=1e-5, rtol=1e-4)


def loaded_state(name, ranks_per_worker, **options):
    """The file's entry, and this rank's state once its worker's ranks have put theirs together."""
    saved = torch.load(DATA / "v2" / name, weights_only=True)["optimizer_states"][0]
    optimizer = adamw(Small("", "").model().parameters())
    take_over(optimizer, DeMoOptions(**options), topology_of(ranks_per_worker))
    optimizer.load_state_dict(saved)
    engine_of(optimizer).connect()
    engine_of(optimizer)._flat_state()
    return saved["demo"], [optimizer.state[param] for param in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(("name", "moment"), [("demo.ckpt", "second_moment"), ("demo_two_hops.ckpt", "moment")])
def test_format_2_opens_with_every_buffer_and_moment(ranks, name, moment):
    _, _, options, each = SAVED[2][name]
    for rank, (saved, state) in enumerate(ranks(2 * each).run(loaded_state, name, each, **options)):
        for index, entry in enumerate(state):
            old = saved["workers"][rank // each][index]
            whole = {
                key: torch.cat([old["tiles"][at][key] for at in sorted(old["tiles"])]) for key in ("momentum", moment)
            }
            held = whole["momentum"][slice(*entry["cuts"][rank % each :][:2])] if each > 1 else whole["momentum"]
            assert entry["step"] == old["step"]
            assert torch.equal(entry.get("momentum", held[:0]), held)
            assert torch.equal(to_tiles(entry.get("exp_avg_sq", entry.get("exp_avg")), 64), whole[moment])
