"""Several workers in one process, on the product's own optimizers. Only the transport is replaced.

Each worker has a thread, and its collectives pass through memory::

    with Workers(4) as workers:
        workers.run(lambda rank: take_over(optimizers[rank], DeMoOptions(), workers.topologies[rank]))
        for batches in loader:
            for model, batch in zip(models, batches):
                model(batch).backward()
            workers.run(lambda rank: optimizers[rank].step())
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from typing_extensions import Self, override

from lightning_demo.distributed.all_to_all import Exchanges
from lightning_demo.distributed.communicator import Communicator, Pending
from lightning_demo.distributed.topology import Topology

_Result = TypeVar("_Result")
_Combine = Callable[[list[Any]], Any]


class Workers:
    """``size`` workers of one rank each. ``topologies[rank]`` connects a worker to the others.

    Only one thread runs at a time, until it returns or has to wait for a collective. The workers therefore use one
    core, and do not contend for the interpreter's lock.
    """

    def __init__(self, size: int) -> None:
        self._network = _Network(size)
        self._threads = [ThreadPoolExecutor(1, f"worker{rank}") for rank in range(size)]
        communicators = [_MemoryCommunicator(self._network, rank) for rank in range(size)]
        self.topologies = [Topology(world, Communicator.alone(), world) for world in communicators]

    def run(self, function: Callable[[int], _Result]) -> list[_Result]:
        """Call ``function(rank)`` on every worker, and return the results or raise the first error."""
        network, errors = self._network, []

        def call(rank: int) -> _Result:
            with network.turn:
                try:
                    return function(rank)
                except BaseException as error:
                    errors.append(error)
                    raise
                finally:
                    network.returned.add(rank)
                    if network.is_awaited_from(rank):
                        network.turn.notify_all()

        network.returned.clear()
        futures = [thread.submit(call, rank) for rank, thread in enumerate(self._threads)]
        wait(futures)
        if errors:
            raise errors[0]
        return [future.result() for future in futures]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.shutdown()


@dataclass
class _Collective:
    signature: str  # the operation, shape and dtype, on which all ranks must agree
    tensors: dict[int, Tensor] = field(default_factory=dict)  # by rank
    result: Tensor | None = None


class _Network:
    """Pairs each rank's n-th collective with the n-th of every other rank, as a process group does."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.turn = threading.Condition()  # held by the one worker that is running
        self.returned: set[int] = set()  # the ranks that are done with the current Workers.run()
        self._started = [0] * size
        self._incomplete: dict[int, _Collective] = {}

    def is_awaited_from(self, rank: int) -> bool:
        return any(rank not in collective.tensors for collective in self._incomplete.values())

    def start(self, rank: int, name: str, tensor: Any, combine: _Combine) -> Callable[[], Any]:
        """Add a rank's tensor to its next collective. All ranks share the result, so copy it before writing to it."""
        number = self._started[rank]
        signature = f"{name} of {list(tensor.shape)} {tensor.dtype}" if isinstance(tensor, Tensor) else name
        self._started[rank] += 1
        collective = self._incomplete.setdefault(number, _Collective(signature))
        if signature != collective.signature:
            raise RuntimeError(f"Rank {rank} started {signature}, but another rank started {collective.signature}.")
        collective.tensors[rank] = tensor
        if len(collective.tensors) == self.size:
            collective.result = combine([collective.tensors[each] for each in range(self.size)])
            del self._incomplete[number]
            self.turn.notify_all()

        def result() -> Tensor:
            while collective.result is None:
                absent = self.returned - collective.tensors.keys()
                if absent:
                    raise RuntimeError(f"Rank {rank} waits for {signature}, which rank {min(absent)} never started.")
                self.turn.wait()
            return collective.result

        return result


class _MemoryCommunicator(Communicator):
    def __init__(self, network: _Network, rank: int) -> None:
        super().__init__()
        self._network, self._rank = network, rank

    @property
    @override
    def size(self) -> int:
        return self._network.size

    @property
    @override
    def rank(self) -> int:
        return self._rank

    @override
    def start_all_gather(self, tensor: Tensor) -> Pending:
        stacked = self._network.start(self.rank, "an all-gather", tensor, torch.stack)
        return lambda: stacked().clone()

    @override
    def start_sum_(self, tensor: Tensor) -> Pending:
        total = self._network.start(self.rank, "a sum", tensor, _sum)
        return lambda: tensor.copy_(total())

    @override
    def start_exchanges(
        self, exchanges: Exchanges, device: torch.device, after_loss: object = None
    ) -> Callable[[], tuple[Tensor, ...]]:
        def all_to_all(data: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
            sent = self._network.start(self.rank, "an all-to-all", data.split(list(to_each)), list)
            return torch.cat([parts[self.rank] for parts in sent()])

        results = exchanges(all_to_all)
        return lambda: results

    @override
    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        for tensor in map(Tensor.detach, tensors):
            sent = self._network.start(self.rank, "a broadcast", tensor, lambda parts: parts[source].clone())
            tensor.copy_(sent())


def _sum(parts: list[Tensor]) -> Tensor:
    """Rounded after each term, as in a ring all-reduce."""
    return reduce(Tensor.add_, parts[1:], parts[0].clone())
