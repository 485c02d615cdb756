"""A barrier that a rank can give up on, since a script may save or evaluate on one rank, or run out of data early."""

from collections.abc import Callable
from contextlib import suppress

from lightning_demo.distributed.store import Heartbeat
from lightning_demo.distributed.watchdog import SAME_STEPS_ADVICE, STORE_UNREACHABLE, Watchdog

_POLL_SECONDS = 0.05
_ROUND = 1 << 24  # a counter holds this times the number of rounds that were given up, plus the ranks that wait
_REQUIRED, _PATIENT, _AHEAD = "!", "~", "has gone on to step"


class StoreBarrier:
    """Each barrier is a counter in the store. Once it reaches the number of ranks, all of them pass.

    A waiting rank watches only its successor. If some ranks wait and others do not, one such pair exists.
    """

    def __init__(self, watchdog: Watchdog, ranks_per_worker: int = 1) -> None:
        self._watchdog, self._store, self._passed = watchdog, watchdog.store, 0
        self._shares_worker_with_successor = watchdog.successor % ranks_per_worker > 0

    def require(self, occasion: str, catch_up: Callable[[], bool] = bool) -> None:
        """Wait for every rank, and fail the job if one of them will not arrive.

        If the others are ahead, ``catch_up`` may take a step that this rank has missed, and says whether it did.
        """
        rank, steps = self._watchdog.rank, self._watchdog.steps
        try:
            reason = self._wait(self._key(occasion + _REQUIRED))
        except RuntimeError:
            self._watchdog.fail(f"Rank {rank} reached {occasion} after {steps} steps. {STORE_UNREACHABLE}")
        if _AHEAD in reason and catch_up():
            self.require(occasion, catch_up)
        elif reason:
            self._watchdog.fail(
                f"Rank {rank} reached {occasion} after {steps} steps, but {reason}. {SAME_STEPS_ADVICE}"
            )

    def require_in_background(self, occasion: str, name: str) -> None:
        """For a thread beside the training loop. ``name`` is the same on every rank, and is used once."""
        watchdog, key = self._watchdog, f"{name}/{occasion}"
        self._store.add(key, 1)
        for _ in watchdog.poll(watchdog.timeout):
            killed = watchdog.describe_killed_successor()
            if self._store.add(key, 0) == watchdog.size:
                return
            if killed:
                watchdog.sound(killed)
            if watchdog.cause:
                break
        cause = watchdog.cause or f"They did not within the `timeout` of {watchdog.timeout:g} s."
        raise RuntimeError(f"Rank {watchdog.rank} reached {occasion}, and waited for the other ranks. {cause}")

    def propose(self, topic: str, catch_up: Callable[[], bool] = bool) -> bool:
        """Whether every rank has arrived too. If not, this rank goes on alone."""
        reason = "the job has failed"
        with suppress(RuntimeError):
            reason = self._watchdog.cause or self._wait(self._key(topic))
        return self.propose(topic, catch_up) if _AHEAD in reason and catch_up() else not reason

    def propose_patiently(self, topic: str) -> bool:
        """Like :meth:`propose`, but a rank that is only slow is waited for, so the answer never follows the clock."""
        return self.propose(topic + _PATIENT)

    def is_wanted_before_leaving(self, topic: str) -> bool:
        """As the process exits: whether a rank that is still running waits at this barrier."""
        watchdog = self._watchdog
        with suppress(RuntimeError):
            for _ in watchdog.poll(watchdog.grace_period):
                if self._is_waited_at(self._key(topic)):
                    return True
                if watchdog.cause or watchdog.are_all_leaving():
                    break
        return False

    def is_still_to_pass(self, key: str) -> bool:
        """Whether another rank that is at this barrier is ahead of this one, rather than slow to leave it."""
        return key.startswith(f"at/{self._passed}/")

    def _key(self, topic: str) -> str:
        return f"at/{self._passed}/{self._watchdog.steps}/{topic}"

    def _is_waited_at(self, key: str) -> bool:
        return bool(self._store.add(key, 0) % _ROUND)

    def _wait(self, key: str) -> str:
        """Why the barrier was given up, or "" if all ranks have arrived."""
        watchdog, store = self._watchdog, self._store
        watchdog.barrier = key
        try:
            value = store.add(key, 1)
            start = value - value % _ROUND
            reason = self._watch(key, start, value)
            if reason:
                store.write(f"{key}/{start}", reason)
            # The last rank may arrive, or another give up, at any moment. The counter alone decides.
            while (value := store.add(key, 0)) < start + watchdog.size:
                store.compare_set(key, str(value), str(start + _ROUND))
        finally:
            watchdog.barrier = ""
        if value == start + watchdog.size:
            self._passed += 1
            return ""
        watchdog.send_heartbeat()  # at once, or a rank that arrives late would take us to be waiting still
        return reason or store.read(f"{key}/{start}")

    def _watch(self, key: str, start: int, value: int) -> str:
        """Wait until this round is over, or return a reason to give it up."""
        watchdog, before = self._watchdog, None
        checked_at = caught_up_at = 0.0
        for waited in watchdog.poll(watchdog.timeout, _POLL_SECONDS):
            killed = watchdog.describe_killed_successor()  # first, as a rank may end once it has passed
            if (self._store.add(key, 0) if waited else value) >= start + watchdog.size:
                return ""
            if killed:
                watchdog.sound(killed)
            if watchdog.cause:
                return "the job has failed"
            if waited > checked_at + watchdog.interval:
                peer = watchdog.read_successor()
                if peer.steps < watchdog.steps:
                    caught_up_at = waited
                # A rank with no new heartbeat is not late. It may be cut off, and is waited for as DDP would.
                is_late = waited - caught_up_at > watchdog.grace_period and peer != before
                reason = "" if peer.barrier == key else self._why_successor_is_absent(peer, is_late)
                if reason:
                    return reason
                checked_at, before = waited, peer
        reason = f"the other ranks did not arrive within the `timeout` of {watchdog.timeout:g} s"
        cause = watchdog.diagnose()
        if cause:
            watchdog.sound(cause)
        elif not key.endswith(_REQUIRED):  # going on alone would hide the failure
            watchdog.sound(f"Rank {watchdog.rank} waited at {key.rpartition('/')[2]}, but {reason}.")
        return reason

    def _why_successor_is_absent(self, peer: Heartbeat, is_late: bool) -> str:
        watchdog = self._watchdog
        return why_absent(watchdog.heartbeat(), watchdog.successor, peer, is_late, self._shares_worker_with_successor)


def why_absent(ours: Heartbeat, rank: int, peer: Heartbeat, is_late: bool, shares_worker: bool) -> str:
    """Why a rank will not arrive at the barrier where ``ours`` waits, or "" if it still may."""
    key, is_required = ours.barrier, ours.barrier.endswith(_REQUIRED)
    if peer.has_exited:
        return f"rank {rank} exited after {peer.steps} steps"
    if peer.steps > ours.steps:
        return f"rank {rank} {_AHEAD} {peer.steps}"
    if peer.sharded_passes > ours.sharded_passes and shares_worker:
        return f"rank {rank} has begun the forward pass of step {peer.steps + 1}"
    if peer.collectives > ours.collectives and (is_late or not is_required):
        return f"rank {rank} is waiting in a collective that the script started after {peer.steps} steps"
    prefix, _, topic = peer.barrier.rpartition("/")
    # A rank at another optional barrier will give that one up.
    if prefix == key.rpartition("/")[0] and (topic.endswith(_REQUIRED) or not is_required):
        return f"rank {rank} reached {topic.rstrip(_REQUIRED + _PATIENT)} instead"
    return f"rank {rank} is busy elsewhere" if is_late and not key.endswith((_REQUIRED, _PATIENT)) else ""
