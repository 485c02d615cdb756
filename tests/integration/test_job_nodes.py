"""Several ranks to a worker, through the front ends."""

from functools import partial

import pytest
import torch
from fronts import FRONTS, METHODS, Run, on_nodes
from marks import mostly_slow
from ranks import identical, rank
from recording import warnings_of
from scenarios import Thawed
from toys import loss_of, own_batches

from lightning_demo.distributed.topology import ranks_per_worker


class WholeNode(Run):
    """One rank with the batches of a node's two."""

    def loss(self, model, batch, step):
        seeds = (torch.Generator().manual_seed(2 * rank() + place) for place in range(2))
        return (
            sum(loss_of(model, torch.randn(own_batches(self.steps).shape, generator=seed)[step]) for seed in seeds) / 2
        )


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("method", METHODS)
def test_a_node_acts_as_one_worker(ranks, front, method):
    results = ranks(4).run(on_nodes, Run(front, method))
    expected = ranks(2).run(on_nodes, WholeNode(front, method), per_node=1)
    assert identical(*(result["final"] for result in results))
    assert identical(results[2]["history"][-1], results[3]["history"][-1])
    torch.testing.assert_close(results[0]["final"], expected[0]["final"])
    figures, alone = results[0]["figures"], expected[0]["figures"]
    assert figures["comm/ddp_bytes"] == alone["comm/ddp_bytes"]
    assert figures["comm/node_bytes"] > figures["comm/sent_bytes"]
    assert "comm/node_bytes" not in alone


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_it_can_be_turned_off(ranks, method):
    apart = ranks(4).run(on_nodes, Run("trainer", method, {"ranks_per_worker": 1}))
    assert identical(apart[0]["final"], ranks(4).run(Run("trainer", method))[0]["final"])


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["trainer", "accelerate"])
@pytest.mark.parametrize("method", METHODS)
def test_resume_on_nodes_and_on_other_ones(ranks, tmp_path, front, method):
    common = {"path": tmp_path / "saved", "norm": True}
    whole = ranks(4).run(on_nodes, Run(front, method, save_after=(5,), **common))
    resumed = ranks(4).run(on_nodes, Run(front, method, resume_after=5, **common))
    assert identical(*(result["final"] for result in (*whole, *resumed)))
    assert identical(*(result["final"] for result in ranks(2).run(Run(front, method, resume_after=5, **common))))


@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_thawed_parameters_are_averaged_in_the_node(ranks, front):
    results = ranks(4).run(on_nodes, Thawed(front, "mtdao"))
    assert identical(results[0]["history"][7], results[1]["history"][7])  # after an averaging
    assert not identical(results[0]["history"][7][:1], results[0]["history"][5][:1])


@pytest.mark.parametrize(
    ("local_ranks", "wanted", "message"),
    [([0, 1, 2], 2, "does not divide the 3 ranks"), ([0, 0, 1, 1, 0, 2], None, "must be consecutive")],
)
def test_topology_is_refused(local_ranks, wanted, message):
    with pytest.raises(ValueError, match=message):
        ranks_per_worker(local_ranks, wanted)


@pytest.mark.each_value_once
@pytest.mark.parametrize("name", ["broadcast_buffers", "forward_sync_buffers"])
@pytest.mark.parametrize("shared", [True, False])
def test_either_name_of_ddps_argument_decides_whether_buffers_are_shared(ranks, name, shared):
    run = Run("trainer", "demo", {name: shared}, steps=4, norm=True, evaluate_every=4)
    results, warned = zip(*ranks(4).run(warnings_of, partial(on_nodes, run)), strict=True)
    first, second, *_ = (result["evaluated"][0] for result in results)
    assert identical(first, second) == shared
    assert not any("broadcast_buffers" in each for each in warned)
