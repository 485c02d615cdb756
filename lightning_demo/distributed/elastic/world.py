"""This process's place in a job that workers can leave and join."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_demo.distributed.elastic import collectives, launchers
from lightning_demo.distributed.elastic.channels import Channels, Outcome
from lightning_demo.distributed.elastic.collectives import Rounds
from lightning_demo.distributed.elastic.discovery import Discovery, Place, knock
from lightning_demo.distributed.elastic.mesh import Mesh
from lightning_demo.distributed.elastic.roster import Event, Loss, Member, Roster
from lightning_demo.distributed.elastic.sockets import Connection, Header, ask, start_thread
from lightning_demo.distributed.elastic.store import MeshStore
from lightning_demo.distributed.watchdog import JobFailed, Watchdog
from lightning_demo.options.job import JobOptions

T = TypeVar("T")

_KNOCK_SECONDS = 0.5
_WORLD = "world"


class ElasticWorld:
    """The script's ranks and world size never change. The *roster* has the ranks that are really there.

    A process that finds the job running is *joining*: until :meth:`take_part`, it answers its own collectives.
    """

    def __init__(self, place: Place, options: JobOptions, settings: Mapping[str, Any]) -> None:
        self.place, self.options, self._pid = place, options, os.getpid()
        self.discovery = Discovery(place, options, settings)
        try:
            self._job = job = self.discovery.find_job(options.timeout)
        except BaseException:
            self.discovery.listener.close()
            raise
        self.worker_size, self.is_closed = job.worker_size, False
        self.nodes = max(job.local_ranks.count(0), 1)
        self.is_joining = all(member.id != self.discovery.id for member in job.members)
        self.events: list[Event] = []
        self.on_new_leader: Callable[[], None] = lambda: None  # from any thread, and perhaps with no change
        self._newcomers: dict[int, Member] = {}  # that have said hello
        self._worker_store: Any = None
        self._is_writing_anyway = False

        # While it is joining, it is alone in its mesh.
        own = self.discovery.own
        roster = Roster(-1, [own], job.worker_size) if self.is_joining else job.roster()
        self.mesh = Mesh(own, self.discovery.listener, roster, options.drop_after, options.timeout)
        self.channels = Channels(self.mesh, self._failure)
        self.watchdog = Watchdog("", place.rank, place.size, options.timeout, peers=self)
        self.mesh.drop_after = max(options.drop_after, 4 * self.watchdog.interval)
        self.mesh.on_change.append(self._on_change)
        self.discovery.listener.handlers["worker store"] = self._serve_worker_store
        if not self.is_joining:
            self._open()
        self.watchdog.start()
        if _may_handle_sigcont(signal.SIG_DFL):
            signal.signal(signal.SIGCONT, self._after_suspension)

    @property
    def is_in_this_process(self) -> bool:
        """False in one that was forked from it, such as a data loader's."""
        return self._pid == os.getpid()

    @property
    def ranks(self) -> list[int]:
        """Those of this generation, some of which may have been lost since it began."""
        return list(range(self.place.size) if self.is_joining else self.mesh.roster.members)

    @property
    def live(self) -> list[int]:
        return self.mesh.roster.live

    @property
    def is_as_it_began(self) -> bool:
        return self.mesh.roster.generation == 0

    @property
    def has_losses(self) -> bool:
        return bool(self.mesh.roster.losses)

    @property
    def is_leader(self) -> bool:
        """Whether this rank does what a script leaves to rank 0."""
        return self._may_act and self.mesh.roster.leader == self.place.rank

    @property
    def _may_act(self) -> bool:
        return not self.is_joining and (self._is_writing_anyway or not self.mesh.is_minority)

    def may_write(self) -> bool:
        """False where the job may be going on without this rank. After a suspension, it waits to find out."""
        return self._may_act and (self._is_writing_anyway or self.mesh.confirm())

    def write_anyway(self) -> None:
        """From now on, also as a minority. That is for a last checkpoint, under a name of its own."""
        self._is_writing_anyway = True
        self._on_change({})

    def start(self, channel: str, ranks: Sequence[int], function: Callable[[Rounds], T]) -> Callable[[], Outcome[T]]:
        """Start a collective, and return the function that waits for it."""
        if self.is_joining:
            outcome = Outcome(function(collectives.Alone(ranks, self.place.rank)), [self.place.rank])
            return lambda: outcome
        if self.is_closed:
            raise RuntimeError("This job's process group has been destroyed.")
        return partial(self.wait, self.channels.start(channel, ranks, function))

    def wait(self, future: "Future[Outcome[T]]") -> Outcome[T]:
        try:
            return future.result()
        except JobFailed:
            self.watchdog.check()
            raise

    def gather(self, item: Any) -> dict[int, Any]:
        """Each live rank's plain data, by rank. Collective."""
        return self.start(_WORLD, self.ranks, partial(collectives.gather_items, item))().result

    def is_whole(self) -> bool:
        """Whether no rank has been lost in this generation. All get the same answer. Collective."""
        return self.is_joining or len(self.gather(None)) == len(self.ranks)

    def regroup(self, newcomer: Member | None = None) -> None:
        """Start the next generation, without the lost workers. Collective, and no other may be under way.

        A worker is admitted if each of its ranks is some rank's ``newcomer``.
        """
        offers, old = self.gather(newcomer), self.mesh.roster
        candidates = {rank: old.members[rank] for rank in offers}
        candidates |= {each[0]: Member(*each) for each in offers.values() if each and each[0] not in old.members}
        members = [each for each in candidates.values() if candidates.keys() >= set(old.ranks_with(each.rank))]
        if self.mesh.own.id not in (each.id for each in members):
            self.mesh.end_process("a rank of its worker has ended")
        admitted = [each.rank for each in members if each.rank not in old.members]
        hosts = {each.rank: each.host for each in members}
        self._job = self._job._replace(
            generation=old.generation + 1,
            members=members,
            losses={},
            admitted=admitted,
            hosts=[hosts.get(rank, host) for rank, host in enumerate(self._job.hosts)],
        )
        self.mesh.start_generation(self._job.roster())
        for worker in sorted(old.workers_of(admitted)):
            self._note(worker, "")

    def find_members(self, seconds: float) -> list[Member]:
        """While joining: the job's live members. This process is among them once it has been admitted."""
        self._job = self.discovery.find_job(seconds)
        members = [each for each in self._job.members if each.rank not in self._job.losses]
        if any(each.id == self.discovery.id for each in members) and self.mesh.roster.generation < 0:
            self.mesh.start_generation(self._job.roster())
            self._open()
        return members

    @property
    def generation(self) -> int:
        """While joining, the job's when it was last asked."""
        return self._job.generation

    def newcomer(self, rank: int) -> Member | None:
        """The latest process that has asked this one to join as that rank, with the job's settings."""
        return self._newcomers.get(rank)

    def take_part(self, events: Sequence[Event]) -> None:
        """Once admitted, at the point of the script where the others wait. ``events`` are those before."""
        self.is_joining = False
        self.events[:0] = events
        self._note(self.place.rank // self.worker_size, "")
        self._on_change({})

    def worker_store(self) -> dist.Store:
        """For the process groups within a worker, which run on the script's own backend. Its first rank holds it."""
        first, timeout = self.place.rank - self.place.rank % self.worker_size, timedelta(seconds=self.options.timeout)
        if self.worker_size == 1:
            return dist.HashStore()
        if self.place.rank == first:
            host = self.mesh.own.host
            self._worker_store = dist.TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
            store: dist.Store = self._worker_store
            return store
        for _ in self.watchdog.poll(self.options.timeout):
            with suppress(OSError, KeyError):
                member = self._find_newcomer(first) if self.is_joining else self.mesh.roster.members[first]
                return dist.TCPStore(
                    member.host, ask(member.address, {"kind": "worker store"})["port"], timeout=timeout
                )
        raise RuntimeError(
            f"Rank {first} did not start within the `timeout`. Start all the ranks of a worker together."
        )

    def tell(self, news: str) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        print(f"lightning-demo, rank {self.place.rank}, {stamp}: {news}", file=sys.stderr, flush=True)

    def close(self, why: str = "") -> None:
        """``why`` this rank leaves before the job's end."""
        if self.is_closed or not self.is_in_this_process:
            return
        self.watchdog.stop()
        self.is_closed = True
        if _may_handle_sigcont(self._after_suspension):
            signal.signal(signal.SIGCONT, signal.SIG_DFL)
        self.channels.close(why)
        if not why and self.is_leader and self.staying < self.place.size and launchers.is_under_torchrun():
            start_thread(launchers.excuse_lost_nodes, self.place.master).join(2 * _KNOCK_SECONDS)

    # What the watchdog needs of its peers.

    def make_store(self) -> MeshStore:
        return MeshStore(self.mesh)

    @property
    def staying(self) -> int:
        """The ranks that are live, or have left only because they have finished."""
        roster = self.mesh.roster
        return len(roster.members) - sum(not loss.has_finished for loss in list(roster.losses.values()))

    def drop_silent(self) -> None:
        self.mesh.drop_silent()

    def _open(self) -> None:
        self.mesh.listen()
        self.discovery.listener.handlers |= {"hello": self._on_hello, "newcomer": self._on_newcomer_wanted}
        start_thread(self._knock_at_lost_ranks)

    def _after_suspension(self, *_: Any) -> None:
        """A signal's handler runs before the script's next line, which might write a file."""
        if self.is_in_this_process:
            self.mesh.confirm()

    def _failure(self) -> BaseException | None:
        if self.is_closed:
            return RuntimeError("This job's process group has been destroyed.")
        return JobFailed(self.watchdog.cause) if self.watchdog.cause else None

    def _on_hello(self, connection: Connection, hello: Header) -> None:
        differences, rank = self.discovery.differences_from(hello), hello["rank"]
        with self.mesh.lock:
            roster, job = self.mesh.roster, self._job._replace(losses=dict(self.mesh.roster.losses))
        holder, host = roster.members.get(rank), connection.socket.getpeername()[0]
        is_over = rank in job.losses and job.losses[rank].has_finished  # so the process belongs to a later job
        if self.mesh.why_dropped(hello["id"]):
            connection.send(
                {"refused": f"Rank {rank} was dropped, as {self.mesh.why_dropped(hello['id'])}. Start it again."}
            )
        elif holder is not None and holder.id == hello["id"]:
            connection.send({"job": job._asdict(), "host": holder.host})
        elif is_over or self.mesh.is_minority:
            connection.send({})
        elif differences:
            why = f"Rank {rank} cannot join the running job: {differences}. Start it with the same command and options."
            connection.send({"refused": why})
        elif rank in roster.live:  # its predecessor has yet to be missed
            connection.send({})
        else:
            self._newcomers[rank] = Member(rank, hello["id"], host, hello["port"])
            connection.send({"job": job._asdict(), "host": host})

    def _find_newcomer(self, rank: int) -> Member:
        for member in self.find_members(self.options.timeout):
            with suppress(OSError, KeyError):
                return Member(*ask(member.address, {"kind": "newcomer", "rank": rank})["member"])
        raise KeyError(rank)

    def _on_newcomer_wanted(self, connection: Connection, question: Header) -> None:
        member = self._newcomers.get(question["rank"])
        connection.send({"member": member} if member else {})

    def _serve_worker_store(self, connection: Connection, _: Header) -> None:
        connection.send({"port": self._worker_store.port} if self._worker_store else {})

    def _knock_at_lost_ranks(self) -> None:
        """Each call has a thread, as one to a machine that is gone takes seconds to fail."""
        calls: dict[Any, threading.Thread] = {}

        def call(function: Callable[..., None], address: Any, *args: Any) -> None:
            if address not in calls or not calls[address].is_alive():
                calls[address] = start_thread(function, address, *args)

        while not self.is_closed:
            time.sleep(_KNOCK_SECONDS)
            roster, master = self.mesh.roster, self.place.master
            finished = {rank for rank, loss in dict(roster.losses).items() if loss.has_finished}
            lost = set(range(self.place.size)) - set(roster.live) - finished if self.is_leader else set()
            for rank in lost:
                for host in {self._job.hosts[rank], master[0]}:
                    call(knock, (host, self.place.port_of(rank)), self.mesh.own)
            if 0 in lost and launchers.is_under_torchrun():
                call(launchers.answer_for_running_nodes, master, self._job.local_ranks)

    def _on_change(self, losses: Mapping[int, Loss]) -> None:
        left = {rank // self.worker_size: loss.why for rank, loss in losses.items() if not loss.has_finished}
        for worker, why in left.items():
            self._note(worker, why)
        self.on_new_leader()

    def _note(self, worker: int, why: str) -> None:
        roster = self.mesh.roster
        workers = len(roster.workers_of(roster.live))
        event = Event(time.time(), self.watchdog.steps, worker, self.worker_size, why, workers)
        self.events.append(event)
        if self.place.rank % self.worker_size == 0:
            self.tell(f"{event.describe()} It has {workers} of {self.place.size // self.worker_size} workers.")


def _may_handle_sigcont(expected: Any) -> bool:
    is_possible = hasattr(signal, "SIGCONT") and threading.current_thread() is threading.main_thread()
    return is_possible and signal.getsignal(signal.SIGCONT) == expected
