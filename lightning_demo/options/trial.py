"""One run of ``lightning-demo compare``, which reaches the script's processes through their environment."""

import json
import os
from dataclasses import dataclass
from typing import Any

TRIAL_VARIABLE = "LIGHTNING_DEMO_TRIAL"


@dataclass(frozen=True)
class Trial:
    folder: str  # for the ranks' records, and for whatever the script writes
    steps: int
    method: str | None  # None for the one that the script or its config has chosen, or else DeMo
    options: dict[str, Any]
    seed_offset: int
    writable: list[str]

    @classmethod
    def current(cls) -> "Trial | None":
        return cls(**json.loads(text)) if (text := os.environ.get(TRIAL_VARIABLE)) else None

    @property
    def is_ddp(self) -> bool:
        return self.method == "ddp"

    def choose(self, method: str, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """From what the script has chosen. Each device is to be a worker, which rules out shards."""
        if self.method not in (None, "ddp", method):
            method, keywords = str(self.method), {}
        return method, {**keywords, **self.options, "shard": False, "ranks_per_worker": 1}
