"""Random kills, freezes, cuts, splits and returns, in jobs of 4 to 8 nodes."""

import itertools
import random
import shutil
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from hosts import Wire

from churn.cluster import Cluster, Problem, running
from churn.job import Job

FAULTS = ("kill", "freeze", "cut", "split", "brief freeze", "brief cut")
PROBLEMS = ("hangs", "needless ends", "lost steps", "unequal weights", "bad checkpoints")
_EVENTS_A_JOB, _FEWEST_NODES, _SAVE_EVERY, _STEP_SECONDS = 25, 3, 5, 0.1
_OPTIONS = {
    "demo": [{}, {"rank_files": True, "overlap": True, "topk": 64}, {"exchange": "two_hops"}],
    "mtdao": [{}, {"rank_files": True, "sync_every": 4, "overlap": True}, {"sync_every": 2, "wire": "compressed"}],
}


class Soak:
    """A node that returns is often not waited for, so that faults also hit it, and its donor, while it joins."""

    def __init__(self, cluster: Cluster, rng: random.Random, faults: Iterator[str]) -> None:
        self._cluster, self._rng, self._faults = cluster, rng, faults
        self._away: set[int] = set()
        self.opened = 0

    @property
    def _present(self) -> list[int]:
        return [node for node in self._cluster.nodes if node not in self._away]

    @property
    def _members(self) -> list[int]:
        return [node for node in self._present if self._cluster.nodes[node].step]

    def next_event(self) -> tuple[str, float | None]:
        """Its kind, and how long the others paused, if it was waited for."""
        cluster, rng = self._cluster, self._rng
        if self._away and (len(self._present) <= _FEWEST_NODES or rng.random() < 0.4):
            node, witnesses, began = rng.choice(sorted(self._away)), self._members, time.monotonic()
            self._away.remove(node)
            cluster.start(node)
            if rng.random() < 0.5:
                return "return", None
            cluster.train(self._present)
            return "return", self._pause_since(began, witnesses[0])
        time.sleep(rng.uniform(0, 2 * _SAVE_EVERY * _STEP_SECONDS))
        fault = next(self._faults)
        if fault == "split" or len(self._members) < _FEWEST_NODES:
            cluster.train(self._present)
        began, saved = time.monotonic(), self._saves()
        witnesses = self._inflict(fault)
        pause = self._pause_since(began, witnesses[0])
        cluster.wait_until(lambda: self._saves().keys() - saved.keys(), witnesses)
        self._check_checkpoint(min(self._saves().keys() - saved.keys()))
        return fault, pause

    def finish(self) -> None:
        cluster, processes = self._cluster, [self._cluster.nodes[node] for node in self._present]
        cluster.train(self._present)
        (cluster.folder / "soon").write_text(str(processes[0].step + 2 * _SAVE_EVERY))
        (cluster.folder / "soon").rename(cluster.folder / "stop_at")
        cluster.wait_until(lambda: all(each.status is not None for each in processes))
        if any(each.status or not each.lines("finished") for each in processes):
            raise Problem("needless ends", "a node has failed at the end")
        for kind in ("step", "saved", "finished"):
            checksums = defaultdict(set)
            for step, line in itertools.chain.from_iterable(each.lines(kind).items() for each in cluster.processes):
                checksums[step].add(line.checksum)
            if any(len(each) > 1 for each in checksums.values()):
                raise Problem("unequal weights", f"they differ in a line that says '{kind}'")
        taken = [list(each.lines("step")) for each in cluster.processes]
        for steps in filter(None, [*taken, [0, *sorted(set().union(*taken))]]):
            if steps != list(range(steps[0], steps[-1] + 1)):
                raise Problem("lost steps", "a step is missing")

    def _inflict(self, fault: str) -> list[int]:
        """Returns the members that have trained on."""
        cluster, members = self._cluster, self._members
        if fault == "split":  # of two equal halves, the one with the lowest rank goes on
            victims = self._rng.sample(members[len(members) % 2 == 0 :], len(members) // 2)
        else:
            victims = [self._rng.choice(members if fault.startswith("brief") else self._present)]
        processes = [cluster.nodes[node] for node in victims]
        if fault == "kill":
            processes[0].kill()
        elif fault.endswith("freeze"):
            processes[0].send(signal.SIGSTOP)
        else:
            cluster.switch.split_off(victims)
        witnesses = [node for node in members if node not in victims]
        if fault.startswith("brief"):
            time.sleep(self._rng.uniform(0.05, 0.25) * cluster.job.options["drop_after"])
        else:
            cluster.train(witnesses, _SAVE_EVERY + 1)  # MT-DAO may need nobody until a save
            self._away.update(victims)
        cluster.switch.mend()
        for node, process in zip(victims, processes, strict=True):
            process.send(signal.SIGCONT)
            if node not in members:  # it may not have been admitted, and so not have been dropped
                process.kill()
        if fault.startswith("brief"):
            cluster.train(members)
        else:
            cluster.wait_until(lambda: all(each.status is not None for each in processes), witnesses)
        return witnesses

    def _pause_since(self, began: float, witness: int) -> float:
        times = [line.time for line in self._cluster.nodes[witness].lines("step").values()]
        return max(later - earlier for earlier, later in itertools.pairwise(times) if later > began)

    def _saves(self) -> dict[int, str]:
        """The weights' checksums, by step."""
        lines = (self._cluster.nodes[node].lines("saved") for node in self._present)
        return {step: line.checksum for each in lines for step, line in each.items()}

    def _check_checkpoint(self, step: int) -> None:
        """The first that was completed after a fault must be whole, and have the weights of its step."""
        process = self._cluster.open(step)
        self._cluster.wait_until(lambda: process.status is not None)
        line = process.lines("opened").get(step)
        if line is None or line.checksum != self._saves()[step] or "partial" in process.output:
            raise Problem("bad checkpoints", f"that of step {step} does not resume:\n{process.output[-2000:]}")
        self.opened += 1
        for mark in self._cluster.folder.glob("complete.*"):
            if int(mark.suffix[1:]) < step - 20 * _SAVE_EVERY:
                mark.unlink()
                for path in self._cluster.folder.glob(f"step-{mark.suffix[1:]}*"):
                    if path.stem == f"step-{mark.suffix[1:]}":
                        shutil.rmtree(path) if path.is_dir() else path.unlink()


def run(events: int, most_nodes: int, drop_after: float, seed: int) -> bool:
    """Whether there was no problem."""
    rng = random.Random(seed)
    kinds = [(front, method, each) for front in ("trainer", "accelerate") for method in _OPTIONS for each in range(3)]
    faults = itertools.chain.from_iterable(rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count())
    counts, problems, pauses, opened = Counter[str](), Counter[str](), defaultdict(list), 0
    for front, method, variant in itertools.cycle(rng.sample(kinds, len(kinds))):
        if counts.total() >= events or problems.total() >= len(kinds):
            break
        options = {"min_workers": 2, "drop_after": drop_after, **_OPTIONS[method][variant]}
        job = Job(front, method, options, width=32, layers=1, save_every=_SAVE_EVERY, step_seconds=_STEP_SECONDS)
        try:
            with running(job, rng.randint(4, most_nodes), Wire(100)) as cluster:
                soak = Soak(cluster, rng, faults)
                cluster.train(cluster.nodes)
                for _ in range(min(_EVENTS_A_JOB, events - counts.total())):
                    kind, pause = soak.next_event()
                    counts[kind] += 1
                    pauses[kind] += [pause] * (pause is not None)
                soak.finish()
                opened += soak.opened
        except Problem as problem:
            problems[problem.args[0]] += 1
    print("| Event | Number | The others' median pause | Their longest |\n|---|---|---|---|")
    for kind in (*FAULTS, "return"):
        seconds = pauses[kind] or [float("nan")]
        print(f"| {kind.capitalize()} | {counts[kind]} | {median(seconds):.1f} s | {max(seconds):.1f} s |")
    print(f"{counts.total()} events, and {opened} checkpoints resumed.")
    print(", ".join(f"{problems[name]} {name}" for name in PROBLEMS))
    return not problems
