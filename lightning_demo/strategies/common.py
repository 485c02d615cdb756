"""What the Trainer's and Fabric's strategies share."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.options import check_choice
from lightning_demo.options.job import METHODS, split_options
from lightning_demo.runtime import sharding
from lightning_demo.runtime.job import Job
from lightning_demo.runtime.node_replica import DDP_ARGUMENTS, NodeReplica
from lightning_demo.runtime.rank_files import write_atomically
from lightning_demo.runtime.saving import Save
from lightning_demo.runtime.shard_files import has_shards

# DDPStrategy's arguments that mean something without its wrapper. It would swallow any other, typos included.
_LAUNCH_ARGUMENTS = "accelerator parallel_devices cluster_environment checkpoint_io process_group_backend start_method"
_REFUSED_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class CommonHooks:
    """It comes before a ``DDPStrategy`` among a class's bases."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, method: str, precision_name: str, keywords: Mapping[str, Any]) -> None:
        given = {name: value for name, value in keywords.items() if value is not None}
        for name in given.keys() & _REFUSED_ARGUMENTS:
            raise TypeError(f"{METHODS[method].title} replaces the all-reduce that {name} would change. Remove it.")
        launch_names = (*_LAUNCH_ARGUMENTS.split(), precision_name)
        theirs = (*launch_names, *DDP_ARGUMENTS)
        ours = {name: value for name, value in keywords.items() if name not in (*theirs, *_REFUSED_ARGUMENTS)}
        self._options, self._job_options = split_options(METHODS[method], ours, also_valid=theirs)
        launch, self._node_ddp_arguments = (
            {n: given[n] for n in given.keys() & ns} for ns in (launch_names, DDP_ARGUMENTS)
        )
        check_choice("start_method", launch.get("start_method", "popen"), ("popen", "spawn", "fork", "forkserver"))
        self._is_spawned = launch.get("start_method", "popen") != "popen"
        self._mesh: DeviceMesh | None = None
        self._save: Save | None = None
        self._skips_barrier = False
        self._loaded_path: Any = None
        super().__init__(**launch, timeout=timedelta(seconds=self._job_options.timeout))  # type: ignore[call-arg]

    @property
    def device_mesh(self) -> DeviceMesh:
        """With ``shard``: for ``fully_shard(module, mesh=device_mesh["shard"])``, before the model is set up."""
        if self._mesh is None:
            raise RuntimeError("The device mesh needs shard=True, and exists once the processes have started.")
        return self._mesh

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """Wrap the making of the process group."""
        # Lightning's own guard only looks for "ddp" in the strategy's name.
        if self.root_device.type == "mps":
            raise ValueError(
                f"{self._options.title} needs torch.distributed, which MPS does not support. Pass accelerator='cpu'."
            )
        try:
            yield
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise RuntimeError(
                f"The ranks did not all connect (timeout: {self._job_options.timeout:g} s). Check that every node was"
                f" started, with the same MASTER_ADDR and MASTER_PORT, and can reach that port. torch says: {error}"
            ) from error
        if self._job_options.shard:
            self._mesh = sharding.device_mesh(self.root_device, self.local_rank, self._job_options)

    @contextmanager
    def _building(self, lightning_context: AbstractContextManager[Any]) -> Iterator[None]:
        """Lightning builds a model on the device, where one that is to be sharded may not fit."""
        with lightning_context, torch.device("cpu") if self._job_options.shard else nullcontext():
            yield

    def _set_up_model(self, job: Job, module: Module) -> Module:
        """The module, in DDP if its worker has several ranks."""
        arguments, node = self._node_ddp_arguments, job.topology.intra_node
        job.add_model(module, share_buffers=arguments.get("broadcast_buffers", True))
        trains = any(param.requires_grad for param in module.parameters())
        return NodeReplica(module, node, **arguments) if trains and node.size > 1 and self._mesh is None else module

    @property
    def _has_rank_files(self) -> bool:
        return bool(self._job_options.rank_files or self._job_options.shard)

    def _optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if (save := self._save) is None:  # scripts ask for it on one rank, so it must not be a collective
            return optimizer.state_dict()
        return (save.state_for_rank_file if save.is_together and self._has_rank_files else save.gathered_state)(
            optimizer
        )

    def _write(self, save: Save, contents: dict[str, Any], path: Any, storage_options: Any) -> None:
        is_local, io = isinstance(path, str | Path) and "://" not in str(path), self.checkpoint_io
        if has_parts := save.is_together and self._has_rank_files:
            if not is_local:
                raise ValueError(
                    f"rank_files and shard write to each node's file system, but the path is {path}. Use a local path."
                )
            sharded = {key: value for key, value in contents.items() if has_shards(value)}
            contents = contents | dict(
                zip(sharded, save.write_parts(rank_folder(path), [*sharded.values()]), strict=True)
            )
        if self.local_rank == 0 if has_parts else self.is_global_zero:
            # Lightning's own writer goes through the system's temporary folder, and from another disk that is a copy.
            if type(io).__name__ == "TorchCheckpointIO" and is_local:
                write_atomically(Path(path).expanduser(), lambda to: io.save_checkpoint(contents, to, storage_options))
            else:
                io.save_checkpoint(contents, path, storage_options=storage_options)
        if has_parts:
            save.finish(rank_folder(path))
        self._skips_barrier = not save.is_together  # the one that ends a save would hang if this rank saved alone

    def _takes_barrier(self) -> bool:
        skips, self._skips_barrier = self._skips_barrier, False
        return not skips

    def _folder_to_load(self) -> Path:
        """``last.ckpt`` may be a link to another checkpoint."""
        folder = rank_folder(self._loaded_path)
        return folder if folder.exists() else rank_folder(Path(str(self._loaded_path)).expanduser().resolve())


def rank_folder(path: Any) -> Path:
    return Path(f"{path}.ranks").expanduser()
