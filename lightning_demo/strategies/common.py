"""What the Trainer's and Fabric's strategies share."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info
from torch.optim import Optimizer

from lightning_demo.optim.takeover import take_over
from lightning_demo.options import DeMoOptions, check_choice

# DDPStrategy's arguments that mean something without its wrapper. It would swallow any other, typos included.
LAUNCH_ARGUMENTS = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "process_group_backend",
    "timeout",
    "start_method",
)


def split_arguments(keywords: Mapping[str, Any], precision_name: str) -> tuple[DeMoOptions, dict[str, Any]]:
    """Our options, and the arguments for ``DDPStrategy``."""
    theirs = (*LAUNCH_ARGUMENTS, precision_name)
    launch = {name: value for name, value in keywords.items() if name in theirs and value is not None}
    check_choice("start_method", launch.get("start_method", "popen"), ("popen", "spawn", "fork", "forkserver"))
    ours = {name: value for name, value in keywords.items() if name not in theirs}
    return DeMoOptions.from_keywords(ours, also_valid=theirs), launch


def take_over_and_tell(optimizer: Optimizer, options: DeMoOptions) -> None:
    rank_zero_info(take_over(optimizer, options))


def check_device(device: torch.device) -> None:
    # Lightning's own guard only looks for "ddp" in the strategy's name.
    if device.type == "mps":
        raise ValueError("DeMo needs torch.distributed, which MPS does not support. Pass accelerator='cpu'.")
