"""How the workers' payloads cross the slow link, and what that costs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic


class Cost(NamedTuple):
    sent_bytes: float  # by each worker, which receives as many
    rounds: int  # messages that each wait for the one before


class PendingExchange(NamedTuple):
    payload: Tensor
    shared: int
    received: Pending  # waits for the slow link. It starts no collective, and may be called again
    headers: Pending  # after that, a row for each worker that starts as its payload does


class Reduced(NamedTuple):
    own: Tensor  # the result for this rank's payload
    shares: Tensor  # the result for the shared part of the payload, from each rank of this worker
    workers: Sequence[int]  # who contributed
    headers: Tensor  # as each rank of this worker has received them


class Reducer(ABC):
    """Each rank exchanges its payload within its ``replicate`` group, and passes the result on within its worker."""

    terms = slice(None)  # where the result has rows: those whose mean stands for the mean of the payloads

    def __init__(self, topology: Topology, traffic: Traffic) -> None:
        self._topology, self._traffic = topology, traffic

    @property
    def sent_row(self) -> int:
        """The row that is this worker's own payload."""
        return self._topology.worker

    @staticmethod
    @abstractmethod
    def cost(nbytes: float, workers: int, header: float = 0) -> Cost:
        """Of one exchange in which each worker's payload has ``nbytes``, of which every worker needs ``header``."""

    @abstractmethod
    def _start(self, payload: Tensor) -> tuple[Pending, Pending | None]:
        """The result, and the headers if they are not in its rows."""

    def _header_bytes(self, payload: Tensor) -> int:
        return 0

    def start(self, payload: Tensor, worker_bytes: int, shared: int = 0) -> PendingExchange:
        """``worker_bytes`` counts all of this worker's payloads. All its ranks need the first ``shared`` elements."""
        moved = self.cost(worker_bytes, self._topology.workers, self._header_bytes(payload)).sent_bytes
        self._traffic.add(sent_bytes=moved, received_bytes=moved)
        pending, headers = self._start(payload)

        @cache
        def received() -> Tensor:
            with self._traffic.timing("wait_seconds", payload.device):
                return pending()

        return PendingExchange(payload, shared, received, headers or received)

    def wait(self, exchange: PendingExchange) -> Reduced:
        """Collective within the worker."""
        own, node, workers = exchange.received(), self._topology.intra_node, range(self._topology.workers)
        share, headers = own[..., : exchange.shared], exchange.headers()
        if node.size == 1 or not exchange.shared:
            return Reduced(own, share.unsqueeze(0), workers, headers.unsqueeze(0))
        parts = [share] if headers is own else [share, headers]
        message = torch.cat([part.flatten() for part in parts]) if len(parts) > 1 else share.flatten()
        self._traffic.add(node_bytes=AllGather.cost(message.nbytes, node.size).sent_bytes)
        with self._traffic.timing("wait_seconds", own.device):
            gathered = node.all_gather(message.contiguous()).split([part.numel() for part in parts], dim=1)
        return Reduced(own, gathered[0].unflatten(1, share.shape), workers, gathered[-1].unflatten(1, parts[-1].shape))

    def state_dict(self) -> dict[str, Any]:
        """What this rank's reducer keeps from one exchange to the next. It goes into checkpoints."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """``state_dict`` is the ranks' merged into one. It is empty unless the checkpoint has as many workers."""


class AllGather(Reducer):
    """The result has every worker's payload, a row each."""

    @staticmethod
    def cost(nbytes: float, workers: int, header: float = 0) -> Cost:
        # In a ring, each worker passes on every payload but the last one to reach it.
        return Cost((workers - 1) * nbytes, workers - 1)

    def _start(self, payload: Tensor) -> tuple[Pending, None]:
        return self._topology.replicate.start_all_gather(payload), None


class AllReduce(Reducer):
    """The result is the sum, which overwrites the payload. DDP moves its gradients at this cost too."""

    @staticmethod
    def cost(nbytes: float, workers: int, header: float = 0) -> Cost:
        return Cost(2 * (workers - 1) / workers * nbytes, 2 * (workers - 1))

    def _start(self, payload: Tensor) -> tuple[Pending, None]:
        return self._topology.replicate.start_sum_(payload), None
