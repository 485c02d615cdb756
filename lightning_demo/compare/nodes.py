"""Running all of a job's ranks on this machine, however many nodes its command asks for."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, cast

import psutil
import torch

from lightning_demo.options.job import LAUNCH_VARIABLE
from lightning_demo.options.trial import FEWER_PROCESSES, Trial
from lightning_demo.units import show_bytes
from lightning_demo.wrapping import wrap


def current_trial() -> Trial:
    return cast(Trial, Trial.current())


def lay_out(nodes: int, devices: int, gpus: int, forks: bool = False) -> Trial:
    """Call it before starting the processes, which then find the result in their environment."""
    if current_trial().processes is not None:
        return current_trial()
    trial = current_trial().laid_out(nodes, devices)
    processes = cast(int, trial.processes)
    if trial.nodes is not None and not forks:
        _check_memory(processes)
    if 0 < gpus < processes:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        trial = replace(trial, shared_gpus=visible.split(",") if visible else [str(index) for index in range(gpus)])
    os.environ.update(trial.as_environment())
    if trial.nodes is not None:
        os.environ.update(MASTER_ADDR="127.0.0.1", NODE_RANK="0")
    return trial


def _check_memory(processes: int) -> None:
    """Each will need at least what this one does."""
    needed, available = (processes - 1) * psutil.Process().memory_full_info().uss, psutil.virtual_memory().available
    if needed > available:
        raise SystemExit(
            f"The job has {processes} ranks, whose processes would need at least {show_bytes(needed)} of memory, and"
            f" this machine has {show_bytes(available)} free. {FEWER_PROCESSES}"
        )


def share_gpus_over_gloo() -> None:
    """NCCL refuses two ranks on one GPU."""

    def connect(original: Callable[..., None], backend: Any = None, *args: Any, **kwargs: Any) -> None:
        if current_trial().shared_gpus:
            backend = "gloo"
            kwargs.pop("device_id", None)
        original(backend, *args, **kwargs)

    wrap(torch.distributed, "init_process_group", connect)


def extend_torchrun(api: ModuleType) -> None:
    """``accelerate launch`` and ``fabric run`` go through it too."""

    def launch(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        trial = lay_out(config.max_nodes, config.nproc_per_node, torch.cuda.device_count())
        if LAUNCH_VARIABLE in os.environ:  # the workers check their number against it
            launched = json.loads(os.environ[LAUNCH_VARIABLE])
            os.environ[LAUNCH_VARIABLE] = json.dumps(launched | {"processes": trial.processes})
        # The command's own rendezvous may be that of a real job. A restart would only repeat a failure.
        alone = {"rdzv_backend": "c10d", "rdzv_endpoint": "localhost:0", "rdzv_configs": {}, "local_addr": "127.0.0.1"}
        config = replace(config, min_nodes=1, max_nodes=1, nproc_per_node=trial.processes, max_restarts=0, **alone)
        return original(config, *args, **kwargs)

    wrap(api, "launch_agent", launch)


def restart_under_torchrun() -> None:
    """For a script that is to have several nodes, but cannot start processes and was not given a launcher."""
    trial = current_trial()
    if trial.nodes is not None and trial.processes is None and "RANK" not in os.environ:
        script = [sys.executable, *sys.orig_argv[1:]]
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", "--no-python", *script])
