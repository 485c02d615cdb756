"""The points of a training loop at which the workers regroup, wait for more, or stop."""

import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol, cast

from lightning_demo.distributed.barrier import StoreBarrier
from lightning_demo.distributed.elastic.communicator import follow
from lightning_demo.distributed.elastic.roster import Event, Member
from lightning_demo.distributed.elastic.votes import ElasticBarrier, Vote
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.membership import joiner
from lightning_demo.membership.donor import Donor
from lightning_demo.membership.offers import filled
from lightning_demo.membership.samples import SampleWeights
from lightning_demo.membership.state import HasState, describe

_POLL_SECONDS = 0.1


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state_dict: Any, /) -> Any: ...


class Loop(Stateful, Protocol):
    """A training loop that a worker can join. Its state dict says where it is, and has its schedulers and the like."""

    position: Any  # in its data

    def describe(self) -> Mapping[str, Any]:
        """What a joining rank's loop must have in common with it."""

    def read_up_to(self, position: Any, /) -> None:
        """In a joining rank, while the others train: discard the data that it could not skip at once."""


class _Job(HasState, Protocol):
    def swap_in_average(self, occasion: str | None = None, verify: bool = False) -> bool: ...
    def regrouping(self, workers: int) -> AbstractContextManager[None]: ...
    def counts(self) -> dict[str, Any]: ...
    def load_counts(self, counts: Mapping[str, Any]) -> None: ...


class Membership:
    """Until the workers regroup, which is within a step or two of a loss, a live worker answers for the lost one.

    ``save_last`` writes a checkpoint under a name that it is given, and returns its path. ``is_apart`` tells it that
    other workers may be going on with the job, and so nothing of theirs may be replaced.
    """

    def __init__(self, job: _Job, world: ElasticWorld, barrier: StoreBarrier) -> None:
        self._job: _Job = weakref.proxy(job)
        self.world, self._barrier = world, cast(ElasticBarrier, barrier)
        self.samples = SampleWeights(world)
        self.save_last: Callable[[str, bool], object] | None = None
        self.before_admission: Callable[[], None] = lambda: None
        self._donor = Donor(self._job, world)
        self._losses, self._admission = Vote(world, "losses"), Vote(world, "admission", lambda: self._donor.ready)
        self._handover: dict[str, Any] | None = None
        self._steps_since_point: int | None = None
        self._is_apart = False

    def before_step(self) -> None:
        if self.world.is_joining:
            raise RuntimeError(
                "The job is running already, and this script has no point at which a worker can join it. Put"
                " lightning_demo.rejoinable() around the training loop's range, in every node's script."
            )

    def after_step(self) -> None:
        """Collective."""
        world = self.world
        self.samples.after_step()
        if self._losses.pass_point(world.has_losses) is not None:
            self.regroup()
        for engine in self._job.engines:
            engine.diagnostics["comm/workers"] = self._job.topology.workers
        if self._steps_since_point is not None:
            self._steps_since_point += 1
        # The loop's next point is the place to wait, if it has one after every step.
        if self._are_too_few and (self._steps_since_point or 0) not in range(1, len(self._job.optimizers) + 1):
            self._stop("The script has no point between these steps at which others could join.")

    def pass_point(self, loop: Loop) -> None:
        """Before a batch: admit a worker that has caught up, or wait while there are too few. Collective."""
        self._steps_since_point = 0
        if self._handover is not None:
            self._take_part(loop)
            return
        self._donor.position = loop.position
        if any(engine.steps for engine in self._job.engines):
            self._donor.attend(lambda: self._describe(loop))
        ballots = self._admission.pass_point(bool(self._donor.ready))
        if ballots is not None:
            self._admit_one(ballots, loop)
        if self._are_too_few:
            self._wait_for_more(loop)

    def get_admitted(self, loop: Loop) -> Any:
        """In a process that is joining. Returns the state dict of the loop at the point where the others now wait.

        The caller takes its loop to that point, without training, and then calls :meth:`pass_point`.
        """
        if not self._job.optimizers:
            raise RuntimeError("Under min_workers, set up the model and its optimizer before the training loop begins.")
        self._handover = joiner.get_admitted(self._job, self.world, self._describe(loop), loop.read_up_to)
        return filled(self._handover["loop"], loop.state_dict())

    def regroup_if_lost(self) -> None:
        """Collective."""
        if not self.world.is_whole():
            self.regroup()

    def regroup(self, get_newcomer: Callable[[], Member | None] = lambda: None) -> None:
        """Collective."""
        with self._job.regrouping(len(self.world.live) // self.world.worker_size):
            self.world.regroup(get_newcomer())
            self._follow_world()
        self._is_apart = any(self.world.gather(self.world.mesh.is_minority).values())

    def close(self) -> None:
        self._donor.close()

    @property
    def _are_too_few(self) -> bool:
        return self._is_apart or self._job.topology.workers < (self.world.options.min_workers or 1)

    def _describe(self, loop: Loop) -> dict[str, Any]:
        return describe(self._job) | dict(loop.describe())

    def _follow_world(self) -> None:
        follow(self._job.topology, self.world.ranks, self.world.place.rank)
        self._barrier.start_again()
        self.samples.start_again()

    def _admit_one(self, ballots: Mapping[int, list[int]], loop: Loop) -> None:
        """A worker all of whose ranks have caught up."""
        world, roster = self.world, self.world.mesh.roster
        donors = {newcomer: donor for donor, ready in ballots.items() for newcomer in ready}
        whole = [rank for rank in sorted(donors) if donors.keys() >= set(roster.ranks_with(rank))]
        if not whole:
            return
        self.regroup_if_lost()  # a joining rank's predecessor may still be on the roster
        self.before_admission()
        self._job.swap_in_average("the admission of a worker")
        ours = [rank for rank in roster.ranks_with(whole[0]) if donors[rank] == world.place.rank]

        def hand_over() -> Member | None:
            # On all ranks, as the loop's state dict runs hooks.
            extras = {"loop": loop.state_dict(), "counts": self._job.counts(), "events": list(world.events)}
            return self._donor.hand_over(ours[0], extras) if ours else None

        self.regroup(hand_over)

    def _take_part(self, loop: Loop) -> None:
        handover, self._handover = self._handover, None
        assert handover is not None
        joiner.load_as_donor(self._job, handover)
        self._job.load_counts(handover["counts"])
        loop.load_state_dict(filled(handover["loop"], loop.state_dict()))
        with self._job.regrouping(len(self.world.live) // self.world.worker_size):
            self.world.take_part([Event(*each) for each in handover["events"]])
            self._follow_world()
        self._is_apart = any(self.world.gather(False).values())
        self._donor.position = loop.position
        if self._are_too_few:
            self._wait_for_more(loop)

    def _wait_for_more(self, loop: Loop) -> None:
        world, deadline = self.world, time.monotonic() + self.world.options.timeout
        if world.is_leader and not self._is_apart:
            world.tell(f"{self._shortage} They wait for more, for up to the `timeout` of {world.options.timeout:g} s.")
        while self._are_too_few:
            self._donor.attend(lambda: self._describe(loop))
            answers = world.gather((self._donor.ready, time.monotonic() > deadline))
            if self._is_apart or any(is_late for _, is_late in answers.values()):
                self._stop(f"No more have joined within the `timeout` of {world.options.timeout:g} s.")
            generation = world.generation
            self._admit_one({rank: ready for rank, (ready, _) in answers.items()}, loop)
            if world.generation == generation:
                time.sleep(_POLL_SECONDS)

    @property
    def _shortage(self) -> str:
        workers, needed = self._job.topology.workers, self.world.options.min_workers
        if self._is_apart:
            return f"Only {workers} worker(s) can be reached from here, and the others may be going on without them."
        return f"Only {workers} worker(s) are left, and min_workers is {needed}."

    def _stop(self, why: str) -> NoReturn:
        world, saved = self.world, ""
        if self.save_last is not None:
            world.write_anyway()
            name = f"stopped-at-step-{max(engine.steps for engine in self._job.engines)}"
            path = self.save_last(name + f"-on-rank-{world.ranks[0]}" * self._is_apart, self._is_apart)
            saved = f" Rank {world.ranks[0]} has saved a whole checkpoint to {path}. Start the job again from there."
        losses = "; ".join(f"{event.who.lower()}, as {event.why}" for event in world.events[-4:] if event.why)
        world.gather(None)  # so that no rank is still saving when it hears of the failure
        world.watchdog.fail(f"{self._shortage} {why} The last to leave: {losses or 'those that finished'}.{saved}")
