"""A barrier that a rank can give up on, since a script may save or evaluate on one rank, or run out of data early."""

from contextlib import suppress

from lightning_demo.distributed.store import Heartbeat
from lightning_demo.distributed.watchdog import SAME_STEPS_ADVICE, STORE_UNREACHABLE, TICK_SECONDS, Watchdog

_POLL_SECONDS = 0.05
_HEARTBEATS_READ_PER_SECOND = 128  # every waiting rank reads every heartbeat, so large jobs read them less often
_REQUIRED, _EXIT = "!", "exit"


class StoreBarrier:
    """Each barrier is a counter in the store. Once it reaches the number of ranks, all of them pass."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._store, self._passed = watchdog, watchdog.store, 0

    def require(self, occasion: str) -> None:
        """Wait for every rank, and fail the job if one of them will not arrive."""
        rank, steps = self._watchdog.rank, self._watchdog.steps
        try:
            reason = self._wait(self._key(occasion + _REQUIRED))
        except RuntimeError:
            self._watchdog.fail(f"Rank {rank} reached {occasion} after {steps} steps. {STORE_UNREACHABLE}")
        if reason:
            self._watchdog.fail(
                f"Rank {rank} reached {occasion} after {steps} steps, but {reason}. {SAME_STEPS_ADVICE}"
            )

    def propose(self, topic: str) -> bool:
        """Whether every rank has arrived too. If not, this rank goes on alone."""
        with suppress(RuntimeError):
            return not self._watchdog.cause and not self._wait(self._key(topic))
        return False

    def is_wanted_before_leaving(self, topic: str) -> bool:
        """As the process exits: whether a rank that is still running waits at this barrier."""
        watchdog = self._watchdog
        watchdog.barrier = exiting = self._key(_EXIT)
        with suppress(RuntimeError):
            watchdog.send_heartbeat()
            for _ in watchdog.poll(watchdog.grace_period):
                if self._store.add(self._key(topic), 0):
                    return True
                if watchdog.cause or all(
                    peer.has_exited or peer.barrier == exiting for peer in watchdog.peers().values()
                ):
                    break
        return False

    def _key(self, topic: str) -> str:
        return f"barrier/{self._passed}/{self._watchdog.steps}/{topic}"

    def _wait(self, key: str) -> str:
        """Why the barrier was given up, or "" if all ranks have arrived."""
        watchdog = self._watchdog
        interval = max(TICK_SECONDS, watchdog.size / _HEARTBEATS_READ_PER_SECOND)
        checked_at = caught_up_at = watchdog.clock.monotonic()
        reason, watchdog.barrier = "", key
        before: dict[int, Heartbeat] = {}
        try:
            count = self._store.add(key, 1)
            for now in watchdog.poll(watchdog.timeout, _POLL_SECONDS):
                if count == watchdog.size or watchdog.cause:
                    break
                if now > checked_at + interval:
                    absent = {rank: peer for rank, peer in watchdog.peers().items() if peer.barrier != key}
                    if any(peer.steps < watchdog.steps for peer in absent.values()):
                        caught_up_at = now
                    is_late = now - caught_up_at > watchdog.grace_period
                    # A rank with no new heartbeat is not late. It may be dead, which the watchdog decides.
                    reasons = (self._why_absent(key, r, p, is_late and p != before.get(r)) for r, p in absent.items())
                    if reason := next(filter(None, reasons), ""):
                        break
                    checked_at, before = now, absent
                count = self._store.add(key, 0)
            if count < watchdog.size and self._withdraw(key):
                watchdog.barrier = ""
                watchdog.send_heartbeat()  # at once, or a rank that arrives late would take us to be waiting still
                return reason or f"the other ranks did not arrive within the `timeout` of {watchdog.timeout:g} s"
        finally:
            watchdog.barrier = ""
        self._passed += 1
        return ""

    def _withdraw(self, key: str) -> bool:
        """Take this rank off the counter. Returns False if the last rank has arrived in the meantime."""
        store, rank = self._store, str(self._watchdog.rank)
        # Under a lock: if another rank decrements first, a failed compare_set returns what a successful one would.
        for _ in self._watchdog.poll(self._watchdog.timeout, _POLL_SECONDS):
            if store.compare_set(f"{key}/lock", "", rank) == rank:
                break
        try:
            while (count := store.add(key, 0)) < self._watchdog.size:
                if store.compare_set(key, str(count), str(count - 1)) == str(count - 1):
                    return True
            return False
        finally:
            store.compare_set(f"{key}/lock", rank, "")

    def _why_absent(self, key: str, rank: int, peer: Heartbeat, is_late: bool) -> str:
        """Why a rank will not arrive, or "" if it still may."""
        ours, is_required = self._watchdog.heartbeat(), key.endswith(_REQUIRED)
        if peer.has_exited:
            return f"rank {rank} exited after {peer.steps} steps"
        if peer.steps > ours.steps:
            return f"rank {rank} has gone on to step {peer.steps}"
        if peer.collectives > ours.collectives and (is_late or not is_required):
            return f"rank {rank} is waiting in a collective that the script started after {peer.steps} steps"
        prefix, _, topic = peer.barrier.rpartition("/")
        # A rank at another optional barrier will give that one up, and one that is exiting may still join us.
        if prefix == key.rpartition("/")[0] and topic != _EXIT and (topic.endswith(_REQUIRED) or not is_required):
            return f"rank {rank} reached {topic.removesuffix(_REQUIRED)} instead"
        return f"rank {rank} is busy elsewhere" if is_late and not is_required else ""
