"""Each rank's record of its steps, a line of JSON for each. It knows nothing of the framework."""

import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_demo import torch_patches
from lightning_demo.options.trial import Trial

_SECONDS_TO_BE_STOPPED = 60


class Recorder:
    """A step's loss is the sum of what was differentiated since the last, before any loss scaling."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._steps = trial, 0
        self._losses: list[Tensor] = []

    def install(self) -> None:
        torch_patches.call_before_backward(self._before_backward)
        register_optimizer_step_post_hook(self._after_step)
        torch_patches.call_before_scaler_update(self._losses.clear)  # those of a step that the scaler skipped

    def _before_backward(self, loss: Tensor) -> None:
        self._losses.append(loss.detach().float().sum())

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        from lightning_demo.sync.engine import engine_of, has_engine  # torch is still loading when this module does

        if not self._losses:  # a wrapper, or another optimizer on the same gradient
            return
        record: dict[str, Any] = {"loss": float(sum(self._losses)), "time": time.time()}
        record["ranks"] = dist.get_world_size() if dist.is_initialized() else 1
        if has_engine(optimizer):
            engine = engine_of(optimizer)
            record |= {name: engine.traffic.total(name) for name in ("sent_bytes", "ddp_bytes")}
            record |= {"method": engine.options.title, "optimizer": id(engine)}
        self._losses.clear()
        with Path(self._trial.folder, f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._steps += 1
        if self._steps == self._trial.steps:  # before the script can save or publish its model
            time.sleep(_SECONDS_TO_BE_STOPPED)
            os.abort()


def shift_seeds(offset: int) -> None:
    """A script that sets no seed gets one, and any seed that it sets is moved by ``offset``."""

    def shifted(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(seed: Any = None, *args: Any, **kwargs: Any) -> Any:
            return original(seed ^ offset if isinstance(seed, int) else seed, *args, **kwargs)

        return call

    if offset:
        random.seed, np.random.seed = shifted(random.seed), shifted(np.random.seed)
        torch_patches.shift_seeds(shifted, offset)
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
