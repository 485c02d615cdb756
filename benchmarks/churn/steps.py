"""The steps that a job makes while it loses a node every minute, with min_workers and by restarting.

All variants run at once, each on its own network. A node that is killed is started again at once.
"""

import itertools
import time
from contextlib import ExitStack
from statistics import median

from hosts import Wire

from churn.cluster import Cluster, running
from churn.job import Job

_NODES, _SECONDS_BETWEEN_SAVES = 4, 30
# Whether it has min_workers, and whether it loses nodes.
_VARIANTS = {
    "Undisturbed": (False, False),
    "Undisturbed, with `min_workers`": (True, False),
    "Failures, with `min_workers`": (True, True),
    "Failures, and restarts from a checkpoint": (False, True),
}


def run(
    method: str, minutes: float, seconds_between_failures: float, step_seconds: float, start_seconds: float
) -> None:
    save_every = round(_SECONDS_BETWEEN_SAVES / step_seconds)
    job = Job("trainer", method, {}, 128, 4, 1, 10**6, save_every, step_seconds, start_seconds)
    with ExitStack() as stack:
        clusters = {}
        for name, (is_elastic, _) in _VARIANTS.items():
            options = {"rank_files": True, "min_workers": 2 if is_elastic else None}
            clusters[name] = stack.enter_context(running(job._replace(options=options), _NODES, Wire(100)))
        for cluster in clusters.values():
            cluster.train(cluster.nodes)
        began, before = time.monotonic(), {name: _progress(cluster) for name, cluster in clusters.items()}
        for number in range(round(60 * minutes / seconds_between_failures)):
            time.sleep(max(began + (number + 0.25) * seconds_between_failures - time.monotonic(), 0))
            for name, (is_elastic, has_failures) in _VARIANTS.items():
                if has_failures:
                    _replace_node(clusters[name], number % _NODES, is_elastic)
        time.sleep(max(began + 60 * minutes - time.monotonic(), 0))
        steps = {name: _progress(cluster) - before[name] for name, cluster in clusters.items()}
        print(f"| {method} | Steps | Of the undisturbed run's | Median step | Longest pause |\n|---|---|---|---|---|")
        for name, cluster in clusters.items():
            gaps = _gaps(cluster, began)
            share = steps[name] / steps["Undisturbed"]
            print(f"| {name} | {steps[name]} | {share:.1%} | {1000 * median(gaps):.0f} ms | {max(gaps):.1f} s |")


def _replace_node(cluster: Cluster, node: int, is_elastic: bool) -> None:
    if is_elastic:
        cluster.nodes[node].kill()
        cluster.start(node)
    else:  # as if a launcher had noticed at once
        cluster.kill_all()
        cluster.start_all()


def _progress(cluster: Cluster) -> int:
    return max(each.step for each in cluster.processes)


def _gaps(cluster: Cluster, since: float) -> list[float]:
    """The seconds from one step to the next, each counted when it was first taken."""
    times: dict[int, float] = {}
    for process in cluster.processes:
        for step, line in process.lines("step").items():
            times[step] = min(line.time, times.get(step, line.time))
    return [later - earlier for earlier, later in itertools.pairwise(sorted(times.values())) if earlier > since]
