"""What a step of DeMo allocates besides its state, by torch's own count."""

from functools import partial

import pytest
from models import with_gradients
from scale import scratch_bytes
from step_time import demo

from lightning_demo.compression import layout

SIDE = 512


def peak(workers, matrices):
    params = with_gradients([(SIDE, SIDE)] * matrices)

    def train():
        optimizer = demo(workers, topk=64)(params)
        for _ in range(3):  # the second moments are shared in the second
            optimizer.step()

    return scratch_bytes(train, "cpu")


@pytest.mark.parametrize(("workers", "copies"), [(2, 3), (6, 3 + 1 / 6)])
def test_only_the_state_and_the_packets_grow_with_the_model(monkeypatch, workers, copies):
    """Adam's moments and the buffer are a copy of the weights each. So are all the owners' errors."""
    monkeypatch.setattr(layout, "CPU_SLAB", SIDE**2 // 2)
    small, large = map(partial(peak, workers), (3, 6))
    weights = 3 * SIDE**2 * 4
    packets = 16 * weights * 74 / (4 * 4096)  # a fifteenth of the weights, and so less than an owner's tiles
    assert large - small == pytest.approx(copies * weights, abs=packets)
