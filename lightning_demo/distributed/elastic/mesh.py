"""One rank's connections to all the others, and what they show of who has left."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from lightning_demo.distributed.elastic.roster import Loss, Member, Roster
from lightning_demo.distributed.elastic.sockets import Connection, Header, Listener, ask, start_thread
from lightning_demo.distributed.serialization import Buffer

_SLICE_SECONDS = 0.2
_SECONDS_TO_DRAIN = 1.0  # what arrives this soon after a suspension was sent before its end
_SECONDS_TO_SAY_GOODBYE = 3.0

Handler = Callable[[Member, Header, bytearray], None]


class Mesh:
    """A worker is dropped at once if its process is known to have ended, and after ``drop_after`` if it is silent.

    Ranks drop a silent one only while those that they still hear are a quorum, so a network that splits leaves at most
    one side going. Nothing more is read from a dropped rank, and it ends its process as soon as it learns of that.

    The ``lock`` guards everything here. Handlers and ``on_change`` are called with it held.
    """

    def __init__(self, own: Member, listener: Listener, roster: Roster, drop_after: float, timeout: float) -> None:
        self.own, self.roster, self.drop_after, self.timeout = own, roster, drop_after, timeout
        self.lock = threading.Condition()
        self.is_minority = False  # for good: it has given up on ranks that may be going on without it
        self.handlers: dict[str, Handler] = {"dropped": self._on_dropped, "goodbye": self._on_goodbye}
        self.on_change: list[Callable[[Mapping[int, Loss]], None]] = []  # with the new losses
        self._listener, self._is_closed = listener, False
        self._dropped: dict[str, str] = {}  # why, by id
        self._outboxes: dict[str, _Outbox] = {}
        self._probed: set[str] = set()
        self._running_at = self._counting_from = self._trusting_from = time.monotonic()
        self._heard_at = {member.id: self._running_at for member in roster.members.values()}

    def listen(self) -> None:
        """Call it once the handlers are in place."""
        self._listener.handlers |= {"mesh": self._read, "probe": self._answer_probe}

    def is_live(self, member: Member) -> bool:
        known = self.roster.members.get(member.rank)
        return known is not None and known.id == member.id and member.rank not in self.roster.losses

    def why_dropped(self, member_id: str) -> str:
        return self._dropped.get(member_id, "")

    @property
    def peers(self) -> list[Member]:
        return [self.roster.members[rank] for rank in self.roster.live if rank != self.own.rank]

    def send(self, member: Member, header: Mapping[str, Any], data: Buffer = b"") -> None:
        """It never waits."""
        with self.lock:
            if self._is_closed or member.id in self._dropped:
                return
            if member.id not in self._outboxes:
                self._outboxes[member.id] = _Outbox(self.own, member, self._probe_in_background)
            self._outboxes[member.id].put(header, data)

    def start_generation(self, roster: Roster) -> None:
        with self.lock:
            old, now = self.roster, time.monotonic()
            self.roster = roster
            for rank, member in roster.members.items():
                self._heard_at.setdefault(member.id, now)
                if rank in old.losses and old.members[rank].id == member.id:  # since the collective that agreed on it
                    roster.note_loss(rank, old.losses[rank])
            self._tell_of_change({})

    def drop(self, ranks: Iterable[int], loss: Loss) -> None:
        with self.lock:
            roster = self.roster
            lost = [each for rank in ranks for each in roster.note_loss(rank, loss)]
            if self.own.rank in lost:
                self.end_process(f"a rank of its worker is lost: {loss.why}")
            if not lost:
                return
            self.is_minority |= not roster.is_quorum(roster.live)
            for member in (roster.members[rank] for rank in lost):
                if not (self.is_minority or loss.has_finished):
                    self.send(member, {"kind": "dropped", "why": loss.why})
                self._dropped[member.id] = "" if self.is_minority or loss.has_finished else loss.why
                if member.id in self._outboxes:
                    self._outboxes.pop(member.id).close()
            self._tell_of_change(dict.fromkeys(lost, loss))

    def drop_silent(self) -> None:
        """The watchdog calls this at each heartbeat."""
        with self.lock:
            now, heard = self._now(), self._heard_lately()
            for member in self.peers:
                if member.rank not in heard:
                    self._probe_in_background(member)  # in case it is this rank that has been dropped
            if not self.roster.is_quorum(heard):
                # When the network is back, they will not all be heard at the same instant.
                self._counting_from = max(self._counting_from, now - self.drop_after / 2)
            elif now - self._counting_from > self.drop_after:
                silent = [each.rank for each in self.peers if now - self._heard_at[each.id] > self.drop_after]
                self.drop(silent, Loss(f"it was not heard from for {self.drop_after:g} s"))

    def confirm(self) -> bool:
        """Wait until this rank is sure that it has not been dropped. False if it cannot be, and so must not write."""
        with self.lock:
            for _ in range(int(self.timeout / _SLICE_SECONDS)):
                if self.is_minority or self._is_closed or self.roster.is_quorum(self._heard_lately()):
                    return not self.is_minority
                self.lock.wait(_SLICE_SECONDS)
            return False

    def close(self, goodbye: Mapping[str, Any]) -> None:
        """``goodbye`` says ``why`` this rank is leaving, unless it has finished."""
        with self.lock:
            for member in self.peers:
                self.send(member, {"kind": "goodbye", **goodbye})
            self._is_closed, outboxes, self._outboxes = True, list(self._outboxes.values()), {}
        deadline = time.monotonic() + _SECONDS_TO_SAY_GOODBYE
        for thread in [outbox.close() for outbox in outboxes]:
            thread.join(max(deadline - time.monotonic(), 0))
        self._listener.close()

    def end_process(self, why: str) -> NoReturn:
        """With no clean-up, since a handler of errors might write a checkpoint."""
        print(
            f"lightning-demo, rank {self.own.rank}: The job goes on without this rank, as {why}. Run the same command"
            " again to join it.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    def _tell_of_change(self, losses: Mapping[int, Loss]) -> None:
        for callback in self.on_change:
            callback(losses)
        self.lock.notify_all()

    def _now(self) -> float:
        """The time. If this process has been suspended, the others' silence is not theirs, and their word is old."""
        now = time.monotonic()
        if now - self._running_at > self.drop_after / 2:
            self._counting_from, self._trusting_from = now, now + _SECONDS_TO_DRAIN
        self._running_at = now
        return now

    def _note_heard(self, member: Member) -> None:
        now = self._now()
        if now >= self._trusting_from:
            self._heard_at[member.id] = now

    def _heard_lately(self) -> list[int]:
        """None of these can have dropped this rank."""
        since = self._now() - self.drop_after / 2
        return [self.own.rank, *(each.rank for each in self.peers if self._heard_at[each.id] > since)]

    def _read(self, connection: Connection, greeting: Header) -> None:
        member = Member(*greeting["from"])
        connection.socket.settimeout(None)
        connection.send({"id": self.own.id})
        with suppress(OSError):
            while not (self._is_closed or member.id in self._dropped):
                header, data = connection.receive(lambda: self._note_heard(member))
                with self.lock:
                    if not (self._is_closed or member.id in self._dropped):
                        self.handlers[header["kind"]](member, header, data)
        self._probe_in_background(member)

    def _on_dropped(self, member: Member, header: Header, _: bytearray) -> None:
        if self.is_live(member):
            self.end_process(header["why"])

    def _on_goodbye(self, member: Member, header: Header, _: bytearray) -> None:
        if self.is_live(member):
            self.drop([member.rank], Loss(header["why"] or "it has finished", True, has_finished=not header["why"]))

    def _answer_probe(self, connection: Connection, probe: Header) -> None:
        connection.send({"id": self.own.id, "dropped": self.why_dropped(probe["id"])})

    def _probe_in_background(self, member: Member) -> None:
        with self.lock:
            if member.id not in self._probed and self.is_live(member) and not self._is_closed:
                self._probed.add(member.id)
                start_thread(self._probe, member)

    def _probe(self, member: Member) -> None:
        """A closed connection proves nothing, as a rank also closes it on one that it has dropped."""
        answer: Header | None = None
        while answer is None and self.is_live(member) and not self._is_closed:
            time.sleep(_SLICE_SECONDS / 4)  # and a goodbye that is on its way is read first
            try:
                answer = ask(member.address, {"kind": "probe", "id": self.own.id})
            except ConnectionRefusedError:
                answer = {}
            except OSError:
                time.sleep(_SLICE_SECONDS)
        with self.lock:
            self._probed.discard(member.id)
            if answer is None or not self.is_live(member) or self._is_closed:
                return
            if answer.get("dropped"):
                self.end_process(answer["dropped"])
            # After a long silence, it may have gone on without this rank, and have finished since.
            if answer.get("id") != member.id and member.rank in self._heard_lately():
                self.drop([member.rank], Loss("its process has ended", has_ended=True))


class _Outbox:
    """A thread that sends to one member, so that a frozen one holds up nobody."""

    def __init__(self, own: Member, member: Member, on_error: Callable[[Member], None]) -> None:
        self._queue: SimpleQueue[tuple[Mapping[str, Any], Buffer] | None] = SimpleQueue()
        self._is_open = True
        self._thread = start_thread(self._run, own, member, on_error)

    def put(self, header: Mapping[str, Any], data: Buffer) -> None:
        self._queue.put((header, data))

    def close(self) -> threading.Thread:
        """What is queued is still sent."""
        self._is_open = False
        self._queue.put(None)
        return self._thread

    def _run(self, own: Member, member: Member, on_error: Callable[[Member], None]) -> None:
        connection = _greeted(own, member)
        while connection is None and self._is_open:  # it may not yet have learnt that it is a member
            on_error(member)
            time.sleep(_SLICE_SECONDS / 4)
            connection = _greeted(own, member)
        if connection is not None:
            with suppress(OSError), connection:
                for header, data in iter(self._queue.get, None):
                    connection.send(header, data)
            on_error(member)


def _greeted(own: Member, member: Member) -> Connection | None:
    with suppress(OSError):
        connection = Connection.to(member.address)
        with suppress(OSError):
            connection.send({"kind": "mesh", "from": own})
            if connection.receive()[0].get("id") == member.id:
                connection.socket.settimeout(None)
                return connection
        connection.close()
    return None
