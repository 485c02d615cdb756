"""What the Trainer's and Fabric's strategies share."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from lightning_demo.options import Options, check_choice
from lightning_demo.options.job import METHODS, JobOptions, split_options
from lightning_demo.runtime import sharding
from lightning_demo.runtime.job import Job
from lightning_demo.runtime.node_replica import DDP_ARGUMENTS, NodeReplica

# DDPStrategy's arguments that mean something without its wrapper. It would swallow any other, typos included.
_LAUNCH_ARGUMENTS = (
    "accelerator",
    "parallel_devices",
    "cluster_environment",
    "checkpoint_io",
    "process_group_backend",
    "start_method",
)
_REFUSED_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


@dataclass(frozen=True)
class Arguments:
    """A strategy's keywords, sorted by whom they are for."""

    options: Options
    job: JobOptions
    launch: dict[str, Any]  # for DDPStrategy
    ddp: dict[str, Any]  # for DistributedDataParallel within a node

    @classmethod
    def of(cls, method: str, keywords: Mapping[str, Any], precision_name: str) -> "Arguments":
        launch_names = (*_LAUNCH_ARGUMENTS, precision_name)
        for name in _REFUSED_ARGUMENTS:
            if keywords.get(name) is not None:
                raise TypeError(f"{METHODS[method].title} replaces the all-reduce that {name} would change. Remove it.")
        theirs = (*launch_names, *DDP_ARGUMENTS)
        ours = {name: value for name, value in keywords.items() if name not in (*theirs, *_REFUSED_ARGUMENTS)}
        options, job = split_options(METHODS[method], ours, also_valid=theirs)
        launch, ddp = (
            {name: keywords[name] for name in names if keywords.get(name) is not None}
            for names in (launch_names, DDP_ARGUMENTS)
        )
        check_choice("start_method", launch.get("start_method", "popen"), ("popen", "spawn", "fork", "forkserver"))
        return cls(options, job, {**launch, "timeout": timedelta(seconds=job.timeout)}, ddp)

    def set_up_model(self, job: Job, module: Module) -> Module:
        """The module, in DDP if its worker has several ranks."""
        job.add_model(module, share_buffers=self.ddp.get("broadcast_buffers", True))
        trains = any(param.requires_grad for param in module.parameters())
        needs_ddp = trains and job.topology.intra_node.size > 1 and not self.job.shard
        return NodeReplica(module, job.topology.intra_node, **self.ddp) if needs_ddp else module

    @contextmanager
    def building(self, lightning_context: AbstractContextManager[Any]) -> Iterator[None]:
        """Lightning builds a model on the device, where one that is to be sharded may not fit."""
        with lightning_context, torch.device("cpu") if self.job.shard else nullcontext():
            yield

    def mesh(self, strategy: Any) -> DeviceMesh | None:
        """Collective."""
        return sharding.device_mesh(strategy.root_device, strategy.local_rank, self.job) if self.job.shard else None

    @contextmanager
    def connecting(self, device: torch.device) -> Iterator[None]:
        """Wrap the making of the process group."""
        # Lightning's own guard only looks for "ddp" in the strategy's name.
        if device.type == "mps":
            raise ValueError(
                f"{self.options.title} needs torch.distributed, which MPS does not support. Pass accelerator='cpu'."
            )
        try:
            yield
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise RuntimeError(
                f"The ranks did not all connect (timeout: {self.job.timeout:g} s). Check that every node was started,"
                f" with the same MASTER_ADDR and MASTER_PORT, and can reach that port. torch says: {error}"
            ) from error


def required(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        raise RuntimeError("The device mesh needs shard=True, and exists once the processes have started.")
    return mesh
