"""One run of ``lightning-demo compare``, which reaches the script's processes through their environment."""

import json
import os
from dataclasses import dataclass, replace
from typing import Any

TRIAL_VARIABLE = "LIGHTNING_DEMO_TRIAL"
# Further steps, in which the weights are held and all runs get the same batches. A loader may have fetched the batches
# of the first ones in advance, so those do not count.
HELD_STEPS, PREFETCHED_STEPS = 12, 2
FEWER_PROCESSES = (
    "With a Trainer of Lightning or transformers, --accumulate runs one process for each node. With another loop, pass"
    " --per-node 1, and have the script take a whole node's batch in each step."
)


@dataclass(frozen=True)
class Trial:
    folder: str  # for the ranks' records. The batches that all runs get are in the folder above
    steps: int
    method: str | None  # None for the one that the script or its config has chosen, or else DeMo
    options: dict[str, Any]
    seed_offset: int = 0
    guarded_file: str | None = None  # a process that can write to it is outside the sandbox
    nodes: int | None = None  # of the real job. None if each of this machine's devices is to be a worker
    per_node: int | None = None
    accumulates: bool = False  # one process stands for all ranks of a node
    # Whatever starts the processes fills these in.
    processes: int | None = None
    shared_gpus: list[str] | None = None  # the visible ones, if there are fewer than processes

    @classmethod
    def current(cls) -> "Trial | None":
        text = os.environ.get(TRIAL_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def as_environment(self) -> dict[str, str]:
        return {TRIAL_VARIABLE: json.dumps(vars(self))}

    @property
    def is_ddp(self) -> bool:
        return self.method == "ddp"

    @property
    def accumulation(self) -> int:
        """The factor by which each process takes more batches a step than the script says."""
        return (self.per_node or 1) if self.accumulates else 1

    def laid_out(self, nodes: int, devices: int) -> "Trial":
        """With the number of processes, for a command that asks for so many nodes, and so many devices on each.

        >>> trial = Trial("", 10, None, {})
        >>> [(each.processes, each.per_node) for each in (trial.laid_out(1, 4), trial.laid_out(16, 4))]
        [(4, None), (64, 4)]
        >>> replace(trial, nodes=16, per_node=8, accumulates=True).laid_out(1, 1).processes
        16
        """
        if self.processes is not None:
            return self
        if (self.nodes, self.per_node, nodes) == (None, None, 1):
            return replace(self, processes=devices)
        nodes, devices = self.nodes or nodes, self.per_node or devices
        return replace(self, nodes=nodes, per_node=devices, processes=nodes if self.accumulates else nodes * devices)

    def choose(self, method: str, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """From what the script has chosen. A worker may have a single device here, which rules out shards."""
        ranks = {**keywords, **self.options}.get("ranks_per_worker") or self.per_node
        if self.per_node is None or self.accumulates:
            ranks = 1
        if self.method not in (None, "ddp", method):
            method, keywords = str(self.method), {}
        return method, {**keywords, **self.options, "shard": False, "min_workers": None, "ranks_per_worker": ranks}
