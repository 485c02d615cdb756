"""Which ranks act as one worker, and the process groups within and between workers."""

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

    With two ranks a worker, rank 3 has ``intra_node`` = ranks 2 and 3, and ``replicate`` = ranks 1, 3, 5, ...
    """

    world: Communicator
    intra_node: Communicator  # this worker's ranks, on the fast link
    replicate: Communicator  # the rank in the same place of every worker, across the slow link

    @classmethod
    def of_group(cls, group: "dist.ProcessGroup | None" = None) -> "Topology":
        """Each rank of the group is a worker. By default that is all ranks, or this process alone."""
        return cls(Communicator(group), Communicator.alone(), Communicator(group))

    @classmethod
    def form(cls, ranks_per_worker: int, timeout: float = 1800) -> "Topology":
        return cls.of_group().rebuild(ranks_per_worker, timeout)

    def rebuild(self, ranks_per_worker: int, timeout: float = 1800) -> "Topology":
        """Move to new process groups of our own, so that an exchange is never paired with a script's collective.

        Call it on every rank of the default group. Engines that hold this topology carry on over the new groups.
        """
        ranks, limit = list(range(Communicator().size)), timedelta(seconds=timeout)
        world = dist.new_group(timeout=limit) if len(ranks) > 1 else None
        self.world.rebuild(world)
        nodes = [ranks[first : first + ranks_per_worker] for first in ranks[::ranks_per_worker]]
        replicas = [ranks[place::ranks_per_worker] for place in range(ranks_per_worker)]
        for communicator, groups in ((self.intra_node, nodes), (self.replicate, replicas)):
            if len(groups) == len(ranks):
                communicator.rebuild(None, alone=True)
            else:
                communicator.rebuild(world if len(groups) == 1 else dist.new_subgroups_by_enumeration(groups, limit)[0])
        return self

    def replicas_of(self, is_sharded: bool) -> Communicator:
        """The ranks that hold the same part of a parameter as this one."""
        return self.replicate if is_sharded else self.world

    def supervise(self, watchdog: Watchdog) -> None:
        for communicator in (self.world, self.intra_node, self.replicate):
            communicator.watchdog = watchdog

    def destroy(self) -> None:
        """Destroy the groups that :meth:`rebuild` made on gloo, and so wait for their threads. Local.

        Such a thread frees a collective's tensors after it has woken the caller. If the interpreter has begun to shut
        down by then, the process aborts.
        """
        for communicator in (self.world, self.intra_node, self.replicate):
            with suppress(RuntimeError, ValueError):  # it is destroyed already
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
