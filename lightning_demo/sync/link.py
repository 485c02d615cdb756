"""The link between workers: measuring it, and the time that an exchange takes on it."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.reducers import AllReduce, Cost

_PAYLOAD_SHARE = 0.94  # of an Ethernet link's rate, after TCP's headers and acknowledgements
# BBR sends at this many times the rate that it has seen, which for short messages is one in a round trip.
_PACING_GAIN = 2.89
_BACKWARD_SHARE = 2 / 3  # of a step
_DDP_BUCKET_BYTES = 25 << 20
_LEAST_BYTES, _ENOUGH_SECONDS = 1 << 16, 0.5


class Link(NamedTuple):
    bandwidth: float  # bits a second, each way
    latency: float  # the seconds of a round trip

    def seconds_for(self, cost: Cost) -> float:
        # A round takes a whole round trip, as the receiver first says that it is ready.
        trips = cost.rounds * self.latency
        return trips + max(8 * cost.sent_bytes / (_PAYLOAD_SHARE * self.bandwidth), trips / _PACING_GAIN)

    def ddp_waits(self, gradient_bytes: float, workers: int, step_time: float) -> float:
        """In each step. Every bucket but the last can travel during the backward pass, and follows without a gap."""
        whole, last = (
            AllReduce.cost(size, workers) for size in (gradient_bytes, min(gradient_bytes, _DDP_BUCKET_BYTES))
        )
        return max(self.seconds_for(whole) - _BACKWARD_SHARE * step_time, self.seconds_for(last))


def measure_link(topology: Topology, device: torch.device, most_bytes: int = 1 << 26, repeats: int = 3) -> Link:
    """From all-reduces that grow until one is slow enough, or has ``most_bytes`` on each rank. Collective."""

    def seconds(collective: Callable[[Tensor], Tensor], nbytes: int, repeats: int) -> float:
        """The slowest rank's median, so that all ranks take the same branch."""
        tensor, times = torch.zeros(nbytes // 4, dtype=torch.float32, device=device), []
        for _ in range(repeats):
            began = time.perf_counter()
            collective(tensor).view(-1)[0].item()  # which waits for a GPU
            times.append(time.perf_counter() - began)
        return float(topology.world.all_gather(torch.tensor(median(times), dtype=torch.float64, device="cpu")).max())

    rounds, most_bytes = topology.workers - 1, max(most_bytes, 4)
    latency = seconds(topology.replicate.all_gather, 4, 3 * repeats) / rounds
    time_sum, waiting = partial(seconds, topology.replicate.sum_), 2 * rounds * latency
    nbytes, wanted = min(_LEAST_BYTES, most_bytes), _ENOUGH_SECONDS + 4 * waiting
    while (total := time_sum(nbytes, 1)) < wanted and nbytes < most_bytes:
        nbytes = min(int(nbytes * min(max(wanted / total, 2), 8)), most_bytes)
    total = time_sum(nbytes, repeats) if repeats > 1 else total
    bits = 8 * topology.intra_node.size * AllReduce.cost(nbytes, topology.workers).sent_bytes
    return Link(bits / _PAYLOAD_SHARE / max(total - waiting, total / 2), latency)
