"""What a job adds to its engines' figures: the link, the steps' times, the loss and the script's collectives."""

import time
from collections.abc import Sequence

from torch import Tensor

from lightning_demo.distributed import context
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import JobFacts, Traffic
from lightning_demo.options.job import JobOptions
from lightning_demo.report.script_collectives import ScriptCollectives
from lightning_demo.sync.link import measure_link

_MOST_PROBE_BYTES = 1 << 24  # for each rank


class Meter:
    def __init__(self, topology: Topology, options: JobOptions, takes_local_steps: bool) -> None:
        ours, self._topology = context.current(), topology
        self._facts = JobFacts(ours.nodes if ours else 1, None, options.price, options.report)
        self._script_collectives = ScriptCollectives(topology.intra_node.size, warns=takes_local_steps)
        self._last_step_at: float | None = None
        self._loss: Tensor | None = None

    def measure_link(self, params: Sequence[Tensor]) -> None:
        """Once, with fewer bytes than a step of DDP would send. Collective."""
        trained = [param for param in params if param.requires_grad]
        if self._facts.link is None and self._topology.workers > 1 and trained:
            nbytes = sum(param.numel() * param.element_size() for param in trained) // self._topology.intra_node.size
            link = measure_link(self._topology, trained[0].device, min(nbytes // 2, _MOST_PROBE_BYTES), repeats=1)
            self._facts = self._facts._replace(link=link)

    def add_loss(self, loss: Tensor, share: float = 1.0) -> None:
        """What is about to be differentiated. A step's loss is the sum of these."""
        if self._facts.report is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            part = share * loss.detach().float().sum()
            self._loss = part if self._loss is None else self._loss + part

    def after_step(self, traffic: Traffic) -> None:
        now, traffic.facts = time.perf_counter(), self._facts
        if self._last_step_at is not None:
            traffic.add(elapsed_seconds=now - self._last_step_at, timed_steps=1)
        if self._loss is not None:
            traffic.losses.append(self._loss)
        self._last_step_at, self._loss = now, None
        if self._topology.workers > 1:
            self._script_collectives.after_step(traffic)

    def stop(self) -> None:
        self._last_step_at = None
        self._script_collectives.stop()
