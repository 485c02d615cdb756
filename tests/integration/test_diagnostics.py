"""The figures that ``diagnostics=True`` adds."""

import time

import pytest
import torch
from fronts import Run, on_nodes
from marks import mostly_slow
from ranks import rank

from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0.3}, {"value_bits": 32, "transform": "random"}, {"overlap": True}], ids=str
)
def test_sent_share_is_that_of_the_update(options):
    gradient, weight = torch.randn(128, 64, generator=torch.Generator().manual_seed(0)), torch.zeros(128, 64)
    optimizer = DeMo([weight.requires_grad_()], lr=1, weight_decay=0, update="identity", diagnostics=True, **options)
    weight.grad = gradient
    optimizer.step()
    engine_of(optimizer).finish()
    expected = torch.cosine_similarity(weight.detach().flatten(), gradient.flatten(), dim=0) ** 2
    assert engine_of(optimizer).diagnostics["demo/sent_share"] == pytest.approx(float(expected), rel=0.01)


class Lagging(Run):
    def after_step(self, step):
        time.sleep(0.2 * (rank() == 1))


@pytest.mark.parametrize(("front", "method"), mostly_slow([("trainer", "demo"), ("accelerate", "mtdao")], every=2))
def test_they_reach_the_logs_and_name_the_slowest_rank(ranks, front, method):
    figures = ranks(3).run(on_nodes, Lagging(front, method, {"diagnostics": True}, steps=16), per_node=3)[0]["figures"]
    assert figures["comm/slowest_rank"] == 1
    assert figures["comm/slowest_lag_seconds"] > 0
    assert 0 < figures["demo/sent_share" if method == "demo" else "mtdao/cosine_mean_change"] < 1
    assert "comm/slowest_rank" not in ranks(3).run(on_nodes, Run(front, method), per_node=3)[0]["figures"]
