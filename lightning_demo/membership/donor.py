"""Handing the state to ranks that join, while this one goes on training.

A joining rank first gets a snapshot. If the method allows, it then replays each update since. Once it has caught up,
the job stops for the *handover*, which sends whatever it still lacks.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.elastic.roster import Member
from lightning_demo.distributed.elastic.sockets import Connection, Header
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.distributed.serialization import dumps, loads
from lightning_demo.membership.offers import Offer
from lightning_demo.membership.state import HasState, needs, take_state

_KEEP_ALIVE_SECONDS = 0.5
_MOST_UPDATES_BEHIND = 2  # one is recorded just before each check


class _Visit:
    """One joining rank. The thread of its connection does the tasks that the training loop queues."""

    def __init__(self, member: Member, description: Mapping[str, Any], connection: Connection) -> None:
        self.member, self.description, self.connection = member, description, connection
        self.snapshot: Offer | None = None
        self.has_snapshot = self.has_handover = False
        self.is_replaying = True
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_over = threading.Event()
        self._most_bytes = self._recorded_bytes = self._replayed_bytes = 0

    @property
    def is_ready(self) -> bool:
        return self.has_snapshot and (not self.is_replaying or self._tasks.qsize() < _MOST_UPDATES_BEHIND)

    def serve(self) -> None:
        try:
            while True:
                try:
                    task = self._tasks.get(timeout=_KEEP_ALIVE_SECONDS)
                except Empty:
                    self.connection.send({"kind": "wait"})
                    continue
                if task is None:
                    return
                task()
        finally:
            self._is_over.set()

    def end(self, refusal: str = "") -> None:
        if refusal:
            self._tasks.put(partial(self.connection.send, {"kind": "refused", "why": refusal}))
        self._tasks.put(None)

    def send_snapshot(self, snapshot: Offer, replays: bool) -> None:
        def send() -> None:
            snapshot.send(self.connection, {"kind": "snapshot", "replays": replays})
            self.connection.receive()  # once it is loaded
            self.has_snapshot = True

        self.snapshot, self._most_bytes = snapshot, snapshot.nbytes
        self._tasks.put(send)

    def send_update(self, engine: int, data: bytes) -> None:
        def send() -> None:
            if self.is_replaying:
                self.connection.send({"kind": "update", "engine": engine}, data)
                self.connection.receive()
                self._replayed_bytes += len(data)

        # For a rank that falls this far behind, the weights themselves are cheaper.
        self.is_replaying &= self._recorded_bytes - self._replayed_bytes <= self._most_bytes
        if self.snapshot is not None and self.is_replaying:
            self._recorded_bytes += len(data)
            self._tasks.put(send)

    def hand_over(self, offer: Offer, generation: int, patience: float) -> bool:
        """Whether it has arrived. It is given up after ``patience`` seconds without progress."""

        def send() -> None:
            offer.send(self.connection, {"kind": "handover", "generation": generation})
            self.has_handover = True

        self._tasks.put(send)
        self.end()
        moved = -1
        while moved != self.connection.moved_bytes:
            moved = self.connection.moved_bytes
            if self._is_over.wait(patience):
                break
        self.connection.close()
        self._is_over.wait()
        return self.has_handover


class Donor:
    def __init__(self, job: HasState, world: ElasticWorld) -> None:
        self._job, self._world = job, world
        self._visits: dict[int, _Visit] = {}
        self._is_recording = False
        self.position: Any = None  # the loop's
        self._handlers = {"state": self._serve, "position": self._tell_position}
        world.discovery.listener.handlers |= self._handlers

    @property
    def ready(self) -> list[int]:
        return [rank for rank, visit in list(self._visits.items()) if visit.is_ready]

    def attend(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        """Between two steps: refuse each new rank, or take its snapshot. Local."""
        job = self._job
        for rank, visit in list(self._visits.items()):
            if visit.snapshot is not None:
                continue
            views = [loads(dumps(describe())), visit.description]
            differences = describe_differences(views, ("in the job", f"on rank {rank}"))
            if differences:
                self._visits.pop(rank, visit).end(differences)
                continue
            recorders = (engine.record_updates(partial(self._record, at)) for at, engine in enumerate(job.engines))
            self._is_recording = all(recorders)
            snapshot = Offer(take_state(job), needs(job, "exact" if self._is_recording else "zeros"))
            visit.send_snapshot(snapshot.detach(), self._is_recording)
        if self._is_recording and not self._visits:
            self._is_recording = False
            for engine in job.engines:
                engine.record_updates(None)

    def hand_over(self, rank: int, extras: Mapping[str, Any]) -> Member | None:
        """Returns the joining rank, once it has everything. The other ranks wait meanwhile."""
        visit, mesh = self._visits.pop(rank, None), self._world.mesh
        if visit is None or visit.snapshot is None:
            return None
        offer = Offer({**take_state(self._job), **extras}, needs(self._job, "exact"), visit.snapshot)
        return visit.member if visit.hand_over(offer, mesh.roster.generation, mesh.drop_after / 2) else None

    def close(self) -> None:
        """The job is over."""
        handlers = self._world.discovery.listener.handlers
        for kind, ours in self._handlers.items():
            if handlers.get(kind) == ours:
                del handlers[kind]
        while self._visits:
            self._visits.popitem()[1].end()

    def _record(self, engine: int, update: Mapping[str, Any]) -> None:
        data = dumps(update)
        for visit in list(self._visits.values()):
            visit.send_update(engine, data)

    def _tell_position(self, connection: Connection, _: Header) -> None:
        connection.send({"position": self.position})

    def _serve(self, connection: Connection, request: Header) -> None:
        member = self._world.newcomer(request["rank"])
        if member is None or member.id != request["id"]:  # so its settings have not been compared with the job's
            return
        connection.socket.settimeout(self._world.options.timeout)
        connection.send({})
        self._visits[member.rank] = visit = _Visit(member, loads(connection.receive()[1]), connection)
        try:
            visit.serve()
        finally:
            if self._visits.get(member.rank) is visit:
                self._visits.pop(member.rank, None)
