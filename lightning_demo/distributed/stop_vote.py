"""Stops every rank at the same point when one of them asks for it, with no collective."""

import threading
from collections import deque

from lightning_demo.distributed.watchdog import Watchdog


class StopVote:
    """The ranks pass the same numbered points. On a request, each votes for its next one, and all stop at the furthest.

    The watchdog's thread casts the vote, so a rank that is waiting in a collective cannot hold it up.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._store, self._lock = watchdog, watchdog.store, threading.Lock()
        self._requests: deque[str] = deque()
        self._round, self._next_point = 0, 0
        self._reason = ""  # of this round, once this rank has voted
        watchdog.tick_callbacks.append(self._vote)

    def wish(self, reason: str) -> None:
        """Request a stop. Safe in a signal handler."""
        self._requests.append(reason)

    def pass_point(self) -> str:
        """The reason to stop here, which every rank gets at this point, or "" to go on."""
        watchdog = self._watchdog
        watchdog.check()
        if self._requests:
            self._vote()
        with self._lock:
            point = self._next_point
            if not self._reason:
                self._next_point += 1
                return ""
        for _ in watchdog.poll(watchdog.timeout, max_interval=0.01):
            if self._store.add(self._key("votes"), 0) >= watchdog.size:
                break
            watchdog.check()
        else:
            watchdog.fail(
                watchdog.diagnose()
                or f"A rank asked to stop ({self._reason}), but not every rank answered within the `timeout` of"
                f" {watchdog.timeout:g} s. Check the other ranks' logs for one that has hung."
            )
        with self._lock:
            self._next_point += 1
            if point < int(self._store.read(self._key("point"))):
                return ""
            reason, self._reason = self._reason, ""
            self._round += 1
            while reason in self._requests:
                self._requests.remove(reason)
            return reason

    def _key(self, name: str) -> str:
        return f"stop/{self._round}/{name}"

    def _vote(self) -> None:
        if self._reason:
            return
        store, key = self._store, self._key("reason")
        # This is a round trip, so it stays outside the lock, which the training loop takes after every batch.
        reason = store.compare_set(key, "", self._requests[0] if self._requests else "")
        if reason:
            with self._lock:
                if not self._reason and key == self._key("reason"):
                    self._reason, furthest = reason, store.read(self._key("point"))
                    while not furthest or int(furthest) < self._next_point:
                        furthest = store.compare_set(self._key("point"), furthest, str(self._next_point))
                    store.add(self._key("votes"), 1)
