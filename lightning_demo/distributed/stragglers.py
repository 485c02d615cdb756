"""Which rank the others wait for. It is the one that waits least itself."""

import time

from lightning_demo.distributed.watchdog import Watchdog

_EVERY_SECONDS = 1.0
_MEMORY_STEPS = 100


class Stragglers:
    """The watch's thread posts this rank's mean wait, and on rank 0 compares everyone's. There is no collective."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.figures: dict[str, float] = {}
        self._watchdog, self._due_at = watchdog, 0.0
        self._steps, self._total, self._mean = 0, 0.0, 0.0
        watchdog.chores.append(self._compare)

    def note_step(self, total_wait: float) -> None:
        self._steps += 1
        self._mean += (max(total_wait - self._total, 0) - self._mean) / min(self._steps, _MEMORY_STEPS)
        self._total = total_wait

    def _compare(self) -> None:
        watchdog, now = self._watchdog, time.monotonic()
        if self._steps and now >= self._due_at:
            self._due_at = now + _EVERY_SECONDS
            watchdog.store.write(f"wait/{watchdog.rank}", str(self._mean))
            if watchdog.rank == 0 and (
                posted := watchdog.store.read_all([f"wait/{rank}" for rank in range(watchdog.size)])
            ):
                waits = list(map(float, posted))
                self.figures = {
                    "comm/slowest_rank": float(waits.index(min(waits))),
                    "comm/slowest_lag_seconds": max(waits) - min(waits),
                }
