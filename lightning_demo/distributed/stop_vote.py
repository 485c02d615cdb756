"""Stopping every rank at the same point, on one rank's wish, with no collective."""

import threading
import time
from collections import deque

from lightning_demo.distributed.watchdog import Watchdog

_NAP_SECONDS = 0.01


class StopVote:
    """The ranks pass the same numbered points. Once a wish is posted, each rank offers the next point that it will
    reach, and all stop at the furthest.

    The watch's thread makes the offer, so a rank that waits in an exchange cannot hold up the vote.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._wishes: deque[str] = deque()
        self._lock = threading.Lock()
        self._round, self._next_point = 0, 0
        self._reason = ""  # of this round, once our offer is in
        watchdog.chores.append(self._offer)

    def wish(self, reason: str) -> None:
        """Safe in a signal handler."""
        self._wishes.append(reason)

    def pass_point(self) -> str:
        """The reason to stop here, which every rank gets at this point, or nothing."""
        watchdog = self._watchdog
        watchdog.check()
        if self._wishes:
            self._offer()
        with self._lock:
            point = self._next_point
            if not self._reason:
                self._next_point += 1
                return ""
        deadline = time.monotonic() + watchdog.timeout
        while watchdog.store.add(self._key("offers"), 0) < watchdog.size:
            if time.monotonic() > deadline:
                watchdog.fail(f"Not every rank answered the request to stop ({self._reason}).")
            watchdog.check()
            time.sleep(_NAP_SECONDS)
        with self._lock:
            self._next_point += 1
            if point < int(watchdog.store.read(self._key("point"))):
                return ""
            reason, self._reason = self._reason, ""
            self._round += 1
            while reason in self._wishes:
                self._wishes.remove(reason)
            return reason

    def _key(self, name: str) -> str:
        return f"stop/{self._round}/{name}"

    def _offer(self) -> None:
        if self._reason:
            return
        store, key = self._watchdog.store, self._key("reason")
        # Outside the lock, which the training loop takes after every batch: this is a round trip.
        reason = store.claim(key, self._wishes[0] if self._wishes else "")
        if reason:
            with self._lock:
                if not self._reason and key == self._key("reason"):
                    self._reason, furthest = reason, store.read(self._key("point"))
                    while not furthest or int(furthest) < self._next_point:
                        furthest = store.swap(self._key("point"), furthest, str(self._next_point))
                    store.add(self._key("offers"), 1)
