"""The loss of a job of four nodes that misses a tenth of its workers' steps, beside DDP's on as many samples."""

import re

import torch
from hosts import Wire

from churn.cluster import running
from churn.job import Job, validation_loss

_NODES, _BATCH = 4, 10
# For each node in turn: the part of the run at which it is killed, and at which it is started again.
_ABSENCES = [(0.1, 0.19), (0.3, 0.39), (0.55, 0.64), (0.8, 0.89)]


def run(methods: list[str], steps: int, width: int, seed: int) -> None:
    job = Job("trainer", "", {"min_workers": 2}, width, batch=_BATCH, steps=steps, seed=seed)
    results = {method: _with_absences(job._replace(method=method)) for method in methods}
    # DDP leaves out a tenth of each batch, or a tenth of the steps. The better of the two counts.
    ddp = min(_under_ddp(job._replace(batch=_BATCH * 9 // 10)), _under_ddp(job._replace(steps=steps * 9 // 10)))
    print("| Method | Workers' steps missed | Loss | DDP's | Against DDP |\n|---|---|---|---|---|")
    for method, (missed, loss) in results.items():
        print(f"| {method} | {missed:.1%} | {loss:.4f} | {ddp:.4f} | {loss / ddp - 1:+.1%} |")


def _with_absences(job: Job) -> tuple[float, float]:
    with running(job, _NODES, Wire()) as cluster:

        def train_until(part: float, witness: int) -> None:
            while cluster.nodes[witness].step < part * job.steps - 1:
                cluster.train([witness], steps=1)

        for node, (leaves, returns) in enumerate(_ABSENCES):
            witness = (node + 1) % _NODES
            train_until(leaves, witness)
            cluster.nodes[node].kill()
            train_until(returns, witness)
            cluster.start(node)
        train_until(0.95, 0)
        cluster.wait_until(lambda: cluster.nodes[0].status is not None)
        taken = sum(len(each.lines("step")) for each in cluster.processes)
        (loss,) = re.findall(r"^validation (\S+)", cluster.nodes[0].output, re.MULTILINE)
    return 1 - taken / (_NODES * job.steps), float(loss)


def _under_ddp(job: Job) -> float:
    """In one process, in which the ranks' mean gradient adds up."""
    model = job.model()
    optimizer, scheduler = job.optimizer_and_scheduler(model)
    for step in range(job.steps):
        for rank in range(_NODES):
            (job.loss(model, step, rank) / _NODES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return validation_loss(model)
