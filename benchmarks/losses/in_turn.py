"""A run of any task under DDP or DeMo, in one process. The workers take turns at one model, as their weights are equal.

DeMo's packets are made and applied by the product's own code. tests/test_loss_benchmark.py compares the result with
real ranks.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.members import Roster
from lightning_demo.optim.demo.plan import Bodies, Plan
from lightning_demo.optim.demo.state import Buffers
from losses.optimizers import optimizers_for, rule_of, set_rates
from losses.runs import Run, Scores
from losses.tasks import TASKS


def train(run: Run) -> tuple[nn.Module, Scores]:
    task = TASKS[run.task]
    model = task.model(run)
    optimizers, examples = optimizers_for(model, run), task.examples()
    workers = [Worker(model, run.seed * run.workers + number) for number in range(run.workers)]
    exchanges = [Exchange(run, optimizer) for optimizer in optimizers] if run.method == "demo" else []
    for step, drawn in enumerate(task.draws(run)):
        set_rates(optimizers, task.lr_factor(step, run.steps))
        for number, worker in enumerate(workers):
            with worker.turn():
                loss = model(examples[drawn[number]])
                (loss if exchanges else loss / run.workers).backward()
            if exchanges or worker is workers[-1]:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                for exchange in exchanges:
                    exchange.compress(number, step)
                for optimizer in () if exchanges else optimizers:
                    optimizer.step()
                model.zero_grad()
        for exchange in exchanges:
            exchange.update(step)
    with workers[0].turn(), torch.no_grad():  # both methods judge a model with rank 0's buffers
        return model, task.scores(model.eval(), run)


class Worker:
    """What a rank has to itself in a forward pass: BatchNorm's statistics, and dropout's random numbers."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        self._random = torch.Generator().manual_seed(seed).get_state()

    @contextmanager
    def turn(self) -> Iterator[None]:
        torch.set_rng_state(self._random)
        for buffer, own in self._buffers.items():
            buffer.data = own
        yield
        self._random = torch.get_rng_state()


class Exchange:
    """Every worker's momentum and packet, for one optimizer."""

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        self._rule, self._groups = rule_of(run, optimizer), optimizer.param_groups
        if self._rule.options.overlap:
            raise ValueError("Workers that take turns cannot overlap. Use real ranks.")
        self._plan = Plan(Roster(self._groups, {}), self._rule, Topology.of_group())
        self._buffers = [Buffers(self._plan.own, self._rule, defaultdict(dict)) for _ in range(run.workers)]
        self._packets = torch.empty(run.workers, self._plan.packet_bytes, dtype=torch.uint8)

    @torch.no_grad()
    def compress(self, worker: int, step: int) -> None:
        recipes = {
            index: Recipe(param.grad, self._rule.conditioning(self._groups[group]), step + 1)
            for index, group, param in self._plan.roster.members
        }
        packet, proceed = self._packets[worker].zero_(), torch.tensor(True)
        self._plan.compress(packet, self._buffers[worker], self._plan.recipes(recipes), proceed, step)

    @torch.no_grad()
    def update(self, step: int) -> None:
        rates = torch.tensor([self._rule.rates(self._groups[group]) for _, group, _ in self._plan.roster.members])
        bodies = Bodies(shared=self._packets[:, :0], own=self._packets[:, self._plan.own_at :])
        self._plan.update(bodies, rates, self._groups, step)
