"""Finds the rank that the others wait for. It is the one that waits least itself."""

from lightning_demo.distributed.watchdog import Watchdog

_INTERVAL_SECONDS, _AVERAGED_STEPS = 1.0, 100


class Stragglers:
    """The watchdog's thread publishes this rank's mean wait, and on rank 0 compares them all, with no collective."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.figures: dict[str, float] = {}
        self._watchdog, self._due_at = watchdog, 0.0
        self._steps, self._total, self._mean = 0, 0.0, 0.0
        watchdog.tick_callbacks.append(self._compare)

    def note_step(self, total_wait: float) -> None:
        self._steps += 1
        self._mean += (max(total_wait - self._total, 0) - self._mean) / min(self._steps, _AVERAGED_STEPS)
        self._total = total_wait

    def _compare(self) -> None:
        watchdog, now = self._watchdog, self._watchdog.clock.monotonic()
        if self._steps and now >= self._due_at:
            self._due_at = now + _INTERVAL_SECONDS
            watchdog.store.write(f"wait/{watchdog.rank}", str(self._mean))
            keys = [f"wait/{rank}" for rank in range(watchdog.size)] if watchdog.rank == 0 else []
            waits = list(map(float, watchdog.store.read_all(keys))) if keys else []
            if waits:
                slowest, lag = waits.index(min(waits)), max(waits) - min(waits)
                self.figures = {"comm/slowest_rank": float(slowest), "comm/slowest_lag_seconds": lag}
