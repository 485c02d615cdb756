"""Which ranks act as one worker, and the links within and between workers."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from lightning_demo.comm.link import Link
from lightning_demo.comm.watch import Watch


@dataclass(frozen=True)
class Team:
    """A worker is a run of consecutive ranks, usually a node's, whose gradients are already averaged.

    With two ranks a worker, rank 3 has ``node`` = ranks 2 and 3, and ``lane`` = ranks 1, 3, 5, ...
    """

    everyone: Link
    node: Link  # this worker's ranks, on the fast link
    lane: Link  # the rank in the same place of every worker, across the slow link

    @classmethod
    def of_group(cls, group: "dist.ProcessGroup | None" = None) -> "Team":
        """Each rank of the group is a worker. By default that is all ranks, or this process alone."""
        link = Link(group)
        return cls(link, Link.alone(), link)

    @classmethod
    def form(cls, ranks_per_worker: int, timeout: float = 1800) -> "Team":
        """Make process groups of our own, so that an exchange is never paired with a script's collective.

        Call it on every rank.
        """
        size = Link().size
        if size == 1:
            return cls.of_group()
        limit = timedelta(seconds=timeout)
        everyone = Link(dist.new_group(timeout=limit))

        def link(groups: list[list[int]]) -> Link:
            if len(groups) == 1:
                return everyone
            return Link.alone() if len(groups) == size else Link(dist.new_subgroups_by_enumeration(groups, limit)[0])

        ranks = list(range(size))
        nodes = [ranks[first : first + ranks_per_worker] for first in ranks[::ranks_per_worker]]
        return cls(everyone, link(nodes), link([ranks[place::ranks_per_worker] for place in range(ranks_per_worker)]))

    def supervise(self, watch: Watch) -> None:
        for link in (self.everyone, self.node, self.lane):
            link.watch = watch

    def disband(self) -> None:
        """Destroy the groups that :meth:`form` made on gloo, and so wait for their threads. Local.

        Such a thread frees a collective's tensors after it has woken the caller. If the interpreter has begun to shut
        down by then, the process aborts.
        """
        for link in {self.everyone, self.node, self.lane}:
            with suppress(RuntimeError, ValueError):  # the script has destroyed it
                if link.group is not None and dist.get_backend(link.group) == "gloo":
                    dist.destroy_process_group(link.group)

    @property
    def workers(self) -> int:
        return self.lane.size

    @property
    def worker(self) -> int:
        return self.lane.rank

    def name(self, worker: int) -> str:
        """A worker in the words of a message."""
        first, count = worker * self.node.size, self.node.size
        return f"rank {first}" if count == 1 else f"ranks {first} to {first + count - 1}"
