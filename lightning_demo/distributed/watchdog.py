"""Turns a hang into an error that names its cause. docs/failures.md lists what is detected, and how soon."""

import ctypes
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, Protocol

import torch.distributed as dist

from lightning_demo.distributed.store import Heartbeat, Store
from lightning_demo.torch_patches import collectives_begun

TICK_SECONDS = 0.25
_MAX_HEARTBEAT_TIMEOUT = 300  # a healthy rank only misses heartbeats while a call holds the GIL
_HEARTBEAT_TIMEOUT_AFTER_SIGTERM = 5
_MAX_GRACE_PERIOD = 60
_DIAGNOSIS_SECONDS = 2  # for a failing rank's error to reach the store, and a live rank's heartbeat to advance
_EXIT_SECONDS = 15

SAME_STEPS_ADVICE = (
    "Every rank must take the same number of optimizer steps, and must reach validation and the script's own"
    " collectives after the same step. Give all ranks the same number of batches."
)
_RESTART_ADVICE = "Check the logs on that machine, then resume from the last checkpoint."
STORE_UNREACHABLE = (
    "The process group's key-value store does not answer, so rank 0 was killed or its machine cannot be reached."
    f" {_RESTART_ADVICE}"
)


class JobFailed(RuntimeError):
    """Another rank has failed, or the ranks wait for each other in different places."""


class Clock(Protocol):
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Watchdog:
    """A thread on each rank that sends heartbeats, checks the next rank's, and shares the job's first failure.

    ``store`` defaults to the process group's. A test passes its own with a ``clock``, and calls :meth:`tick` itself.
    """

    def __init__(
        self, name: str, rank: int, size: int, timeout: float, store: dist.Store | None = None, clock: Clock = time
    ) -> None:
        self.rank, self.size, self.timeout, self.clock = rank, size, timeout, clock
        # How long a suspected deadlock must last, and how long the main thread gets to act on a failure.
        self.grace_period = min(timeout / 4, _MAX_GRACE_PERIOD)
        self._heartbeat_timeout = min(timeout / 2, _MAX_HEARTBEAT_TIMEOUT)
        self.store = Store(name, self._heartbeat_timeout, store)
        self.steps, self.barrier = 0, ""
        self.cause = ""  # of the job's failure, once this rank knows it
        self.is_armed = True  # while training; afterwards the ranks need not stay in step
        self.tick_callbacks: list[Callable[[], None]] = []
        self._first_collective, self._heartbeats_sent, self._has_exited = collectives_begun(), 0, False
        self._last_seen = Heartbeat(), Heartbeat()  # this rank's and the next rank's
        self._last_heartbeat_at = self._last_progress_at = clock.monotonic()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="lightning-demo watchdog", daemon=True)
        self.send_heartbeat()

    def start(self) -> None:
        """Call it once every rank has built its watchdog."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_DIAGNOSIS_SECONDS)

    def hurry(self) -> None:
        """Shorten the heartbeat timeout: a launcher sends SIGTERM when a rank has died, and waits for the rest."""
        self._heartbeat_timeout = min(self._heartbeat_timeout, _HEARTBEAT_TIMEOUT_AFTER_SIGTERM)

    def heartbeat(self) -> Heartbeat:
        collectives = collectives_begun() - self._first_collective
        return Heartbeat(self._heartbeats_sent, self.steps, collectives, self.barrier, self._has_exited)

    def send_heartbeat(self) -> None:
        with self._lock:
            self._heartbeats_sent += 1
            self.store.write_heartbeat(self.rank, self.heartbeat())

    def peers(self) -> dict[int, Heartbeat]:
        return self.store.read_heartbeats(rank for rank in range(self.size) if rank != self.rank)

    def poll(self, seconds: float, max_interval: float = TICK_SECONDS) -> Iterator[float]:
        """Yield the time at once, and then with exponential backoff until ``seconds`` have passed."""
        interval, deadline = 0.001, self.clock.monotonic() + seconds
        while (now := self.clock.monotonic()) < deadline:
            yield now
            self.clock.sleep(interval)
            interval = min(2 * interval, max_interval)

    def begin_step(self) -> None:
        self.check()
        self.steps += 1

    def check(self) -> None:
        """Raise the job's failure in the main thread, if there is one."""
        if self.cause:
            self.fail(self.cause)

    def check_unless_raised(self) -> None:
        """Like :meth:`check`, but read the store first, and spare a script that is already handling a failure."""
        if self.is_armed:
            with suppress(RuntimeError):
                self.cause = self.cause or self.store.read("failure")
            self.check()

    def fail(self, cause: str) -> NoReturn:
        self.sound(cause)
        self.is_armed = False
        raise JobFailed(self.cause)

    def sound(self, cause: str) -> None:
        """Publish a failure to every rank. The first cause is kept, since the later ones follow from it."""
        if not self.cause:
            with suppress(RuntimeError):
                cause = self.store.compare_set("failure", "", cause)
            self.cause = cause

    def report(self, error: BaseException) -> None:
        """Publish an error of this rank's main thread. If the real cause lies elsewhere, print that."""
        self.is_armed = False
        if isinstance(error, JobFailed) or self.cause:
            return
        own = f"Rank {self.rank} failed with {type(error).__name__}: {error}"[:2000]
        lost_peer = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo", "NCCL"))
        self.sound((self._diagnose() if lost_peer else "") or own)
        if self.cause != own:
            self._print(self.cause)

    def wait(self, work: Any, blocks_host: bool) -> None:
        """Wait for one of our collectives. Where that blocks the host, a failure of the job ends the wait."""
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
            self.fail(self._diagnose() or f"A collective failed on rank {self.rank} in step {self.steps}: {error}")

    def leave(self) -> None:
        """Call it as the process exits."""
        self.stop()
        self._has_exited = True
        with suppress(RuntimeError):
            self.send_heartbeat()
            # The store may go down with this process, and a launcher kills the others as soon as it has exited.
            for _ in self.poll(2 * _DIAGNOSIS_SECONDS if self.cause else 0):
                if all(peer.has_exited for peer in self.peers().values()):
                    break
        if self.cause:
            # A group with an abandoned collective blocks in its destructor, where no Python thread can help.
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))

    def tick(self) -> None:
        """One round of the thread's work. It sets :attr:`cause` if the job has failed."""
        self.send_heartbeat()
        peer = (self.rank + 1) % self.size
        cause, ours, theirs = self.store.read("failure"), self.heartbeat(), self.store.read_heartbeats([peer])[peer]
        for callback in self.tick_callbacks:
            callback()
        now, (ours_before, theirs_before) = self.clock.monotonic(), self._last_seen
        self._last_seen = ours, theirs
        if theirs.number != theirs_before.number or theirs.has_exited:
            self._last_heartbeat_at = now
        if (ours[1:], theirs[1:]) != (ours_before[1:], theirs_before[1:]):  # every field but the number
            self._last_progress_at = now
        if self.is_armed and not cause:
            if now - self._last_heartbeat_at > self._heartbeat_timeout:
                cause = _describe_dead_rank(peer, theirs)
            elif now - self._last_progress_at > self.grace_period:
                cause = _describe_deadlock({self.rank: ours, peer: theirs})
        if cause:
            self.sound(cause)
            if self.is_armed:
                self._print(self.cause)

    def _run(self) -> None:
        with suppress(RuntimeError):  # the store is gone, as it also is when rank 0 has simply finished first
            while not (self._stopped.wait(TICK_SECONDS) or self.cause):
                self.tick()
            # The main thread may be out of reach: in the script's own collective, or waiting for the GPU.
            if not self._stopped.wait(self.grace_period) and self.is_armed:
                self._print(f"The job has failed and this process is blocked, so it is being ended. {self.cause}")
                os._exit(1)

    def _diagnose(self) -> str:
        """Why a collective failed, or "" if the store does not show it."""
        try:
            before = self.peers()
            for _ in self.poll(_DIAGNOSIS_SECONDS):
                if self.store.read("failure"):
                    break
            if cause := self.store.read("failure"):
                return cause
            after = self.peers()
        except RuntimeError:
            return self.cause or STORE_UNREACHABLE
        waiting = f"while rank {self.rank} waited for it in step {self.steps}"
        for rank, peer in after.items():
            if peer.has_exited:
                return f"Rank {rank} exited after {peer.steps} steps, {waiting}. {SAME_STEPS_ADVICE}"
            if peer.number == before[rank].number:
                return _describe_dead_rank(rank, peer)
        rank, slowest = min(after.items(), key=lambda item: item[1].steps)
        if slowest.steps >= self.steps:
            return ""
        return _describe_deadlock({self.rank: self.heartbeat(), rank: slowest}) or (
            f"Rank {rank} is stuck after {slowest.steps} steps, {waiting}. If it is only slow, as when it downloads"
            f" data, raise the `timeout` option, which is {self.timeout:g} s."
        )

    def _print(self, message: str) -> None:
        print(f"lightning-demo, rank {self.rank}: {message}", file=sys.stderr, flush=True)


def _describe_dead_rank(rank: int, last: Heartbeat) -> str:
    return (
        f"Rank {rank} has stopped answering after {last.steps} steps, so it was killed or its machine cannot be"
        f" reached. {_RESTART_ADVICE}"
    )


def _describe_deadlock(pair: dict[int, Heartbeat]) -> str:
    """A rank that is ahead in steps cannot be behind in collectives, unless the two took different code paths."""
    (behind_rank, behind), (ahead_rank, ahead) = sorted(pair.items(), key=lambda item: item[1].steps)
    if ahead.steps > behind.steps and ahead.collectives < behind.collectives:
        return (
            f"Rank {behind_rank} is waiting in a collective that the script started after {behind.steps} steps, but"
            f" rank {ahead_rank} skipped it and went on to step {ahead.steps}. {SAME_STEPS_ADVICE}"
        )
    return ""
