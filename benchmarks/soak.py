"""Random kills, freezes, cut links and full disks on two hosts. It counts hangs, wrong blame and failed resumes.

After each fault the job is restarted, and must repeat its losses bit for bit from a step no older than its last save.
A brief freeze or cut must not end the job at all. The hosts are network namespaces: see hosts.py for what that needs.
A full disk is a limit on the size of the rank's files, at which a write fails midway.
"""

import argparse
import gc
import itertools
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch._dynamo
from forks import fork_script
from hosts import Hosts, Refused, Wire, two_hosts
from soak_job import SAVE_EVERY, STEP_SECONDS, Job

FAULTS = ("kill", "freeze", "cut", "full disk", "brief freeze", "brief cut")
PROBLEMS = ("hangs", "wrong blame", "failed resumes", "false alarms")
_START_SECONDS = 90


class Attempt:
    """One start of a job's two ranks."""

    def __init__(self, job: Job, hosts: Hosts, folder: Path) -> None:
        self._logs, self.pids, self._running = [folder / f"{rank}.log" for rank in range(2)], [], {0, 1}
        for rank, environment in enumerate(hosts.environments()):
            disk = folder / f"disk{rank * job.has_own_disks}"
            disk.mkdir(exist_ok=True)
            script, enter = partial(job.run, rank), partial(hosts.enter, rank)
            self.pids.append(fork_script(script, enter, disk, environment, self._logs[rank]))

    def output(self, rank: int) -> str:
        return self._logs[rank].read_text(errors="replace")

    def losses(self) -> dict[tuple[int, int], str]:
        found = ((rank, re.findall(r"^step (\d+) (\S+)\n", self.output(rank), re.MULTILINE)) for rank in range(2))
        return {(int(step), rank): loss for rank, lines in found for step, loss in lines}

    def last_save(self) -> int:
        """That any rank has seen completed."""
        return max(map(int, re.findall(r"^saved (\d+)\n", self.output(0) + self.output(1), re.MULTILINE)), default=0)

    def running(self) -> set[int]:
        self._running = {rank for rank in self._running if not os.waitpid(self.pids[rank], os.WNOHANG)[0]}
        return self._running

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and self.running() and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(condition())

    def send(self, rank: int, number: int) -> None:
        if rank in self.running():
            os.kill(self.pids[rank], number)

    def end(self) -> None:
        for rank in range(2):
            self.send(rank, signal.SIGKILL)
        self.wait_until(lambda: not self.running(), _START_SECONDS)


def inflict(fault: str, victim: int, attempt: Attempt, hosts: Hosts, timeout: float, rng: random.Random) -> str:
    """Returns the problem that follows, if any."""
    if fault == "kill":
        attempt.send(victim, signal.SIGKILL)
    elif fault.endswith("freeze"):
        attempt.send(victim, signal.SIGSTOP)
    elif fault.endswith("cut"):
        hosts.set_link(is_up=False)
    else:
        resource.prlimit(attempt.pids[victim], resource.RLIMIT_FSIZE, (rng.randrange(30_000, 130_000),) * 2)
    if fault.startswith("brief"):
        time.sleep(rng.uniform(0.1, 0.6 if fault == "brief freeze" else 0.3) * timeout)  # TCP retries ever more slowly
        attempt.send(victim, signal.SIGCONT)
        hosts.set_link(is_up=True)
        before = attempt.last_save()
        goes_on = attempt.wait_until(lambda: attempt.last_save() > before + SAVE_EVERY, 4 * timeout)
        return "" if goes_on else "hangs" if len(attempt.running()) == 2 else "false alarms"
    frozen = {victim} if fault == "freeze" else set()
    if not attempt.wait_until(lambda: attempt.running() <= frozen, 2 * timeout + 40):
        return "hangs"
    witnesses = (0, 1) if fault == "cut" else (1 - victim,)
    return "" if all(_blamed(attempt.output(rank)) == {1 - rank} for rank in witnesses) else "wrong blame"


def _blamed(output: str) -> set[int]:
    verdicts = re.findall(r"[Rr]ank (\d) (?:has stopped answering|was killed|failed with|is stuck|exited)", output)
    return set(map(int, verdicts))


def torment(job: Job, hosts: Hosts, folder: Path, rng: random.Random) -> Iterator[tuple[str, str]]:
    """Yields each fault with its problem, once the job has resumed from it."""
    losses: dict[tuple[int, int], str] = {}
    last_save, fault, problem = 0, "", ""
    while True:
        attempt = Attempt(job, hosts, folder)
        try:
            has_started = attempt.wait_until(attempt.last_save, _START_SECONDS)
            now = attempt.losses()
            is_exact = all(losses.get(key, loss) == loss for key, loss in now.items())
            if not (has_started and is_exact and min(now)[0] >= last_save and (min(now)[0], 1) in now):
                _show(f"{job}: no exact resume after a {fault or 'start'}", attempt)
                yield fault, "failed resumes"
                return
            if fault:
                yield fault, problem
            time.sleep(rng.uniform(0, 4 * SAVE_EVERY * STEP_SECONDS))
            fault, victim = rng.choice(FAULTS), rng.randrange(2)
            victim *= fault != "full disk" or job.has_own_disks or job.front != "trainer"  # or only rank 0 writes
            if problem := inflict(fault, victim, attempt, hosts, job.timeout, rng):
                _show(f"{job}: {problem} after a {fault} of rank {victim}", attempt)
        finally:
            attempt.end()
        hosts.set_link(is_up=True)
        losses, last_save = losses | attempt.losses(), attempt.last_save()


def _show(title: str, attempt: Attempt) -> None:
    print(title, *(f"--- rank {rank}\n{attempt.output(rank)[-1500:]}" for rank in range(2)), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="stop after this long")
    parser.add_argument("--faults", type=int, default=200, help="or after this many")
    parser.add_argument("--timeout", type=float, default=8, help="the job's option, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()
    rng, deadline = random.Random(args.seed), time.monotonic() + 60 * args.minutes
    jobs = list(itertools.product(("trainer", "accelerate"), ("demo", "mtdao"), (False, True), [args.timeout]))
    faults, problems = Counter[str](), Counter[str]()
    for job in itertools.cycle(rng.sample(jobs, len(jobs))):
        if faults.total() >= args.faults or time.monotonic() > deadline:
            break
        with two_hosts(Wire()) as hosts, tempfile.TemporaryDirectory() as folder:
            outcomes = torment(Job(*job), hosts, Path(folder), rng)
            for fault, problem in itertools.islice(outcomes, min(args.faults - faults.total(), 5)):
                faults[fault] += 1
                problems[problem] += 1
            outcomes.close()
    print(f"{faults.total()} faults:", ", ".join(f"{faults[name]} {name}" for name in FAULTS))
    print(", ".join(f"{problems[name]} {name}" for name in PROBLEMS))
    sys.exit(any(problems[name] for name in PROBLEMS))


if __name__ == "__main__":
    try:
        main()
    except Refused as error:
        sys.exit(str(error))
