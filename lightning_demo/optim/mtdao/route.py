"""How one bucket crosses the slow link, and the count of what that costs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator, Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic, ring_all_reduce_bytes


@dataclass(frozen=True)
class Transfer:
    wait: Pending  # for the slow link. It starts no collective, and may be called again
    result: Pending  # collective within the worker


class Route:
    """A worker's ranks each send a share of what they all hold. Shards are shares already."""

    def __init__(self, topology: Topology, traffic: Traffic, is_sharded: bool) -> None:
        self._topology, self._traffic = topology, traffic
        self._sharers = Communicator.alone() if is_sharded or topology.workers == 1 else topology.intra_node

    def new_bucket(self, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Padded so that it divides into shares."""
        bucket = torch.empty(elements + -elements % self._sharers.size, dtype=dtype, device=device)
        bucket[elements:] = 0
        return bucket

    def start_sum(self, bucket: Tensor) -> Transfer:
        """The workers' sum of a :meth:`new_bucket`, which is overwritten."""
        share = bucket.view(self._sharers.size, -1)[self._sharers.rank]
        self._count(share.nbytes, ring_all_reduce_bytes(share.nbytes, self._topology.workers))
        return self._transfer(self._topology.replicate.start_sum_(share), torch.flatten, bucket.device)

    def start_gather(self, packet: Tensor, ends: Sequence[int]) -> Transfer:
        """Every worker's packet, a row each. It may be cut at ``ends``, of which the last is its length."""
        count = self._sharers.size
        cuts = [0, *(ends[bisect_left(ends, len(packet) * (place + 1) / count)] for place in range(count))]
        sizes = [stop - start for start, stop in pairwise(cuts)]
        own = packet.split(sizes)[self._sharers.rank]
        share = torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
        self._count(share.nbytes, (self._topology.workers - 1) * share.nbytes)

        def join(shares: Tensor) -> Tensor:
            return torch.cat([each[:, :size] for each, size in zip(shares, sizes, strict=True)], dim=1)

        return self._transfer(self._topology.replicate.start_all_gather(share), join, packet.device)

    def _transfer(self, pending: Pending, join: Callable[[Tensor], Tensor], device: torch.device) -> Transfer:
        @cache
        def wait() -> Tensor:
            with self._traffic.timing("wait_seconds", device):
                return pending()

        def result() -> Tensor:
            share = wait()
            self._traffic.add(node_bytes=(self._sharers.size - 1) * share.nbytes)
            return join(self._sharers.all_gather(share))

        return Transfer(wait, result)

    def _count(self, payload: int, moved: float) -> None:
        ranks = self._topology.intra_node.size if self._topology.workers > 1 else 1
        self._traffic.add(packet_bytes=ranks * payload, sent_bytes=ranks * moved, received_bytes=ranks * moved)
