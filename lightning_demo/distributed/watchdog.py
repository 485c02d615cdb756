"""The side channel that turns a hang into an error with its real cause.

A thread on each rank posts where the rank is, reads the alarm, and looks at the next rank. docs/failures.md lists
what it finds, and how soon.
"""

import ctypes
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from lightning_demo.distributed.store import Heartbeat, Store
from lightning_demo.torch_patches import collectives_begun

TICK_SECONDS = 0.25
_MOST_SILENCE_SECONDS = 300  # a healthy rank's thread is only silent while a call holds the interpreter's lock
_SILENCE_AFTER_SIGTERM_SECONDS = 5
_MOST_PATIENCE_SECONDS = 60
_INQUIRY_SECONDS = 2  # for a dying rank's last words to arrive, and a living rank's beat to move
_EXIT_SECONDS = 15

DIFFERENT_PATHS = (
    "Every rank must take the same number of optimizer steps, and reach validation and the script's collectives"
    " after the same step. Give all ranks the same number of batches."
)


class JobFailed(RuntimeError):
    """Another rank has failed, or the ranks wait for each other in different places."""


class Watchdog:
    def __init__(self, name: str, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        # How long a standstill that looks like a deadlock must last, and how long a rank gets to act on an alarm.
        self.patience = min(timeout / 4, _MOST_PATIENCE_SECONDS)
        self._silence = min(timeout / 2, _MOST_SILENCE_SECONDS)
        self.store = Store(name, rank, self._silence)
        self.steps, self.meeting = 0, ""
        self.cause = ""  # the alarm, once this rank knows of it
        self.is_cut_off = False  # the store is gone, as it also is when rank 0 has simply finished first
        self.is_armed = True  # while training; afterwards the ranks may go their own ways
        self.chores: list[Callable[[], None]] = []
        self._first_collective, self._beats_posted, self._has_left = collectives_begun(), 0, False
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="lightning-demo watch", daemon=True)
        self.post()

    def start(self) -> None:
        """Call it once every rank has built its watch."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_INQUIRY_SECONDS)

    def hurry(self) -> None:
        """A launcher sends SIGTERM when a rank has died, and waits for the rest to end before it restarts them."""
        self._silence = min(self._silence, _SILENCE_AFTER_SIGTERM_SECONDS)

    def here(self) -> Heartbeat:
        collectives = collectives_begun() - self._first_collective
        return Heartbeat(self._beats_posted, self.steps, collectives, self.meeting, self._has_left)

    def post(self) -> None:
        with self._lock:
            self._beats_posted += 1
            self.store.post(self.here())

    def others(self) -> dict[int, Heartbeat]:
        return self.store.beats(rank for rank in range(self.size) if rank != self.rank)

    def begin_step(self) -> None:
        self.check()
        self.steps += 1

    def check(self) -> None:
        """Raise the alarm's cause in the main thread."""
        if self.cause:
            self.is_armed = False
            raise JobFailed(self.cause)

    def check_unless_raised(self) -> None:
        """Like :meth:`check`, with the latest news, but not for a script that is already handling a failure."""
        if self.is_armed:
            with suppress(RuntimeError):
                self.cause = self.cause or self.store.read("alarm")
            self.check()

    def fail(self, cause: str) -> NoReturn:
        self.sound(cause)
        self.is_armed = False
        raise JobFailed(self.cause)

    def sound(self, cause: str) -> None:
        """Tell every rank. The first cause stands, since the later ones follow from it."""
        if not self.cause:
            with suppress(RuntimeError):
                cause = self.store.claim("alarm", cause)
            self.cause = cause

    def report(self, error: BaseException) -> None:
        """This rank's main thread has raised. If the real cause lies elsewhere, print it."""
        self.is_armed = False
        if isinstance(error, JobFailed) or self.cause:
            return
        own = f"Rank {self.rank} failed with {type(error).__name__}: {error}"[:2000]
        # A collective that lost its peer is an effect.
        lost_peer = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo", "NCCL"))
        self.sound((self._inquire() if lost_peer else "") or own)
        if self.cause != own:
            self._say(self.cause)

    def wait(self, work: Any, blocks_host: bool) -> None:
        """Wait for one of our collectives. Where that blocks the host, an alarm ends the wait."""
        if not blocks_host:
            work.wait()
            return
        while True:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=TICK_SECONDS))
            if work.is_completed():
                break
            if self.cause:
                # Never freed: gloo's thread would abort the process if it freed Python's tensors during the exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(work))
                self.check()
        try:
            work.wait()
        except RuntimeError as error:
            self.fail(self._inquire() or f"Rank {self.rank}'s exchange in step {self.steps} failed: {error}")

    def leave(self) -> None:
        """The process is ending."""
        self.stop()
        self._has_left = True
        with suppress(RuntimeError):
            self.post()
            # The store may go down with this process, and a launcher kills the others as soon as it has ended.
            deadline = time.monotonic() + (2 * _INQUIRY_SECONDS if self.cause else 0)
            while time.monotonic() < deadline and not all(beat.has_left for beat in self.others().values()):
                time.sleep(TICK_SECONDS)
        if self.cause:
            # A group with an abandoned collective blocks in its destructor, where no Python thread can help.
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))

    def _run(self) -> None:
        neighbour = (self.rank + 1) % self.size
        last, heard_at, moved_at = (Heartbeat(), Heartbeat()), time.monotonic(), time.monotonic()
        while not (self._stopped.wait(TICK_SECONDS) or self.cause):
            try:
                self.post()
                alarm, ours, theirs = self.store.read("alarm"), self.here(), self.store.beats([neighbour])[neighbour]
                for chore in self.chores:
                    chore()
            except RuntimeError:
                self.is_cut_off = True
                return
            now = time.monotonic()
            if theirs.number != last[1].number or theirs.has_left:
                heard_at = now
            if (ours[1:], theirs[1:]) != (last[0][1:], last[1][1:]):
                moved_at = now
            last = ours, theirs
            if self.is_armed and not alarm:
                if now - heard_at > self._silence:
                    alarm = _silent(neighbour, theirs)
                elif now - moved_at > self.patience:
                    alarm = _crossed({self.rank: ours, neighbour: theirs})
            if alarm:
                self.sound(alarm)
                if self.is_armed:
                    self._say(self.cause)
        # The main thread may be stuck where it cannot be reached: in the script's collective, or waiting for the GPU.
        if not self._stopped.wait(self.patience) and self.is_armed:
            self._say(f"Ending this process, which did not stop by itself. {self.cause}")
            os._exit(1)

    def _inquire(self) -> str:
        """Why a collective failed, if the board shows it."""
        try:
            before, deadline = self.others(), time.monotonic() + _INQUIRY_SECONDS
            while not (alarm := self.store.read("alarm")) and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)
            after = self.others()
        except RuntimeError:
            return self.cause or "The store on rank 0's machine does not answer: rank 0 was killed, or is cut off."
        if alarm:
            return alarm
        for rank, beat in after.items():
            if beat.has_left:
                return (
                    f"Rank {rank} ended after {beat.steps} steps, while rank {self.rank} waited for it in step"
                    f" {self.steps}. {DIFFERENT_PATHS}"
                )
            if beat.number == before[rank].number:
                return _silent(rank, beat)
        slowest = min(after, key=lambda rank: after[rank].steps)
        if after[slowest].steps < self.steps:
            return _crossed({self.rank: self.here(), slowest: after[slowest]}) or (
                f"Rank {slowest} is stuck after {after[slowest].steps} steps, while rank {self.rank} waited for it in"
                f" step {self.steps}. If it is only slow, raise `timeout`, which is {self.timeout:g} s."
            )
        return ""

    def _say(self, message: str) -> None:
        print(f"lightning-demo, rank {self.rank}: {message}", file=sys.stderr, flush=True)


def _silent(rank: int, beat: Heartbeat) -> str:
    return f"Rank {rank} has stopped answering, after {beat.steps} steps: it was killed, or its machine is cut off."


def _crossed(pair: dict[int, Heartbeat]) -> str:
    """A rank that is further on in steps cannot be behind in collectives, unless the two took different paths."""
    (short, behind), (long, ahead) = sorted(pair.items(), key=lambda item: item[1].steps)
    if ahead.steps > behind.steps and ahead.collectives < behind.collectives:
        return (
            f"Rank {short} waits in a collective of the script's after {behind.steps} steps, while rank {long} has"
            f" gone on to step {ahead.steps}. {DIFFERENT_PATHS}"
        )
    return ""
