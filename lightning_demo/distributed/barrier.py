"""Finding out whether all ranks have come to the same point, before starting a collective there.

A script may save or evaluate on one rank alone, and one rank's data may run out early.
"""

import time
from collections.abc import Iterator

from lightning_demo.distributed.store import Heartbeat
from lightning_demo.distributed.watchdog import DIFFERENT_PATHS, TICK_SECONDS, Watchdog

_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.05
_RANKS_READ_A_SECOND = 128  # every waiting rank reads every beat, so large jobs look less often
_REQUIRED = "!"


class StoreBarrier:
    """A meeting is a counter on the board. It is held once it reaches the number of ranks, and then for all."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._held = watchdog, 0

    def require(self, occasion: str) -> None:
        """Wait for every rank, or stop the job if one has gone another way."""
        watchdog = self._watchdog
        try:
            absence = self._attend(self._key(occasion + _REQUIRED))
        except RuntimeError:
            watchdog.check()
            absence = "the store on rank 0's machine does not answer"
        if absence:
            watchdog.fail(
                f"Rank {watchdog.rank} reached {occasion} after {watchdog.steps} steps, but {absence}."
                f" {DIFFERENT_PATHS}"
            )

    def propose(self, topic: str) -> bool:
        """Whether every rank has come too. If not, this rank goes on alone."""
        try:
            return not self._watchdog.cause and not self._attend(self._key(topic))
        except RuntimeError:
            return False

    def is_wanted_before_leaving(self, topic: str) -> bool:
        """At the process's end: whether a rank that is still running proposes this meeting."""
        watchdog, key = self._watchdog, self._key(topic)
        watchdog.meeting = leaving = self._key("its end")
        try:
            watchdog.post()
            for _ in _naps(watchdog.patience, TICK_SECONDS):
                if watchdog.store.add(key, 0):
                    return True
                if watchdog.cause or all(
                    beat.has_left or beat.meeting == leaving for beat in watchdog.others().values()
                ):
                    break
        except RuntimeError:
            pass
        return False

    def _key(self, topic: str) -> str:
        return f"meeting/{self._held}/{self._watchdog.steps}/{topic}"

    def _attend(self, key: str) -> str:
        """Nothing if the meeting is held, or else why not."""
        watchdog, store = self._watchdog, self._watchdog.store
        interval = max(TICK_SECONDS, watchdog.size / _RANKS_READ_A_SECOND)
        look_at, level_since = time.monotonic() + interval, time.monotonic()
        absence = f"the others did not come within the timeout of {watchdog.timeout:g} s"
        watchdog.meeting = key
        earlier: dict[int, Heartbeat] = {}
        try:
            count = store.add(key, 1)
            for now in _naps(watchdog.timeout, _LONGEST_NAP):
                if count == watchdog.size or watchdog.cause:
                    break
                if now > look_at:
                    absent = {rank: beat for rank, beat in watchdog.others().items() if beat.meeting != key}
                    if any(beat.steps < watchdog.steps for beat in absent.values()):
                        level_since = now
                    # A silent rank is not busy elsewhere. It may be dead, which the watch decides.
                    waited = {rank: (now - level_since) * (beat != earlier.get(rank)) for rank, beat in absent.items()}
                    reasons = (self._why_absent(key, rank, beat, waited[rank]) for rank, beat in absent.items())
                    if reason := next(filter(None, reasons), ""):
                        absence = reason
                        break
                    look_at, earlier = now + interval, absent
                count = store.add(key, 0)
            if count < watchdog.size and self._withdraw(key):
                watchdog.meeting = ""
                watchdog.post()  # at once, or a rank that comes late would take us to be waiting still
                return absence
        finally:
            watchdog.meeting = ""
        self._held += 1
        return ""

    def _withdraw(self, key: str) -> bool:
        """False if the last rank has come in the meantime."""
        store = self._watchdog.store
        # In turn: a swap that fails returns the same value as one that succeeds, if another rank made it first.
        for _ in _naps(self._watchdog.timeout, _LONGEST_NAP):
            if store.claim(f"{key}/door", str(self._watchdog.rank)) == str(self._watchdog.rank):
                break
        try:
            while (count := store.add(key, 0)) < self._watchdog.size:
                if store.swap(key, str(count), str(count - 1)) == str(count - 1):
                    return True
            return False
        finally:
            store.swap(f"{key}/door", str(self._watchdog.rank), "")

    def _why_absent(self, key: str, rank: int, beat: Heartbeat, waited: float) -> str:
        """Why a rank will not come, if that is clear by now."""
        here, is_required = self._watchdog.here(), key.endswith(_REQUIRED)
        is_overdue = waited > self._watchdog.patience
        if beat.has_left:
            return f"rank {rank} ended after {beat.steps} steps"
        if beat.steps > here.steps:
            return f"rank {rank} has gone on to step {beat.steps}"
        if beat.collectives > here.collectives and (is_overdue or not is_required):
            return f"rank {rank} waits in a collective of the script's after {beat.steps} steps"
        place, _, topic = beat.meeting.rpartition("/")
        # A rank at another proposed meeting will give it up, and one at its end may join us.
        if place == key.rpartition("/")[0] and topic != "its end" and (topic.endswith(_REQUIRED) or not is_required):
            return f"rank {rank} reached {topic.removesuffix(_REQUIRED)}"
        return f"rank {rank} is busy elsewhere" if is_overdue and not is_required else ""


def _naps(seconds: float, longest: float) -> Iterator[float]:
    """The time, at once and then after ever longer naps, until the seconds are up."""
    nap, deadline = _SHORTEST_NAP, time.monotonic() + seconds
    while (now := time.monotonic()) < deadline:
        yield now
        time.sleep(nap)
        nap = min(2 * nap, longest)
