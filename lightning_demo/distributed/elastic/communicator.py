"""Our own collectives among the ranks of a generation."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.distributed.all_to_all import Exchanges
from lightning_demo.distributed.communicator import AfterLoss, Communicator, Pending
from lightning_demo.distributed.elastic import collectives
from lightning_demo.distributed.elastic.collectives import Rounds
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.distributed.serialization import bytes_of, dumps, loads, tensor_from
from lightning_demo.distributed.topology import Topology, group_of


class ElasticCommunicator(Communicator):
    """Its size changes only in :meth:`follow`. Until then, another rank's answer stands in for a lost one's."""

    def __init__(self, world: ElasticWorld, channel: str) -> None:
        super().__init__()
        self._world, self._channel = world, channel

    def follow(self, ranks: Sequence[int], own: int) -> None:
        """``own`` is this process's rank or, while it is joining, the one whose state it loads."""
        self.ranks, self._place = list(ranks), (list(ranks).index(own), len(ranks))

    @property
    @override
    def global_ranks(self) -> list[int]:
        return list(self.ranks) if self.size > 1 else []

    @override
    def start_all_gather(self, tensor: Tensor) -> Pending:
        wait = self._start(partial(collectives.all_gather, tensor.detach().cpu()))
        return lambda: torch.stack(wait()).view(-1, *tensor.shape).to(tensor.device)

    @override
    def start_sum_(self, tensor: Tensor) -> Pending:
        wait = self._start(partial(collectives.all_reduce, tensor.detach().cpu(), torch.add))
        return lambda: tensor.copy_(wait().view(tensor.shape))

    @override
    def start_exchanges(
        self, exchanges: Exchanges, device: torch.device, after_loss: AfterLoss = lambda _: ()
    ) -> Callable[[], tuple[Tensor, ...]]:
        # A new thread would start on the first GPU's default stream.
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def run(rounds: Rounds) -> tuple[Tensor, ...]:
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                if len(rounds.live) < len(rounds.ranks):
                    return after_loss(partial(_rows_of_first, rounds))
                return exchanges(partial(_all_to_all, rounds))

        return self._start(run)

    @override
    def all_gather_object(self, item: Any) -> list[Any]:
        def run(rounds: Rounds) -> list[Any]:
            items = collectives.gather_items(item, rounds)
            return [items[rounds.stand_in(rank)] for rank in rounds.ranks]

        return [item] if self.size == 1 else self._start(run)()

    @override
    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        for tensor in map(Tensor.detach, tensors if self.size > 1 else ()):
            received = self._start(partial(collectives.broadcast, tensor.cpu(), self.ranks[source]))()
            if not _is_same_memory(received, tensor):
                tensor.copy_(received.view(tensor.shape))

    @override
    def gather_state(self, state: Any) -> list[Any]:
        if self.size == 1:
            return [state]
        own = tensor_from(bytearray(dumps(state)))
        parts = self._start(partial(collectives.gather, own, self.ranks[0]))()
        return [loads(bytes_of(part)) for part in parts]

    @override
    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def _start(self, function: Callable[[Rounds], Any]) -> Callable[[], Any]:
        wait = self._world.start(self._channel, self.ranks, function)
        return lambda: wait().result


def topology_of(world: ElasticWorld) -> Topology:
    """Collective."""
    size, place = world.worker_size, world.place.rank % world.worker_size
    node = Communicator(group_of(size, 1, world.options.timeout)) if size > 1 else Communicator.alone()
    topology = Topology(ElasticCommunicator(world, "all"), node, ElasticCommunicator(world, f"place {place}"))
    follow(topology, world.ranks, world.place.rank)
    topology.supervise(world.watchdog)
    return topology


def follow(topology: Topology, ranks: Sequence[int], own: int) -> None:
    """Number these ranks' workers from 0. Local."""
    node = topology.intra_node
    cast(ElasticCommunicator, topology.world).follow(ranks, own)
    cast(ElasticCommunicator, topology.replicate).follow(ranks[node.rank :: node.size], own)


def _is_same_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.data_ptr() == second.data_ptr()


def _all_to_all(rounds: Rounds, data: Tensor, to_each: Sequence[int], _: Sequence[int]) -> Tensor:
    parts = dict(zip(rounds.ranks, map(bytes_of, data.cpu().split(list(to_each))), strict=True))
    return torch.cat([tensor_from(each) for each in rounds.all_to_all(parts).values()]).to(data.device)


def _rows_of_first(rounds: Rounds, row: Tensor, count: int) -> Tensor:
    senders = [rounds.live[number % len(rounds.live)] for number in range(count)]
    received = rounds.all_gather(bytes_of(row) if rounds.own in senders else b"")
    return torch.stack([tensor_from(received[rank], row.dtype) for rank in senders]).to(row.device)
