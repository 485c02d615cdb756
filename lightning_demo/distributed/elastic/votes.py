"""Decisions that one rank asks for while the others may be busy. Their network threads answer for them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_demo.distributed.barrier import StoreBarrier, why_absent
from lightning_demo.distributed.elastic import collectives
from lightning_demo.distributed.elastic.channels import Outcome
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.distributed.serialization import loads
from lightning_demo.distributed.store import Heartbeat

_BARRIER = "barrier"


class Vote:
    """The ranks pass the same numbered points. On a request, each votes for its next one, and all act at the furthest.

    It sends nothing until a rank asks. A vote that is open when the ranks regroup is forgotten.
    """

    def __init__(self, world: ElasticWorld, channel: str, ballot: Callable[[], Any] = lambda: None) -> None:
        self._world, self._channel, self._ballot = world, channel, ballot
        self._generation, self._next_point = -1, 0
        self._cast: Future[Outcome[dict[int, Any]]] | None = None
        world.channels.on_opened[channel] = self._vote

    def pass_point(self, is_asking: bool) -> dict[int, Any] | None:
        """Every live rank's ballot, if all are to act here."""
        world = self._world
        if world.is_joining:
            return None
        with world.mesh.lock:
            self._follow_generation()
            if is_asking or world.channels.is_opened(self._channel):
                self._vote()
            cast, point = self._cast, self._next_point
            self._next_point += 1
        if cast is None:
            return None
        votes = world.wait(cast).result
        if point < max(furthest for furthest, _ in votes.values()):
            return None
        self._cast = None
        return {rank: ballot for rank, (_, ballot) in votes.items()}

    def _follow_generation(self) -> None:
        if self._generation != self._world.mesh.roster.generation:
            self._generation, self._next_point, self._cast = self._world.mesh.roster.generation, 0, None

    def _vote(self) -> None:
        self._follow_generation()
        if self._cast is None and not self._world.is_joining:
            vote = partial(collectives.gather_items, (self._next_point, self._ballot()))
            self._cast = self._world.channels.start(self._channel, self._world.ranks, vote)


class ElasticStopVote:
    """As ``StopVote``. For a reason in ``may_part``, only the workers that ask stop, if enough others remain."""

    def __init__(self, world: ElasticWorld, may_part: str) -> None:
        self._world, self._may_part = world, may_part
        self._requests: deque[str] = deque()
        self._vote = Vote(world, "stop", lambda: self._requests[0] if self._requests else "")

    def wish(self, reason: str) -> None:
        """Safe in a signal handler."""
        self._requests.append(reason)

    def pass_point(self) -> str:
        world = self._world
        world.watchdog.check()
        ballots = self._vote.pass_point(bool(self._requests)) or {}
        reason = next(filter(None, ballots.values()), "")
        while reason in self._requests:
            self._requests.remove(reason)
        if reason == self._may_part:
            roster = world.mesh.roster
            leaving = roster.workers_of(rank for rank, ballot in ballots.items() if ballot == reason)
            if len(roster.workers_of(ballots) - leaving) >= (world.options.min_workers or 1):
                if roster.workers_of([world.place.rank]) <= leaving:
                    world.close(f"it has received {reason}")
                    world.mesh.end_process(f"it has received {reason}")
                return ""
        return reason


class ElasticBarrier(StoreBarrier):
    """In each round, every live rank says where it is: on arriving at a barrier, or once it is clear that it won't."""

    def __init__(self, world: ElasticWorld) -> None:
        super().__init__(world.watchdog, world.worker_size)
        self._world, self._ticks_behind = world, 0
        world.watchdog.tick_callbacks.append(self._answer_if_elsewhere)

    def start_again(self) -> None:
        """When the ranks have regrouped."""
        self._passed = 0

    @override
    def _is_waited_at(self, key: str) -> bool:
        return any(heartbeat.barrier == key for _, heartbeat in self._waiting())

    @override
    def _wait(self, key: str) -> str:
        world, watchdog = self._world, self._watchdog
        if world.is_joining:
            return ""
        watchdog.barrier = key
        try:
            while True:
                ours, answers = watchdog.heartbeat(), self._answer(is_late=False)().result
                elsewhere = {rank: (Heartbeat(*each), late) for rank, (_, each, late) in answers.items()}
                elsewhere = {rank: each for rank, each in elsewhere.items() if each[0].barrier != key}
                if not elsewhere:
                    self._passed += 1
                    return ""
                for rank, (theirs, is_late) in elsewhere.items():
                    reason = why_absent(ours, rank, theirs, is_late, self._shares_worker(rank))
                    if reason:
                        return reason
        finally:
            watchdog.barrier = ""

    def _answer(self, is_late: bool) -> Callable[[], Outcome[dict[int, Any]]]:
        world = self._world
        with world.mesh.lock:
            self._ticks_behind = 0
            own = world.place.rank, self._watchdog.heartbeat(), is_late
            return world.start(_BARRIER, world.ranks, partial(collectives.gather_items, own))

    def _waiting(self) -> list[tuple[int, Heartbeat]]:
        answers = map(loads, self._world.channels.opened_by_others(_BARRIER))
        heartbeats = ((rank, Heartbeat(*heartbeat)) for rank, heartbeat, _ in answers)
        return [(rank, heartbeat) for rank, heartbeat in heartbeats if heartbeat.barrier]

    def _answer_if_elsewhere(self) -> None:
        watchdog = self._watchdog
        with self._world.mesh.lock:
            ours, waiting = watchdog.heartbeat(), self._waiting()
            if ours.barrier or self._world.is_joining or not self._world.channels.is_opened(_BARRIER):
                self._ticks_behind = 0
                return
            self._ticks_behind += all(theirs.steps <= ours.steps for _, theirs in waiting)
            is_late = self._ticks_behind * watchdog.interval > watchdog.grace_period
            reasons = (why_absent(each, watchdog.rank, ours, is_late, self._shares_worker(at)) for at, each in waiting)
            if any(reasons) or not waiting:  # in the latter case, whoever opened the round has been lost
                self._answer(is_late)

    def _shares_worker(self, rank: int) -> bool:
        return rank in self._world.mesh.roster.ranks_with(self._watchdog.rank)
