"""Which ranks act as one worker, and the links within and between workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from math import gcd

import torch.distributed as dist

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.watchdog import Watchdog


@dataclass(frozen=True)
class Topology:
    """A worker is a run of consecutive ranks, usually a node's, whose gradients are already averaged.

    With two ranks a worker, rank 3 has ``node`` = ranks 2 and 3, and ``lane`` = ranks 1, 3, 5, ...
    """

    world: Communicator
    intra_node: Communicator  # this worker's ranks, on the fast link
    replicate: Communicator  # the rank in the same place of every worker, across the slow link

    @classmethod
    def of_group(cls, group: "dist.ProcessGroup | None" = None) -> "Topology":
        """Each rank of the group is a worker. By default that is all ranks, or this process alone."""
        communicator = Communicator(group)
        return cls(communicator, Communicator.alone(), communicator)

    @classmethod
    def form(cls, ranks_per_worker: int, timeout: float = 1800) -> "Topology":
        """Make process groups of our own, so that an exchange is never paired with a script's collective.

        Call it on every rank.
        """
        size = Communicator().size
        if size == 1:
            return cls.of_group()
        limit = timedelta(seconds=timeout)
        world = Communicator(dist.new_group(timeout=limit))

        def communicator(groups: list[list[int]]) -> Communicator:
            if len(groups) == 1:
                return world
            return (
                Communicator.alone()
                if len(groups) == size
                else Communicator(dist.new_subgroups_by_enumeration(groups, limit)[0])
            )

        ranks = list(range(size))
        nodes = [ranks[first : first + ranks_per_worker] for first in ranks[::ranks_per_worker]]
        return cls(
            world,
            communicator(nodes),
            communicator([ranks[place::ranks_per_worker] for place in range(ranks_per_worker)]),
        )

    def supervise(self, watchdog: Watchdog) -> None:
        for communicator in (self.world, self.intra_node, self.replicate):
            communicator.watchdog = watchdog

    def disband(self) -> None:
        """Destroy the groups that :meth:`form` made on gloo, and so wait for their threads. Local.

        Such a thread frees a collective's tensors after it has woken the caller. If the interpreter has begun to shut
        down by then, the process aborts.
        """
        for communicator in {self.world, self.intra_node, self.replicate}:
            with suppress(RuntimeError, ValueError):  # the script has destroyed it
                if communicator.group is not None and dist.get_backend(communicator.group) == "gloo":
                    dist.destroy_process_group(communicator.group)

    @property
    def workers(self) -> int:
        return self.replicate.size

    @property
    def worker(self) -> int:
        return self.replicate.rank

    def name(self, worker: int) -> str:
        """A worker in the words of a message."""
        first, count = worker * self.intra_node.size, self.intra_node.size
        return f"rank {first}" if count == 1 else f"ranks {first} to {first + count - 1}"


def ranks_per_worker(local_ranks: Sequence[int], wanted: int | None, whole_node: bool = False) -> int:
    """From each rank's place in its node, in rank order. Unequal nodes are split into equal workers.

    A lone node's ranks are a worker each, unless it is to be a ``whole_node``.

    >>> ranks_per_worker([0, 1, 0, 1], None), ranks_per_worker([0, 1, 2, 3], None)
    (2, 1)
    >>> ranks_per_worker([0, 1, 2, 3, 0, 1], None)
    2
    """
    size = len(local_ranks)
    if wanted is not None:
        if size % wanted:
            raise ValueError(f"ranks_per_worker={wanted} does not divide the {size} ranks. Choose a number that does.")
        return wanted
    firsts = [rank for rank, local_rank in enumerate(local_ranks) if local_rank == 0]
    node_sizes = [end - first for first, end in zip(firsts, [*firsts[1:], size], strict=True)]
    if list(local_ranks) != [local_rank for count in node_sizes for local_rank in range(count)]:
        raise ValueError(
            f"A node's ranks must be consecutive to act as one worker, but the local ranks are {list(local_ranks)}."
            " Place ranks node by node (srun --distribution=block), or set ranks_per_worker=1."
        )
    return gcd(*node_sizes) if len(node_sizes) > 1 or whole_node else 1
