"""MT-DAO's worker sits a step out even if, as on a GPU, the host learns too late that its gradient is not finite."""

from unittest import mock

import pytest
import torch
from ranks import identical, rank, snapshot
from toys import noise

from lightning_demo.job.takeover import take_over
from lightning_demo.methods.mtdao import worker
from lightning_demo.options import MTDAOOptions
from lightning_demo.sync.engine import engine_of


def train(masking_devices):
    """Rank 1's third gradient is not finite, and the workers then average."""
    params = [torch.nn.Parameter(noise(*shape, seed=0)) for shape in ((8, 6), (5,))]
    optimizer, history = torch.optim.RMSprop(params, lr=0.1, momentum=0.9, weight_decay=0.1), []
    take_over(optimizer, MTDAOOptions(sync_every=3, clip=1.0))
    with mock.patch.object(worker, "MASKING_DEVICES", masking_devices):
        for step in range(3):
            engine_of(optimizer).restore_local()
            for param in params:
                param.grad = noise(*param.shape, seed=10 * step + rank() + 1)
            if (step, rank()) == (2, 1):
                params[1].grad[0] = torch.nan
            optimizer.step()
            history += snapshot(params)
    assert all(each.isfinite().all() for entry in optimizer.state.values() for each in entry.values())
    return history, int(optimizer.state[params[0]]["step"])


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_the_weights_are_those_that_the_host_would_have_kept(ranks):
    (expected, hidden), (actual, masked) = (zip(*ranks(2).run(train, each), strict=True) for each in ((), ("cpu",)))
    assert (hidden, masked) == ((3, 2), (3, 3))
    assert all(map(identical, actual, expected))
