"""The example's training under Lightning's Trainer, on the two hosts, with a clock and the kernel's count of bytes."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hosts import Hosts

Record = dict[str, Any]


@dataclass(frozen=True)
class Run:
    method: str  # "demo", "mtdao", "ddp", or DDP with a hook: "fp16", "powersgd", "post_local", "no_exchange"
    steps: int
    options: dict[str, Any] = field(default_factory=dict)
    warm_up: int = 0  # steps that `step_seconds` and `step_bytes` leave out
    evaluations: int = 0  # points on the loss curve
    lr: float = 1e-3  # the best of 6e-4, 1e-3 and 2e-3 under DDP
    batch: int = 4  # windows for each rank
    width: int = 192
    layers: int = 2
    seed: int = 0


def measure(hosts: Hosts, runs: Sequence[Run], ranks_per_host: int = 1) -> Iterator[Record]:
    """Each run's record as it ends. One set of processes does them all, since starting one costs seconds."""
    command = [sys.executable, Path(__file__).with_name("link_rank.py"), json.dumps([asdict(run) for run in runs])]
    for line in hosts.run(command, ranks_per_host):
        if line.startswith("{"):
            yield json.loads(line)
