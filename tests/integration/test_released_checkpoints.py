"""Checkpoints that a release wrote must open whole in every later one. The files in data/v1 are never regenerated.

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

FOLDER = DATA / "v1"
_MTDAO = {"gain": 2, "momentum_warmup": 0.1, "period_warmup": 0, "omegas": 0.9}  # whatever the defaults become
# The front end, the method, the options, and the ranks in each of two nodes.
SAVED = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_nodes_overlap.ckpt": ("fabric", "demo", {"rank_files": True, "overlap": True}, 2),
    "mtdao.ckpt": ("trainer", "mtdao", {**_MTDAO, "wire": "compressed", "outer": "nesterov"}, 1),
    "mtdao_overlap": ("accelerate", "mtdao", {**_MTDAO, "overlap": True, "sync_every": 5}, 1),
    "demo_shards": ("accelerate", "demo", {"shard": True}, 2),
}


class Small(Run):
    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(20, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 20))


def carry_on(name, **arguments):
    front, method, options, per_node = SAVED[name]
    run = Small(front, method, options, steps=7, path=FOLDER / name, **arguments)
    result, warned = warnings_of(lambda: on_nodes(run, per_node))
    return result["final"], warned


@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_fsdp2] * ("shards" in name)) for name in SAVED])
def test_version_1_resumes_as_it_did(ranks, name):
    expected = torch.load(FOLDER / "two_steps_later.pt", weights_only=True)[name]
    for final, warned in ranks(2 * SAVED[name][3]).run(carry_on, name, resume_after=5):
        assert "partial" not in warned
        torch.testing.assert_close(final, expected, atol=1e-5, rtol=1e-4)
