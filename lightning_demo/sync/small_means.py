"""The workers' mean of a short vector, in one or two round trips, where a ring's grow with the workers.

It travels in bf16 and is added up in fp32. All ranks get the same bits.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_demo.distributed.all_to_all import AllToAll
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic

_MOST_BYTES_IN_ONE_HOP = 1 << 10


def _cost(length: int, workers: int) -> float:
    """The bytes that each rank sends."""
    return 2 * (workers - 1) * (length if _takes_one_hop(length, workers) else 2 * -(-length // workers))


def mean(values: Tensor, topology: Topology, traffic: Traffic, is_sharded: bool = False) -> Tensor:
    """Collective. Unless each has the values of its own shards, a worker's ranks send a part each."""
    node = topology.intra_node
    if is_sharded or node.size == 1:
        return _across_workers(values, topology, traffic)
    own = _in_parts(values, node.size)[node.rank]
    return node.all_gather(_across_workers(own, topology, traffic)).flatten()[: len(values)]


def _in_parts(values: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % count)).view(count, -1)


def _across_workers(values: Tensor, topology: Topology, traffic: Traffic) -> Tensor:
    moved = _cost(len(values), topology.workers) * topology.intra_node.size
    traffic.add(sent_bytes=moved, received_bytes=moved)
    with traffic.timing("wait_seconds", values.device):
        exchange, after_loss = (partial(each, values, topology.workers) for each in (_exchange, _after_loss))
        return topology.replicate.start_exchanges(exchange, values.device, after_loss)()[0]


def _after_loss(values: Tensor, workers: int, rows_of_first: Callable[[Tensor, int], Tensor]) -> tuple[Tensor]:
    return (rows_of_first(values.bfloat16(), workers).float().mean(dim=0).bfloat16().float(),)


def _takes_one_hop(length: int, workers: int) -> bool:
    return workers == 2 or 2 * length * (workers - 1) <= _MOST_BYTES_IN_ONE_HOP


def _exchange(values: Tensor, workers: int, all_to_all: AllToAll) -> tuple[Tensor]:
    def swap(rows: Tensor) -> Tensor:
        data = rows.bfloat16().contiguous().view(torch.uint8)
        sizes = [data.shape[1]] * workers
        return all_to_all(data.flatten(), sizes, sizes).view(torch.bfloat16).view(workers, -1).float()

    if _takes_one_hop(len(values), workers):
        return (swap(values.expand(workers, -1)).mean(dim=0).bfloat16().float(),)
    return (swap(swap(_in_parts(values, workers)).mean(dim=0).expand(workers, -1)).flatten()[: len(values)],)
