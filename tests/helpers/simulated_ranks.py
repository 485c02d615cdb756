"""The watchdogs of a whole job in one thread, over an in-memory store and a clock that the test advances."""

import torch.distributed as dist

from lightning_demo.distributed.watchdog import TICK_SECONDS, Watchdog


class _UnreachableStore:
    """Stands in for the connection to a store that has gone."""

    def __getattr__(self, name):
        raise dist.DistNetworkError("Connection reset by peer")


class SimulatedRank(Watchdog):
    """There is no process group here, so the test says how many collectives the script has started."""

    collectives = 0

    def heartbeat(self):
        return super().heartbeat()._replace(collectives=self.collectives)

    def lose_store(self):
        self.store._store = _UnreachableStore()


class SimulatedJob:
    """It is also the ranks' clock: while one of them sleeps, every live rank ticks as its thread would."""

    def __init__(self, size, timeout):
        self.now, self._next_tick, self._events = 0.0, TICK_SECONDS, []
        store = dist.HashStore()
        self.ranks = [SimulatedRank("test", rank, size, timeout, store, clock=self) for rank in range(size)]
        self._ticking = list(self.ranks)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        end = self.now + seconds
        while self._next_tick <= end:
            self.now, self._next_tick = self._next_tick, self._next_tick + TICK_SECONDS
            for rank in self._ticking:
                if not rank.cause:
                    rank.tick()
            while self._events and self._events[0][0] <= self.now:
                self._events.pop(0)[1]()
        self.now = max(self.now, end)

    def at(self, seconds, action):
        """Do something, such as another rank's call, once the clock has reached that time."""
        self._events = sorted([*self._events, (seconds, action)], key=lambda event: event[0])

    def set_progress(self, steps, collectives=None):
        for rank, count, started in zip(self.ranks, steps, collectives or [0] * len(steps), strict=True):
            rank.steps, rank.collectives = count, started
            rank.send_heartbeat()

    def suspend(self, seconds):
        self.now, self._next_tick = self.now + seconds, self._next_tick + seconds

    def kill(self, rank):
        self._ticking.remove(self.ranks[rank])

    def exit(self, rank):
        self.kill(rank)
        self.ranks[rank].leave()

    def lose_store(self):
        self._ticking = []
        for rank in self.ranks:
            rank.lose_store()

    @property
    def causes(self):
        return [rank.cause for rank in self.ranks]
