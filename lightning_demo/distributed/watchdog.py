"""Turns a hang into an error that names its cause. docs/troubleshooting.md lists what is detected."""

import ctypes
import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from lightning_demo.distributed.liveness import LivenessProbe
from lightning_demo.distributed.store import Heartbeat, Store, StoreTimeoutError
from lightning_demo.torch_patches import collectives_begun

TICK_SECONDS = 0.25
_TICKS_A_SECOND = 50  # of all ranks together, as the store is on the slow link
_MAX_SECONDS_TO_WARNING = 300
_SILENCE_AFTER_SIGTERM = _STORE_SECONDS_WHEN_ENDING = 5
_MAX_GRACE_PERIOD = 60
_DIAGNOSIS_SECONDS = 2  # for a failing rank's error to reach the store, and a live rank's heartbeat to advance
_EXIT_SECONDS = 15

SAME_STEPS_ADVICE = (
    "Every rank must take the same number of optimizer steps, and must reach validation and the script's own"
    " collectives after the same step. Give all ranks the same number of batches. If a rank skips a step, it must"
    " call zero_grad() before its next collective."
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


class Peers(Protocol):
    """The ranks of a job that goes on without those that it loses."""

    @property
    def live(self) -> list[int]: ...
    @property
    def staying(self) -> int: ...
    def make_store(self) -> Store: ...
    def drop_silent(self) -> None: ...
    def close(self, why: str) -> None: ...


class Watchdog:
    """A thread on each rank that sends heartbeats, checks the next rank's, and shares the job's first failure.

    A silent rank only earns a warning, as it may be suspended or hold the GIL. As under DDP, the job fails once a rank
    has waited for it for ``timeout``. With ``peers``, a rank that is silent, or fails by itself, only leaves the job.

    ``store`` defaults to the process group's. A test passes its own with a ``clock``, and calls :meth:`tick` itself.
    """

    def __init__(
        self,
        name: str,
        rank: int,
        size: int,
        timeout: float,
        store: dist.Store | None = None,
        clock: Clock = time,
        peers: Peers | None = None,
    ) -> None:
        self.rank, self.size, self.timeout, self.clock = rank, size, timeout, clock
        # How long a suspected deadlock must last, and how long the main thread gets to act on a failure.
        self.grace_period = min(timeout / 4, _MAX_GRACE_PERIOD)
        self.interval = max(TICK_SECONDS, size / _TICKS_A_SECOND)  # between two ticks
        self._peers, self._own_error = peers, ""
        self.store = Store(name, timeout, store) if peers is None else peers.make_store()
        self.steps, self.sharded_passes, self.barrier = 0, 0, ""
        self.cause = ""  # of the job's failure, once this rank knows it
        self.is_armed = True  # while training; afterwards the ranks need not stay in step
        self.tick_callbacks: list[Callable[[], None]] = []
        self._first_collective, self._heartbeats_sent, self._has_exited = collectives_begun(), 0, False
        self._last_seen = Heartbeat(), Heartbeat()  # this rank's and the next rank's
        self._silent_ticks = self._unchanged_ticks = 0  # not seconds, which also pass while this rank is suspended
        self._is_hurried = self._has_warned = self._is_leaving = False
        self._device_has_caught_up: Callable[[], bool] = lambda: True
        # As the latest step began: the script's collectives so far, and a test of whether the GPU has got that far.
        self._before_step: tuple[int, Callable[[], bool]] = 0, lambda: True
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="lightning-demo watchdog", daemon=True)
        self.send_heartbeat()

    @cached_property
    def liveness(self) -> LivenessProbe:
        return LivenessProbe()

    @property
    def successor(self) -> int:
        if self._peers is None:
            return (self.rank + 1) % self.size
        others = self._others
        return next((rank for rank in others if rank > self.rank), others[0] if others else self.rank)

    @property
    def _others(self) -> list[int]:
        return [rank for rank in (range(self.size) if self._peers is None else self._peers.live) if rank != self.rank]

    def start(self) -> None:
        """Call it once every rank has built its watchdog."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(_DIAGNOSIS_SECONDS)

    def hurry(self) -> None:
        """Take a silent rank for dead soon: a launcher sends SIGTERM when one has died, and waits for the rest."""
        self._is_hurried = self._peers is None
        self._stop_waiting_for_store()

    def heartbeat(self) -> Heartbeat:
        collectives = collectives_begun() - self._first_collective
        return Heartbeat(
            self._heartbeats_sent, self.steps, collectives, self.barrier, self._has_exited, self.sharded_passes
        )

    def send_heartbeat(self) -> None:
        with self._lock:
            self._heartbeats_sent += 1
            self.store.write_heartbeat(self.rank, self.heartbeat())

    def read_successor(self) -> Heartbeat:
        (heartbeat,) = self.store.read_heartbeats([self.successor]).values()
        return heartbeat

    def describe_killed_successor(self) -> str:
        """Empty unless the next rank's process is known to be gone. A collective would have noticed that by itself."""
        if not self._silent_ticks or not self.liveness.peer_has_ended():
            return ""
        last = self.read_successor()
        return "" if last.has_exited else _describe_dead_rank(self.successor, last)

    def poll(self, seconds: float, max_interval: float = TICK_SECONDS) -> Iterator[float]:
        """Yield the seconds waited, at once and then with exponential backoff. Large jobs poll less often.

        Time during which this process was suspended does not count.
        """
        interval, waited = max(0.001, self.size / 1000), 0.0
        longest = max(max_interval, 8 * interval)
        while waited < seconds:
            began = self.clock.monotonic()
            yield waited
            self.clock.sleep(interval)
            waited += min(self.clock.monotonic() - began, interval + 1)
            interval = min(2 * interval, longest)

    def begin_step(self) -> None:
        self.check()
        self.steps += 1
        self._before_step = self.heartbeat().collectives, _mark_device()

    def check(self) -> None:
        """Raise the job's failure in the main thread, if there is one."""
        if self.cause:
            self.fail(self.cause)

    def check_unless_raised(self) -> None:
        """Like :meth:`check`, but read the store first, and spare a script that is already handling a failure."""
        if self.is_armed:
            try:
                self.cause = self.cause or self.store.read("failure")
            except RuntimeError:
                self.fail(STORE_UNREACHABLE)
            self.check()

    def fail(self, cause: str) -> NoReturn:
        self._disarm()
        self.sound(cause)
        raise JobFailed(self.cause)

    def sound(self, cause: str) -> None:
        """Publish a failure to every rank. The first cause is kept, since the later ones follow from it."""
        self._stop_waiting_for_store()
        if not self.cause:
            with suppress(RuntimeError):
                cause = self.store.compare_set("failure", "", cause)
            self.cause = cause

    def report(self, error: BaseException) -> None:
        """Publish an error of this rank's main thread. If the real cause lies elsewhere, print that."""
        self._disarm()
        if isinstance(error, JobFailed) or self.cause:
            return
        if self._peers is not None:
            self._own_error = self.describe_own_end(error)
            return
        own = f"Rank {self.rank} failed with {type(error).__name__}: {error}"[:2000]
        lost_peer = isinstance(error, RuntimeError) and any(word in str(error) for word in ("gloo", "NCCL"))
        self.sound((self.diagnose() if lost_peer else "") or own)
        if self.cause != own:
            self._print(self.cause)

    def report_signal(self, name: str) -> None:
        """The process is about to end on it."""
        if self._peers is not None:
            self._own_error = f"it has received {name}"
        else:  # from a thread, as the signal may have interrupted a call to the store
            threading.Thread(target=self.sound, args=(f"Rank {self.rank} received {name}.",)).start()

    def describe_own_end(self, error: BaseException | None) -> str:
        """For peers that go on. Empty if this rank has simply finished."""
        return self._own_error or (f"it failed with {type(error).__name__}: {error}"[:500] if error else "")

    def arm(self) -> None:
        """Another fit begins."""
        self.is_armed, self._own_error = True, ""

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
            self.fail(self.diagnose() or f"A collective failed on rank {self.rank} in step {self.steps}: {error}")

    def are_all_leaving(self) -> bool:
        """Say that this rank has run out of script, and learn whether all have."""
        was_leaving, self._is_leaving = self._is_leaving, True
        return self.store.add("leaving", not was_leaving) >= (self.size if self._peers is None else self._peers.staying)

    def leave(self) -> None:
        """Call it as the process exits."""
        self._stop_waiting_for_store()
        self.stop()
        self._has_exited = True
        with suppress(RuntimeError):
            self.send_heartbeat()
            # The store may go down with this process, and a launcher kills the others as soon as it has exited.
            self.are_all_leaving()
            for _ in self.poll(2 * self._diagnosis_seconds if self.cause else 0):
                if self.are_all_leaving():
                    break
        if self._peers is not None:
            self._peers.close(self._own_error)
        if self.cause:
            # A group with an abandoned collective blocks in its destructor, where no Python thread can help.
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))

    def tick(self) -> None:
        """One round of the thread's work. It sets :attr:`cause` if the job has failed."""
        self.send_heartbeat()
        if self._peers is not None:
            self._peers.drop_silent()
        cause, ours, theirs = self.store.read("failure"), self.heartbeat(), self.read_successor()
        for callback in self.tick_callbacks:
            callback()
        (ours_before, theirs_before), self._last_seen = self._last_seen, (ours, theirs)
        is_silent = theirs.number == theirs_before.number and not theirs.has_exited
        is_unchanged = (ours[1:], theirs[1:]) == (ours_before[1:], theirs_before[1:])  # every field but the number
        self._silent_ticks = (self._silent_ticks + 1) * is_silent
        self._unchanged_ticks = (self._unchanged_ticks + 1) * is_unchanged
        if self.is_armed and not cause:
            silent_seconds = self._silent_ticks * self.interval
            if self._is_hurried and silent_seconds > max(_SILENCE_AFTER_SIGTERM, 2 * self.interval):
                cause = _describe_dead_rank(self.successor, theirs)
            elif self._unchanged_ticks * self.interval > self.grace_period:
                cause = _describe_deadlock({self.rank: ours, self.successor: theirs})
                cause = cause or self._describe_stuck_gpu(theirs)
            if self._peers is None:
                self._warn_of_silence(f"Rank {self.successor}", silent_seconds)
        if cause:
            self.sound(cause)
            if self.is_armed:
                self._print(self.cause)

    def _run(self) -> None:
        has_store = True
        while not (self._stopped.wait(self.interval) or self.cause):
            try:
                if has_store:
                    self.tick()
            except StoreTimeoutError:
                if self.is_armed and self._is_hurried:
                    self.sound(STORE_UNREACHABLE)
                elif self.is_armed:
                    self._warn_of_silence("The key-value store on rank 0's machine", self.store.silent_seconds)
            except RuntimeError:  # the store is gone, as it also is when rank 0 has simply finished first
                has_store = False
        # The main thread may be out of reach: in the script's own collective, or waiting for the GPU. That includes
        # the framework's teardown, which waits behind any collective that the GPU has not finished.
        if not self._stopped.wait(self.grace_period) and (self.is_armed or not self._device_has_caught_up()):
            self._print(f"The job has failed and this process is blocked, so it is being ended. {self.cause}")
            os._exit(1)

    def _describe_stuck_gpu(self, successor: Heartbeat) -> str:
        """Under NCCL, a rank goes on to its next steps while its GPU waits in a collective that the others skipped."""
        collectives, device_has_begun_step = self._before_step
        if successor.steps < self.steps or successor.collectives >= collectives or device_has_begun_step():
            return ""
        return (
            f"Rank {self.rank}'s GPU is waiting in a collective that the script started before step {self.steps}, but"
            f" rank {self.successor} skipped it and went on to step {successor.steps}. {SAME_STEPS_ADVICE}"
        )

    def _warn_of_silence(self, who: str, seconds: float) -> None:
        is_long = seconds > max(min(self.timeout / 2, _MAX_SECONDS_TO_WARNING), 2 * self.interval)
        if is_long and not self._has_warned:
            self._print(
                f"{who} has not answered for {seconds:.0f} s. It may be killed, cut off, or only busy. The job ends if"
                f" a rank has to wait for it for longer than the `timeout` of {self.timeout:g} s."
            )
        self._has_warned = is_long

    def _disarm(self) -> None:
        """The main thread has taken up a failure."""
        self.is_armed = False
        self._device_has_caught_up = _mark_device()

    def _stop_waiting_for_store(self) -> None:
        self.store.timeout = min(self.store.timeout, _STORE_SECONDS_WHEN_ENDING)

    @property
    def _diagnosis_seconds(self) -> float:
        return max(_DIAGNOSIS_SECONDS, 2 * self.interval)

    def _await_failure(self, seconds: float) -> str:
        return next(filter(None, (self.store.read("failure") for _ in self.poll(seconds))), "")

    def diagnose(self) -> str:
        """Why a wait for the other ranks failed, or "" if the store does not show it."""
        self._stop_waiting_for_store()
        seconds, others = self._diagnosis_seconds, self._others
        if not others:
            return ""
        try:
            # Reading every heartbeat is costly, so the ranks leave it to the first one.
            cause = self._await_failure(2 * seconds) if self.store.add("diagnoses", 1) > 1 else ""
            if cause:
                return cause
            before = self.store.read_heartbeats(others)
            cause = self._await_failure(seconds)
            if cause:
                return cause
            after = self.store.read_heartbeats(others)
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


def _mark_device() -> Callable[[], bool]:
    """Returns a test of whether the GPU has done all that is queued on it now."""
    with suppress(RuntimeError):  # after a CUDA error, no call waits for the GPU
        if torch.cuda.is_initialized():
            return torch.cuda.current_stream().record_event().query
    return lambda: True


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
