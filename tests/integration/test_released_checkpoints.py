"""Checkpoints that a release wrote must open whole in every later one. The files in data/ are never regenerated.

Each was saved after step 5 of the run below. Beside it is what that run went on to do.
"""

import pytest
import torch
import torch.distributed.fsdp
from commands import DATA
from fronts import Run, on_nodes
from marks import needs_fsdp2
from recording import warnings_of
from torch import nn
from toys import loss_of, noise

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


def cases(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[needs_fsdp2] * ("shards" in name)) for name in names]
    )


def held_out_loss(weights):
    model = Small("", "").model()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return loss_of(model.train(), noise(4096, 20, seed=9)).item()


@cases(SAVED[1])
def test_format_1_resumes(ranks, name):
    """MT-DAO goes on as it did. DeMo's rule for Adam has changed since, so it takes other steps to the same loss."""
    expected = torch.load(DATA / "v1" / "two_steps_later.pt", weights_only=True)[name]
    for final, warned in ranks(2 * SAVED[1][name][3]).run(carry_on, 1, name, resume_after=5):
        assert "partial" not in warned
        assert held_out_loss(final) == pytest.approx(held_out_loss(expected), rel=0.02)
        if name.startswith("mtdao"):
            torch.testing.assert_close(final, expected, atol=1e-5, rtol=1e-4)


@cases(SAVED[2])
def test_format_2_resumes_as_it_did(ranks, name):
    expected = torch.load(DATA / "v2" / "two_steps_later.pt", weights_only=True)[name]
    for final, warned in ranks(2 * SAVED[2][name][3]).run(carry_on, 2, name, resume_after=5):
        assert "partial" not in warned
        torch.testing.assert_close(final, expected, atol=1e-5, rtol=1e-4)
