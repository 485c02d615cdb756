"""The collectives of a step, and the count of what they move."""

from functools import cache

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic, ring_all_reduce_bytes
from lightning_demo.optim.demo.plan import Bodies, Plan
from lightning_demo.optim.shards import is_dtensor, local


class Exchange:
    """Packets cross the slow link once, each along its lane. A worker's ranks then show each other what came."""

    def __init__(self, plan: Plan, topology: Topology, traffic: Traffic) -> None:
        self._plan, self._topology, self._traffic = plan, topology, traffic

    def true_across_node(self, flag: Tensor) -> Tensor:
        node = self._topology.intra_node
        if node.size == 1:
            return flag
        self._traffic.add(node_bytes=ring_all_reduce_bytes(4, node.size))
        return node.sum_(flag.to(torch.int32).view(1))[0] == node.size

    def send(self, packet: Tensor, in_background: bool = False) -> Pending:
        """The lane's packets, a row a worker. The result may be called more than once."""
        replicate, timing = self._topology.replicate, self._traffic.timing
        # In a ring all-gather each worker passes on every packet but the last one to reach it.
        moved = (replicate.size - 1) * self._plan.worker_bytes
        self._traffic.add(sent_bytes=moved, received_bytes=moved)
        if not in_background:
            with timing("wait_seconds", packet.device):
                packets = replicate.all_gather(packet)
            return lambda: packets
        pending = replicate.start_all_gather(packet)

        @cache
        def wait() -> Tensor:
            with timing("wait_seconds", packet.device):
                return pending()

        return wait

    def relay(self, packets: Tensor) -> tuple[Tensor, Bodies]:
        """From the lane's packets: every rank's header, in rank order, and the bodies that this rank applies."""
        plan, node, start = self._plan, self._topology.intra_node, self._plan.format.size
        own = packets[:, plan.own_at :]
        if node.size == 1:
            return packets[:, :start], Bodies(packets[:, :0], own)
        with self._traffic.timing("wait_seconds", packets.device):
            lanes = node.all_gather(packets[:, : plan.own_at].contiguous())
        self._traffic.add(node_bytes=(node.size - 1) * lanes[0].numel())
        shares = [replicate[:, start : start + size] for replicate, size in zip(lanes, plan.shares.sizes, strict=True)]
        return lanes[:, :, :start].transpose(0, 1).flatten(0, 1), Bodies(torch.cat(shares, dim=1), own)

    def hand_out_matrices(self) -> None:
        node = self._topology.intra_node
        for place, slots in enumerate(self._plan.matrices):
            with self._traffic.timing("wait_seconds", self._plan.device):
                node.broadcast([slot.param for slot in slots], source=place)
            if place == node.rank:
                self._traffic.add(node_bytes=(node.size - 1) * sum(slot.param.nbytes for slot in slots))

    def copy_from_first(self, param: Tensor) -> None:
        with self._traffic.timing("wait_seconds", self._plan.device):
            copy_from_first(param, self._topology)
        if self._topology.workers > 1:
            nbytes = (param if self._topology.intra_node.size > 1 else local(param)).numel() * param.element_size()
            self._traffic.add(sent_bytes=nbytes, received_bytes=nbytes)


def copy_from_first(param: Tensor, topology: Topology) -> None:
    """Give every rank rank 0's parameter, or the first worker's shard."""
    (topology.replicate if is_dtensor(param) else topology.world).broadcast([local(param)])
