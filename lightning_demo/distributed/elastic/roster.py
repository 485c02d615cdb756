"""Who is in the job, who has been lost, and whether those that are left may go on."""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Member(NamedTuple):
    """One process. Another that takes over its rank has another ``id``."""

    rank: int
    id: str
    host: str
    port: int

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port


class Loss(NamedTuple):
    why: str  # completes "Rank 2 has left the job: ..."
    has_ended: bool = False  # for certain, so it cannot be on the other side of a split network
    has_finished: bool = False  # it has run out of script, which its worker's other ranks are about to do too


class Event(NamedTuple):
    """A worker has left the job, or has joined it."""

    time: float  # in seconds since the epoch
    step: int
    worker: int  # by its place at the start of the job
    worker_size: int
    why: str  # it has left; empty if it has joined
    workers: int  # from then on

    @property
    def who(self) -> str:
        first = self.worker * self.worker_size
        return f"Rank {first}" if self.worker_size == 1 else f"Ranks {first} to {first + self.worker_size - 1}"

    def describe(self) -> str:
        verb, why = ("left", f", as {self.why}") if self.why else ("joined", "")
        return f"{self.who} {'has' if self.worker_size == 1 else 'have'} {verb} the job at step {self.step}{why}."


class Roster:
    """The members of one *generation*. The ranks start the next together, to leave the lost out and to admit others.

    Until then the losses only grow, so two ranks that know of the same ones agree on who is live.
    """

    def __init__(
        self, generation: int, members: Iterable[Member], worker_size: int, admitted: Collection[int] = ()
    ) -> None:
        self.generation, self.worker_size = generation, worker_size
        self.members = {member.rank: member for member in sorted(members)}
        self.losses: dict[int, Loss] = {}
        # Until a collective has included the admitted ranks, another rank may be counting without them.
        self._electorates = [self.workers_of(self.members), self.workers_of(self.members.keys() - set(admitted))]

    @property
    def live(self) -> list[int]:
        return [rank for rank in self.members if rank not in self.losses]

    @property
    def leader(self) -> int:
        """The rank that does rank 0's work."""
        return min(rank for rank in self.members if rank not in self.losses or self.losses[rank].has_finished)

    def workers_of(self, ranks: Iterable[int]) -> set[int]:
        return {rank // self.worker_size for rank in ranks}

    def ranks_with(self, rank: int) -> range:
        """Those of its worker."""
        first = rank - rank % self.worker_size
        return range(first, first + self.worker_size)

    def note_loss(self, rank: int, loss: Loss) -> list[int]:
        """A worker cannot train without one of its ranks. Returns those that are newly lost."""
        ranks = [rank] if loss.has_finished else self.ranks_with(rank)
        new = [each for each in ranks if each in self.members and each not in self.losses]
        self.losses.update(dict.fromkeys(new, loss))
        return new

    def note_collective(self, ranks: Collection[int], live: Collection[int]) -> None:
        """One that spans all workers shows that all have accepted its losses."""
        if self.workers_of(ranks) == self.workers_of(self.members):
            self._electorates = [self.workers_of(live)]

    def is_quorum(self, ranks: Collection[int]) -> bool:
        """Whether no other ranks could be one too. That takes most of the workers that may still be running.

        Of two equal halves, it is the one with the lowest of them.

        >>> roster = Roster(0, [Member(rank, "", "", 0) for rank in range(4)], worker_size=1)
        >>> [roster.is_quorum(ranks) for ranks in ([1, 2, 3], [0, 3], [1, 2], [0])]
        [True, True, False, False]
        """
        ended = self.workers_of(rank for rank, loss in self.losses.items() if loss.has_ended)
        for electorate in self._electorates:
            running = electorate - ended
            ours = running & self.workers_of(ranks)
            if running and (2 * len(ours), min(running) in ours) <= (len(running), False):
                return False
        return True
