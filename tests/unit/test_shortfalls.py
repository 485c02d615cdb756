"""The warnings for runs that are known to learn worse than under DDP."""

import pytest
import torch
from in_process import Workers
from recording import recorded_warnings
from toys import network

from lightning_demo.options.job import METHODS
from lightning_demo.runtime.takeover import take_over


@pytest.mark.parametrize(
    ("method", "cls", "lr", "workers", "warning"),
    [
        ("demo", "AdamW", 0.003, 8, None),
        ("demo", "AdamW", 0.05, 2, "of a typical weight"),
        ("demo", "AdamW", 0.05, 1, None),
        ("demo", "RMSprop", 0.003, 8, "under Adafactor"),
        ("demo", "SGD", 0.1, 8, "under SGD"),
        ("demo", "SGD", 0.1, 4, None),
    ],
)
def test_rank_0_warns_once(method, cls, lr, workers, warning):
    optimizers = [getattr(torch.optim, cls)(network().parameters(), lr) for _ in range(workers)]
    with Workers(workers) as job, recorded_warnings(UserWarning) as messages:
        job.run(lambda rank: take_over(optimizers[rank], METHODS[method](), job.topologies[rank]))
    assert [warning in message for message in messages] == [True] * bool(warning)
