"""The link between workers: measuring it, and the time that an exchange takes on it."""

import time
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.distributed.all_to_all import AllToAll
from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.reducers import AllReduce, Cost

_PAYLOAD_SHARE = 0.94  # of an Ethernet link's rate, after TCP's headers and acknowledgements
# BBR sends at this many times the rate that it has seen, which for short messages is one in a round trip.
_PACING_GAIN = 2.89
_BACKWARD_SHARE = 2 / 3  # of a step
_DDP_BUCKET_BYTES = 25 << 20
_FSDP_BLOCKS = 32  # as in a transformer of 7B parameters

_FIRST_PROBE_BYTES, MOST_PROBE_BYTES = 1 << 14, 1 << 24  # for each rank
_SAMPLES = 3
# A probe is long enough once it takes this many seconds and round trips. Under the second pair, its result is rough.
_ENOUGH, _TOO_SHORT = (0.2, 6), (0.01, 2)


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

    def fsdp_waits(self, weight_bytes: float, workers: int, step_time: float) -> float:
        """In each step. Each block is gathered twice and reduced once, and all but the ends can travel meanwhile."""
        block = Cost((workers - 1) / workers * weight_bytes / _FSDP_BLOCKS, workers - 1)
        ends = max(2 * self.seconds_for(block), self.ddp_waits(weight_bytes, workers, inf))
        return max(3 * _FSDP_BLOCKS * self.seconds_for(block) - step_time, ends)


class Measurement(NamedTuple):
    link: Link
    is_rough: bool  # the largest probe that was allowed was short beside the round trip or the host's jitter


class _Message(NamedTuple):
    sender: int
    receiver: int
    nbytes: int


def measure_link(
    topology: Topology, device: torch.device, most_bytes: int = MOST_PROBE_BYTES, path: Sequence[int] | None = None
) -> Measurement:
    """The slowest hop of a ``path`` of workers, by default all of them in order, in its slower direction. Collective.

    It times plain transfers, as the bytes that a collective puts on a link depend on the backend's algorithm. They go
    one way at a time, or each direction's acknowledgements would queue behind the other's data.
    """
    path = range(topology.workers) if path is None else path
    forward = list(zip(path, path[1:], strict=False))
    backward = [(receiver, sender) for sender, receiver in forward]

    def there_and_back(hops: list[tuple[int, int]], nbytes: int) -> float:
        data = [_Message(sender, receiver, nbytes) for sender, receiver in hops]
        return _seconds(topology, device, data, [_Message(receiver, sender, 1) for sender, receiver in hops])

    latency = _seconds(topology, device, [_Message(*hop, 1) for hop in forward + backward])
    empty = there_and_back(forward, 1)
    enough, too_short = (seconds + trips * latency for seconds, trips in (_ENOUGH, _TOO_SHORT))

    nbytes = max(min(_FIRST_PROBE_BYTES, most_bytes), 1)
    while True:
        # Where the probe is lost in the jitter, the difference can be zero or less.
        seconds = max(there_and_back(forward, nbytes) - empty, empty / 100)
        if seconds >= enough or nbytes >= most_bytes:
            break
        nbytes = min(int(nbytes * min(max(1.25 * enough / seconds, 2), 16)), most_bytes)
    seconds = max(seconds, there_and_back(backward, nbytes) - empty)
    bits = 8 * nbytes * topology.intra_node.size
    return Measurement(Link(bits / _PAYLOAD_SHARE / seconds, latency), is_rough=seconds < too_short)


def _seconds(topology: Topology, device: torch.device, *rounds: Sequence[_Message]) -> float:
    """The slowest rank's best time, as a busy host only ever adds to it. All ranks get the same number."""
    sizes = [_sizes(messages, topology) for messages in rounds]
    zeros = torch.zeros(max(sum(to_each) for to_each, _ in sizes), dtype=torch.uint8, device=device)

    def exchanges(all_to_all: AllToAll) -> tuple[Tensor, ...]:
        return tuple(all_to_all(zeros[: sum(to_each)], to_each, from_each) for to_each, from_each in sizes)

    times = []
    for _ in range(1 + _SAMPLES):
        began = time.perf_counter()
        topology.replicate.start_exchanges(exchanges, device)()
        # A worker's ranks share the link, so they finish together. Reading the result waits for a GPU.
        topology.intra_node.sum_(torch.zeros(1, dtype=torch.float32, device=device)).item()
        times.append(time.perf_counter() - began)
    # The first connects, opens TCP's window and uses up the burst that a rate limiter allows.
    best = torch.tensor(min(times[1:]), dtype=torch.float64, device="cpu")
    return float(topology.world.all_gather(best).max())


def _sizes(messages: Sequence[_Message], topology: Topology) -> tuple[list[int], list[int]]:
    """What this rank sends to each worker, and what it receives from each."""
    to_each, from_each = [0] * topology.workers, [0] * topology.workers
    for sender, receiver, nbytes in messages:
        if sender == topology.worker:
            to_each[receiver] = nbytes
        if receiver == topology.worker:
            from_each[sender] = nbytes
    return to_each, from_each
