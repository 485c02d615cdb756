"""How a process finds the others, when all start together and when the job is running already.

No machine has to stay up for this. Rank r listens on ``MASTER_PORT`` + 1 + r. A new process asks at those ports of
``MASTER_ADDR``, and a running job knocks at the ports of the ranks that it has lost.
"""

import ipaddress
import json
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lightning_demo.differences import describe_differences, describe_disagreement
from lightning_demo.distributed.elastic.roster import Loss, Member, Roster
from lightning_demo.distributed.elastic.sockets import Address, Connection, Header, Listener, ask
from lightning_demo.distributed.topology import ranks_per_worker
from lightning_demo.options.job import JobOptions

_POLL_SECONDS, _POLLS_A_SECOND = 0.05, 400  # the latter of all ranks together
_NOTICE_SECONDS, _LINGER_SECONDS, _SECONDS_BETWEEN_SEARCHES = 20, 5, 2


class Place(NamedTuple):
    """What the launcher has told this process."""

    rank: int
    size: int
    local_rank: int
    master: Address

    def port_of(self, rank: int) -> int:
        return self.master[1] + 1 + rank


class Refused(RuntimeError):
    """This process may not take part in the job."""


class Description(NamedTuple):
    """A job, as its members tell others of it."""

    generation: int
    members: list[Member]
    losses: dict[int, Loss]
    admitted: list[int]  # at the start of this generation
    worker_size: int
    local_ranks: list[int]
    hosts: list[str]  # of every rank, when it was last a member

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Description":
        losses = {int(rank): Loss(*loss) for rank, loss in fields["losses"].items()}
        return cls(**{**fields, "members": [Member(*each) for each in fields["members"]], "losses": losses})

    def roster(self) -> Roster:
        roster = Roster(self.generation, self.members, self.worker_size, self.admitted)
        roster.losses.update(self.losses)
        return roster


class Discovery:
    """``settings`` must be the same in all of the job's processes."""

    def __init__(self, place: Place, options: JobOptions, settings: Mapping[str, Any]) -> None:
        self.place, self._options, self.id = place, options, uuid.uuid4().hex[:12]
        self.settings = json.loads(json.dumps({**settings, "the number of ranks": place.size}))
        self.host = ""  # as the others see it
        self.job: Description | None = None
        self._contacts: list[Address] = [(place.master[0], place.port_of(0))]
        self._hellos: dict[int, Header] = {}  # on rank 0, as the job starts
        self._refusal, self._told, self._lock = "", {0}, threading.Lock()
        self._searched_at = time.monotonic()
        self.listener = _listen(place)
        self.listener.handlers |= {"hello": self._on_hello, "knock": self._on_knock}
        self.listener.start()

    @property
    def own(self) -> Member:
        return Member(self.place.rank, self.id, self.host, self.listener.port)

    def find_job(self, seconds: float) -> Description:
        """This process is among its members if the job starts with it, or has admitted it."""
        began, notices = time.monotonic(), 1
        while time.monotonic() < began + seconds:
            found = self._ask_around() or self._start_job()
            if found is not None:
                self.job = found
                self._contacts = [member.address for member in found.members] + self._contacts[-1:]
                return found
            if time.monotonic() > began + notices * _NOTICE_SECONDS:
                notices += 1
                print(f"lightning-demo, rank {self.place.rank}: {self._describe_wait()}", file=sys.stderr, flush=True)
            time.sleep(max(_POLL_SECONDS, self.place.size / _POLLS_A_SECOND))
        if self.job is not None:
            raise Refused(
                f"Rank {self.place.rank} was about to join the job, but the job has ended or is out of reach."
            )
        raise Refused(
            f"The ranks did not all connect within the `timeout` of {seconds:g} s. {self._describe_wait()} Start every"
            " node with the same min_workers, MASTER_ADDR and MASTER_PORT, and open the ports above MASTER_PORT."
        )

    def differences_from(self, hello: Header) -> str:
        return describe_differences([self.settings, hello["settings"]], ("in the job", f"on rank {hello['rank']}"))

    def introduce_to(self, member: Member) -> None:
        ask(member.address, self._hello())

    def _describe_wait(self) -> str:
        if self.place.rank == 0:
            absent = ", ".join(str(rank) for rank in range(1, self.place.size) if rank not in self._hellos)
            return f"It is waiting for rank {absent} to start, or for a running job to call."
        return f"It is waiting for a job to start or to take it in, at {self.place.master[0]}:{self.place.port_of(0)}."

    def _hello(self) -> Header:
        own = {"rank": self.place.rank, "id": self.id, "port": self.listener.port, "local_rank": self.place.local_rank}
        return {"kind": "hello", **own, "settings": self.settings}

    def _ask_around(self) -> Description | None:
        unreachable: set[str] = set()
        for address in self._addresses():
            try:
                answer = {} if address[0] in unreachable else ask(address, self._hello())
            except OSError as error:
                unreachable |= set() if isinstance(error, ConnectionError) else {address[0]}
                continue
            if "refused" in answer:
                raise Refused(answer["refused"])
            if "job" in answer:
                self.host = self.host or answer["host"]
                return Description.read(answer["job"])
            if "contacts" in answer:
                self._contacts[:0] = [
                    (host, port) for host, port in answer["contacts"] if (host, port) not in self._contacts
                ]
            if answer.get("is_starting") and len(self._contacts) == 1:
                break
        return None

    def _addresses(self) -> Iterator[Address]:
        yield from list(self._contacts)
        if time.monotonic() > self._searched_at + _SECONDS_BETWEEN_SEARCHES:  # MASTER_ADDR may name any live node
            yield from ((self.place.master[0], self.place.port_of(rank)) for rank in range(1, self.place.size))
            self._searched_at = time.monotonic()

    def _on_knock(self, connection: Connection, knock: Header) -> None:
        address = connection.socket.getpeername()[0], knock["port"]
        if address not in self._contacts:
            self._contacts.insert(0, address)

    def _on_hello(self, connection: Connection, hello: Header) -> None:
        """Until this process is a member."""
        host, job = connection.socket.getpeername()[0], self.job
        if job is not None and any(member.id == hello["id"] for member in job.members):
            connection.send({"job": job._asdict(), "host": job.hosts[hello["rank"]]})
        elif job is not None:
            connection.send({"contacts": [member.address for member in job.members]})
        elif self.place.rank or hello["id"] == self.id:
            connection.send({})
        elif self._refusal:
            connection.send({"refused": self._refusal})
            self._told.add(hello["rank"])
        else:
            self._hellos[hello["rank"]] = hello | {"host": host, "dialled": connection.socket.getsockname()[0]}
            connection.send({"is_starting": True})

    def _start_job(self) -> Description | None:
        """On rank 0, once all have said hello."""
        heard = dict(self._hellos)
        if self.place.rank or self.job is not None:
            return None
        hellos = [self._hello(), *(heard[rank] for rank in sorted(heard) if rank)]
        if [each["rank"] for each in hellos][: self.place.size] != list(range(self.place.size)):
            return None
        try:
            worker_size = self._check(hellos)
        except ValueError as error:
            self._refuse_all(str(error))
            raise Refused(str(error)) from None
        # On rank 0's own machine, its name may resolve to an address that no other can use.
        own = min((each["dialled"] for each in hellos[1:]), key=_is_loopback)
        self.host = own
        hosts = [own, *(own if _is_loopback(each["host"]) else each["host"] for each in hellos[1:])]
        members = [
            Member(each["rank"], each["id"], host, each["port"]) for each, host in zip(hellos, hosts, strict=True)
        ]
        return Description(0, members, {}, [], worker_size, [each["local_rank"] for each in hellos], hosts)

    def _check(self, hellos: list[Header]) -> int:
        disagreement, options = describe_disagreement([each["settings"] for each in hellos]), self._options
        if disagreement:
            raise ValueError(disagreement)
        size = ranks_per_worker([each["local_rank"] for each in hellos], options.ranks_per_worker, bool(options.shard))
        options.check_workers(len(hellos) // size)
        return size

    def _refuse_all(self, why: str) -> None:
        self._refusal, deadline = why, time.monotonic() + _LINGER_SECONDS
        while len(self._told) < self.place.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def knock(address: Address, own: Member) -> None:
    with suppress(OSError), Connection.to(address) as connection:
        connection.send({"kind": "knock", "port": own.port})


def _listen(place: Place) -> Listener:
    """On all interfaces, as torch's store does, unless the job is on this machine alone."""
    master, port = place.master[0], place.port_of(place.rank)
    host = master if _is_loopback(master) else "::" if ":" in master else "0.0.0.0"
    try:
        return Listener((host, port))
    except (OSError, OverflowError) as error:
        if place.rank:  # it calls rank 0, so any port will do unless it comes back while rank 0 is away
            return Listener((host, 0))
        raise Refused(
            f"Under min_workers, rank 0 listens on the port after MASTER_PORT, which is {port}, but it cannot"
            f" ({error}). If rank 0 is running already, end this process. If not, choose another MASTER_PORT."
        ) from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
