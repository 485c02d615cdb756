"""A job whose workers have several ranks, fed the gradients of the conformance harness."""

from contextlib import contextmanager
from functools import cache

import torch
from conformance import LR, WEIGHT_DECAY, gradient, initial_weights
from ranks import snapshot
from recording import through_a_file

from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo import packets
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import engine_of

SETTINGS = {"topk": 7, "chunk": 8, "beta": 0.9, "alpha": 1.0, "update": "adam", "transform": "dct", "value_bits": 1}

topology_of = cache(Topology.form)


class Job:
    def __init__(self, ranks_per_worker, weights=None, cls=torch.optim.AdamW, **options):
        self.topology = topology_of(ranks_per_worker)
        self.params = initial_weights() if weights is None else [torch.nn.Parameter(w.clone()) for w in weights]
        self.optimizer = cls(self.params, LR, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY)
        take_over(self.optimizer, DeMoOptions.from_keywords({**SETTINGS, **options}), self.topology)
        self.engine = engine_of(self.optimizer)

    @property
    def outcome(self):
        return driver_of(self.engine).outcome

    def backward(self):
        for index, param in enumerate(self.params):
            grad = gradient(index, param.shape, self.engine.steps, self.topology.worker)
            param.grad = grad if param.requires_grad else None

    def run(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return snapshot(self.params)

    def finish(self):
        self.engine.finish()
        return snapshot(self.params)

    def checkpoint(self):
        return through_a_file({"weights": snapshot(self.params), "optimizer": self.optimizer.state_dict()})


@contextmanager
def reading_headers(late):
    """A GPU's order of work, on a CPU."""
    before, packets.READS_LATE = packets.READS_LATE, ("cpu",) * late
    try:
        yield
    finally:
        packets.READS_LATE = before
