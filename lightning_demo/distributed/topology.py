"""Which ranks act as one worker, and the process groups within and between workers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from math import gcd
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from lightning_demo.distributed.communicator import Communicator, backends_of
from lightning_demo.distributed.watchdog import Watchdog
from lightning_demo.torch_patches import set_timeout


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
        """Like :meth:`connect`, over new groups. After a failure the old ones may hold collectives that never end."""
        _groups.clear()
        return self.connect(ranks_per_worker, timeout)

    def connect(self, ranks_per_worker: int, timeout: float) -> "Topology":
        """Move to process groups of our own, so that an exchange is never paired with a script's collective.

        Call it on every rank of the default group. Engines that hold this topology carry on over those groups.
        """
        size = Communicator().size
        for communicator, each, stride in (
            (self.world, size, 1),
            (self.intra_node, ranks_per_worker, 1),
            (self.replicate, size // ranks_per_worker, ranks_per_worker),
        ):
            communicator.rebuild(group_of(each, stride, timeout) if each > 1 else None, alone=each == 1 < size)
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
                if communicator.group is not None and set(backends_of(communicator.group).values()) == {"gloo"}:
                    dist.destroy_process_group(communicator.group)
        _groups.clear()

    @property
    def workers(self) -> int:
        return self.replicate.size

    @property
    def worker(self) -> int:
        return self.replicate.rank

    def name(self, worker: int) -> str:
        """A worker in the words of a message."""
        count = self.intra_node.size
        first = (self.world.global_ranks or [0])[worker * count]
        return f"rank {first}" if count == 1 else f"ranks {first} to {first + count - 1}"


# For each default group, by size and stride. Each holds sockets and GPU memory, so FSDP2 and later fits share them.
_groups: "WeakKeyDictionary[Any, dict[tuple[int, int], ref[dist.ProcessGroup]]]" = WeakKeyDictionary()


def group_of(size: int, stride: int, timeout: float) -> "dist.ProcessGroup":
    """This rank's group, when all ranks are dealt into groups of ``size`` that are ``stride`` apart. Collective."""
    limit, made = timedelta(seconds=timeout), _groups.setdefault(dist.group.WORLD, {})
    key = size, stride if size > 1 else 1
    group = made[key]() if key in made else None
    if group is not None:
        set_timeout(group, limit)
        return group
    groups = torch.arange(dist.get_world_size(), device="cpu").view(-1, *key).mT.flatten(0, 1).tolist()
    # Not split_group, which crashes the process unless the default group is the first one that the process has made.
    group = dist.new_subgroups_by_enumeration(groups, limit)[0]
    assert group is not None
    made[key] = ref(group)
    return group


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
