"""The seeds of a trial's processes."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_demo.compare import patches
from lightning_demo.wrapping import wrap


def seed_all(seed: int) -> None:
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def shift_seeds(offset: int) -> None:
    """From now on, any seed that is set is XORed with ``offset``."""

    def shift(original: Callable[..., Any], seed: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(seed ^ offset if isinstance(seed, int) else seed, *args, **kwargs)

    wrap(random, "seed", shift)
    wrap(np.random, "seed", shift)
    patches.shift_seeds(shift, offset)
