"""What a job adds to its engines' figures: the link, the steps' times, the loss and the script's collectives."""

import time
from collections.abc import Sequence
from pathlib import PurePath

import torch
from torch import Tensor
from torch.nn import Module

from lightning_demo.distributed import context
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import JobFacts, Traffic
from lightning_demo.options.job import JobOptions
from lightning_demo.report.script_collectives import ScriptCollectives
from lightning_demo.sync.link import MOST_PROBE_BYTES, measure_link
from lightning_demo.torch_patches import uncompiled

_PROBES_IN_A_GRADIENT = 8


class Meter:
    def __init__(self, topology: Topology, options: JobOptions, takes_local_steps: bool) -> None:
        ours, self._topology = context.current(), topology
        self._facts = JobFacts(ours.nodes if ours else 1, None, options.price, options.report, started_at=time.time())
        if ours is not None and ours.elastic is not None:
            self._facts = self._facts._replace(events=ours.elastic.events)
        self._script_collectives = ScriptCollectives(topology.intra_node.size, warns=takes_local_steps)
        self._last_step_at: float | None = None
        self._loss: Tensor | None = None

    def name_models(self, models: Sequence[Module]) -> None:
        trained = [uncompiled(model) for model in models if any(param.requires_grad for param in model.parameters())]
        names = dict.fromkeys(map(_name_of, trained))
        count = sum(param.numel() for param in {param for model in trained for param in model.parameters()})
        self._facts = self._facts._replace(model=" and ".join(names), parameters=count)

    def measure_link(self, params: Sequence[Tensor]) -> None:
        """Once. It sends about as much as a step of DDP would, unless a report or a price is asked for. Collective."""
        trained, topology = [param for param in params if param.requires_grad], self._topology
        if self._facts.link is not None or topology.workers == 1 or not trained:
            return
        is_wanted = self._facts.report is not None or self._facts.price is not None
        if topology.world.all_gather(
            torch.tensor(int(is_wanted), device="cpu")
        ).any():  # rank 0 alone may have a report
            most_bytes = MOST_PROBE_BYTES
        else:
            nbytes = sum(param.numel() * param.element_size() for param in trained) // topology.intra_node.size
            most_bytes = min(nbytes // _PROBES_IN_A_GRADIENT, MOST_PROBE_BYTES)
        link, is_rough = measure_link(topology, trained[0].device, most_bytes)
        self._facts = self._facts._replace(link=link, is_link_rough=is_rough)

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


def _name_of(model: Module) -> str:
    """That of the pretrained model which it is or holds, as transformers records it, and otherwise its class."""
    names = (vars(each).get("name_or_path") for each in model.modules())
    pretrained = next((name for name in names if isinstance(name, str) and name), "")
    name = PurePath(pretrained).name if PurePath(pretrained).is_absolute() else pretrained
    return name or type(model).__name__.removeprefix("FSDP")  # which fully_shard puts before the class's name
