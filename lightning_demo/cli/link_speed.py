"""The link between workers, as the job's own collectives find it."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from lightning_demo.cli.forecast import PAYLOAD_SHARE
from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.reducers import AllReduce

_PINGS = 9
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 26  # for each rank
_ENOUGH_SECONDS = 0.5


def measure_link(topology: Topology, device: torch.device) -> tuple[float, float]:
    """The bandwidth and the latency with which a forecast would give these collectives' times. Collective."""

    def seconds(collective: Callable[[Tensor], Tensor], nbytes: int, repeats: int) -> float:
        """The slowest rank's median, so that all ranks take the same branch."""
        tensor, times = torch.zeros(nbytes // 4, device=device), []
        for _ in range(repeats):
            began = time.perf_counter()
            collective(tensor).view(-1)[0].item()  # which waits for a GPU
            times.append(time.perf_counter() - began)
        return max(topology.world.all_gather_object(median(times)))

    rounds = topology.workers - 1
    latency = seconds(topology.replicate.all_gather, 4, _PINGS) / rounds
    time_sum, waiting, nbytes = partial(seconds, topology.replicate.sum_), 2 * rounds * latency, _LEAST_BYTES
    while nbytes < _MOST_BYTES and time_sum(nbytes, 1) < _ENOUGH_SECONDS + 4 * waiting:
        nbytes *= 2
    total = time_sum(nbytes, 3)
    bits = 8 * topology.intra_node.size * AllReduce.cost(nbytes, topology.workers).sent_bytes
    return bits / PAYLOAD_SHARE / max(total - waiting, total / 2), latency
