"""Collectives whose outcome all surviving ranks agree on, whenever another is lost.

A collective is a function that makes some rounds of messages. It runs as an *attempt* among the ranks that are live,
and is attempted again if one of them is lost. An attempt ends with a round of empty messages, so a rank that has
completed it knows that all the others hold their results. If one of those missed that round's end, it asks again, and
is told to keep its result.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from lightning_demo.distributed.elastic.mesh import Mesh
from lightning_demo.distributed.elastic.roster import Loss, Member, Roster
from lightning_demo.distributed.elastic.sockets import Header, start_thread
from lightning_demo.distributed.serialization import Buffer

T = TypeVar("T")

_SLICE_SECONDS = 0.25
_READY, _COMMIT = -1, -2  # the rounds that open a repeated attempt, and that close every one


class _Key(NamedTuple):
    generation: int
    channel: str
    number: int


class _Inbox:
    """What has arrived for one collective."""

    def __init__(self) -> None:
        # By the ranks that the attempt leaves out and the round, and then by the sender.
        self.rounds: dict[tuple[tuple[int, ...], int], dict[str, bytearray]] = defaultdict(dict)
        self.losses: dict[Member, Mapping[str, Any]] = {}  # that each sender knew of
        self.asking: set[Member] = set()
        self.is_complete_elsewhere = False


class _Interrupted(Exception):
    """A rank of the attempt is lost, or another rank has completed the last one."""


@dataclass
class Outcome(Generic[T]):
    result: T
    live: list[int]  # the ranks that took part


class Channels:
    """The collectives of one channel run in the order in which they were started. Other channels may overtake them."""

    def __init__(self, mesh: Mesh, failure: Callable[[], BaseException | None]) -> None:
        self.mesh, self.failure = mesh, failure
        self.on_opened: dict[str, Callable[[], None]] = {}  # by channel: another rank has started its next collective
        self._inboxes: dict[_Key, _Inbox] = defaultdict(_Inbox)
        self._started: dict[tuple[int, str], int] = defaultdict(int)  # counts, by generation and channel
        self._completed: dict[tuple[int, str], int] = defaultdict(int)
        self._queues: dict[str, SimpleQueue[Any]] = {}
        on_goodbye = mesh.handlers["goodbye"]

        def take_goodbye(member: Member, header: Header, data: bytearray) -> None:
            for key in header["completed"]:
                self._on_done(member, {"key": key}, data)
            on_goodbye(member, header, data)

        mesh.handlers |= {"round": self._on_round, "done": self._on_done, "goodbye": take_goodbye}
        mesh.on_change.append(self._forget_old_generations)

    def start(self, channel: str, ranks: Sequence[int], function: Callable[["Attempt"], T]) -> "Future[Outcome[T]]":
        """Each live one of the ``ranks`` must start it too. The function runs in a thread, perhaps several times."""
        future: Future[Outcome[T]] = Future()
        with self.mesh.lock:
            key = self._next_key(channel)
            self._started[key[:2]] += 1
            if channel not in self._queues:
                self._queues[channel] = SimpleQueue()
                start_thread(self._serve, self._queues[channel])
            self._queues[channel].put((future, key, self.mesh.roster, list(ranks), function))
        return future

    def opened_by_others(self, channel: str) -> list[bytearray]:
        """Their first messages in the channel's next collective."""
        with self.mesh.lock:
            inbox = self._inboxes.get(self._next_key(channel))
            rounds = inbox.rounds.items() if inbox else ()
            return [data for (_, number), by_sender in rounds if number == 0 for data in by_sender.values()]

    def count_started(self, channel: str) -> int:
        """In this generation."""
        return self._started.get((self.mesh.roster.generation, channel), 0)

    def is_opened(self, channel: str) -> bool:
        with self.mesh.lock:
            return self._next_key(channel) in self._inboxes

    def close(self, why: str) -> None:
        with self.mesh.lock:
            completed = [_Key(*channel, count - 1) for channel, count in self._completed.items() if count]
        self.mesh.close({"why": why, "completed": completed})
        for queue in self._queues.values():
            queue.put(None)

    def _next_key(self, channel: str) -> _Key:
        return _Key(self.mesh.roster.generation, channel, self.count_started(channel))

    def _serve(self, queue: "SimpleQueue[Any]") -> None:
        for future, *collective in iter(queue.get, None):
            try:
                future.set_result(self._run(*collective))
            except BaseException as error:
                future.set_exception(error)
            del future, collective

    def _run(self, key: _Key, roster: Roster, ranks: list[int], function: Callable[["Attempt"], T]) -> Outcome[T]:
        with self.mesh.lock:
            inbox = self._inboxes[key]
        held: Outcome[T] | None = None
        is_repeated = False
        while held is None or not inbox.is_complete_elsewhere:
            attempt = Attempt(self, key, inbox, roster, ranks)
            try:
                if is_repeated or attempt.lost:
                    attempt.signal(_READY)  # before the function overwrites anything that the held result needs
                held = Outcome(function(attempt), attempt.live)
                attempt.signal(_COMMIT)
                break
            except _Interrupted:
                is_repeated = True
        with self.mesh.lock:
            self._completed[key[:2]] = key.number + 1
            self._inboxes.pop(key, None)
            roster.note_collective(ranks, held.live)
            for member in inbox.asking:
                self.mesh.send(member, {"kind": "done", "key": key})
        return held

    def _is_completed(self, key: _Key) -> bool:
        return key.number < self._completed.get(key[:2], 0)

    def _on_round(self, member: Member, header: Header, data: bytearray) -> None:
        key, generation = _Key(*header["key"]), self.mesh.roster.generation
        if self._is_completed(key):
            if header["round"] == _READY:
                self.mesh.send(member, {"kind": "done", "key": key})
            return
        # A newly admitted rank may get to the next generation first.
        if key.generation < generation or (key.generation == generation and not self.mesh.is_live(member)):
            return
        inbox = self._inboxes[key]
        inbox.rounds[tuple(map(int, header["lost"])), header["round"]][member.id] = data
        if header["lost"]:
            inbox.losses[member] = header["lost"]
            inbox.asking.add(member)
        self.mesh.lock.notify_all()
        if key == self._next_key(key.channel) and key.channel in self.on_opened:
            self.on_opened[key.channel]()

    def _on_done(self, member: Member, header: Header, _: bytearray) -> None:
        inbox = self._inboxes.get(_Key(*header["key"]))
        if inbox is not None and self.mesh.is_live(member):
            inbox.is_complete_elsewhere = True
            self.mesh.lock.notify_all()

    def _forget_old_generations(self, _: Any) -> None:
        """The last one is kept, for a rank that is still in the collective that ended it."""
        oldest = self.mesh.roster.generation - 1
        for table in (self._inboxes, self._started, self._completed):
            for key in [key for key in table if key[0] < oldest]:
                del table[key]  # type: ignore[arg-type]


class Attempt:
    """``ranks`` are those of the collective. ``live`` has those of them that take part, and ``lost`` the others."""

    def __init__(self, channels: Channels, key: _Key, inbox: _Inbox, roster: Roster, ranks: list[int]) -> None:
        self._channels, self._mesh, self._key, self._inbox, self._roster = channels, channels.mesh, key, inbox, roster
        self.ranks, self.own, self._round = ranks, channels.mesh.own.rank, 0
        with self._mesh.lock:
            self._take_in_losses()
            self.lost = {rank: roster.losses[rank] for rank in ranks if rank in roster.losses}
        self.live = [rank for rank in ranks if rank in roster.members and rank not in self.lost]

    def all_to_all(self, parts: Mapping[int, Buffer]) -> dict[int, Buffer]:
        """By rank, for the live ones."""
        self._round += 1
        return self._exchange(self._round - 1, parts)

    def all_gather(self, data: Buffer) -> dict[int, Buffer]:
        return self.all_to_all(dict.fromkeys(self.live, data))

    def stand_in(self, rank: int) -> int:
        """The rank whose answer counts as this one's. For a lost one, it has its place in the lowest live worker."""
        if rank in self.live:
            return rank
        size = self._roster.worker_size
        return next((each for each in self.live if each % size == rank % size), self.live[0])

    def signal(self, number: int) -> None:
        self._exchange(number, dict.fromkeys(self.live, b""))

    def _exchange(self, number: int, parts: Mapping[int, Buffer]) -> dict[int, Buffer]:
        mesh, others = self._mesh, [self._roster.members[rank] for rank in self.live if rank != self.own]
        header = {"kind": "round", "key": self._key, "round": number, "lost": self.lost}
        with mesh.lock:
            for member in others:
                mesh.send(member, header, parts[member.rank])
            arrived, waited = self._inbox.rounds[tuple(self.lost), number], 0.0
            while True:
                self._raise_if_interrupted()
                absent = [member.rank for member in others if member.id not in arrived]
                if not absent:
                    break
                # Slices are counted rather than seconds, so that a suspension of this process does not count.
                waited += 0 if mesh.lock.wait(_SLICE_SECONDS) else _SLICE_SECONDS
                if waited > mesh.timeout:
                    mesh.drop(absent, Loss(f"the others waited for it for the `timeout` of {mesh.timeout:g} s"))
            by_rank = {member.rank: arrived.pop(member.id) for member in others}
        return {rank: by_rank.get(rank, parts[self.own]) for rank in self.live}

    def _raise_if_interrupted(self) -> None:
        failure = self._channels.failure()
        if failure is not None:
            raise failure
        if self._mesh.roster is not self._roster:
            raise RuntimeError("The ranks have regrouped during this collective.")
        self._take_in_losses()
        if self._inbox.is_complete_elsewhere or any(rank in self._roster.losses for rank in self.live):
            raise _Interrupted

    def _take_in_losses(self) -> None:
        while self._inbox.losses:
            member, losses = self._inbox.losses.popitem()
            for rank, loss in losses.items() if self._mesh.is_live(member) else ():
                self._mesh.drop([int(rank)], Loss(*loss))
