"""What the Trainer's and Fabric's strategies share."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.checkpoint.folders import Folder, local_path
from lightning_demo.checkpoint.saving import Save
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.elastic.process_group import current_world, is_joining, is_leader, making_elastic_groups
from lightning_demo.job.job import Job
from lightning_demo.options import check_choice, switch
from lightning_demo.options.job import METHODS, split_options
from lightning_demo.options.trial import Trial
from lightning_demo.replicas import sharding
from lightning_demo.replicas.node_replica import DDP_ARGUMENTS, NodeReplica, shares_buffers
from lightning_demo.strategies.elastic import Leadership
from lightning_demo.strategies.ray_train import RayHooks
from lightning_demo.strategies.writer import (
    Writer,
    finish_interrupted_save,
    path_beside_rank_0s,
    rank_folder,
    writes_to_its_path,
)

# DDPStrategy's arguments that mean something without its wrapper. It would swallow any other, typos included.
_LAUNCH_ARGUMENTS = "accelerator parallel_devices cluster_environment checkpoint_io process_group_backend start_method"
_REFUSED_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class CommonHooks(RayHooks):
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
        if self._job_options.local_metrics:
            raise TypeError(
                "local_metrics is for Accelerate's gathers. Under Lightning, remove it, and log without sync_dist."
            )
        launch, self._node_ddp_arguments = (
            {n: given[n] for n in given.keys() & ns} for ns in (launch_names, DDP_ARGUMENTS)
        )
        check_choice("start_method", launch.get("start_method", "popen"), ("popen", "spawn", "fork", "forkserver"))
        self._is_spawned = launch.get("start_method", "popen") != "popen"
        self._mesh: DeviceMesh | None = None
        self._save: Save | None = None
        self._leadership: Leadership | None = None
        self._splits_state = False  # of that save, into rank files
        self._writer = Writer()
        self._skips_barrier = False
        self._loaded_path: Any = None
        super().__init__(**launch, timeout=timedelta(seconds=self._job_options.timeout))  # type: ignore[call-arg]

    @property
    def device_mesh(self) -> DeviceMesh:
        """With ``shard``: for ``fully_shard(module, mesh=device_mesh["shard"])``, before the model is set up."""
        if self._mesh is None:
            raise RuntimeError("The device mesh needs shard=True, and exists once the processes have started.")
        return self._mesh

    @property
    def is_global_zero(self) -> bool:
        """Under ``min_workers``, another rank does rank 0's work while that is away."""
        return cast(Any, super()).is_global_zero if self._leadership is None else is_leader()

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """Wrap the making of the process group."""
        # Lightning's own guard only looks for "ddp" in the strategy's name.
        if self.root_device.type == "mps":
            raise ValueError(
                f"{self._options.title} needs torch.distributed, which MPS does not support. Pass accelerator='cpu'."
            )
        try:
            with making_elastic_groups(self._options, self._job_options, self.local_rank):
                yield
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            raise RuntimeError(
                f"The ranks did not all connect (timeout: {self._job_options.timeout:g} s). Check that every node was"
                f" started, with the same MASTER_ADDR and MASTER_PORT, and can reach that port. torch says: {error}"
            ) from error
        elastic = current_world()
        self._leadership = None if elastic is None else Leadership(elastic)
        asked = self._num_nodes_asked_for
        if self.num_nodes != asked:
            report = rank_zero_warn if self.num_nodes < asked else rank_zero_info
            report(f"torchrun started {self.num_nodes} node(s), so that replaces num_nodes={asked}.")
        if switch.requested() and switch.read_options()[0] != self._options and Trial.current() is None:
            rank_zero_info(f"{switch.requested()} is not used, as the script has chosen its strategy.")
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
        job.add_model(module, share_buffers=shares_buffers(arguments))
        trains = any(param.requires_grad for param in module.parameters())
        return NodeReplica(module, node, **arguments) if trains and node.size > 1 and self._mesh is None else module

    @property
    def _always_has_parts(self) -> bool:
        return bool(self._job_options.rank_files or self._job_options.shard)

    def _begin_save(self, job: Job) -> Save:
        self._save = save = Save(job)
        # Another CheckpointIO may keep its file anywhere, so no folder is put beside it unasked.
        may_choose = self._job_options.rank_files is None and writes_to_its_path(self.checkpoint_io)
        self._splits_state = save.is_together and (
            self._always_has_parts or (may_choose and save.is_too_large_to_gather())
        )
        return save

    def _optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        save = self._save
        if save is None:  # scripts ask for it on one rank, so it must not be a collective
            return optimizer.state_dict()
        return save.state_for_rank_file(optimizer) if self._splits_state else save.gathered_state(optimizer)

    @property
    def num_nodes(self) -> int:
        """Under torchrun the launcher decides, as an elastic job restarts with however many nodes it has."""
        is_torchrun = type(self.cluster_environment).__name__ == "TorchElasticEnvironment"
        if is_torchrun and os.environ.get("LOCAL_WORLD_SIZE") == str(self.num_processes):
            return int(os.environ["WORLD_SIZE"]) // self.num_processes
        return self._num_nodes_asked_for

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        cast(Any, super(CommonHooks, type(self))).num_nodes.fset(self, count)

    @property
    def _num_nodes_asked_for(self) -> int:
        return cast(Any, super()).num_nodes

    def _write(self, save: Save, contents: dict[str, Any], path: Any, storage_options: Any) -> None:
        contents = save.with_all_ranks_states(contents, self._splits_state)
        if self._splits_state and (self._always_has_parts or save.has_rank_files):
            # Under DDP only rank 0's path counts, and the others' may differ, as by a metric in the name.
            # Ray gives each rank a folder of its own, and merges them into one checkpoint.
            keeps_folder = self._always_has_parts or self.is_under_ray
            agreed = path_beside_rank_0s(path, save.of_rank_0(str(path)), keeps_folder)
            self._writer.write_with_parts(self, save, contents, path, agreed, storage_options)
        else:
            self._writer.write_single_file(self, save, contents, path, storage_options)
        self._skips_barrier = not save.is_together  # the one that ends a save would hang if this rank saved alone

    def _takes_barrier(self) -> bool:
        skips, self._skips_barrier = self._skips_barrier, False
        return not skips

    def _begin_load(self, path: Any) -> Any:
        """Returns the path to load."""
        self._writer.wait()
        job: Job | None = self._job
        gather = partial(job.gather_if_all_arrive, "a load") if job else Communicator().all_gather_object
        self._loaded_path = path if is_joining() else finish_interrupted_save(path, gather)
        if job is not None:
            job.rank_files.last_read = self._folder_to_load()
        return self._loaded_path

    def _loading(self, optimizers: Iterable[Any]) -> AbstractContextManager[None]:
        job: Job | None = self._job
        return nullcontext() if job is None else job.rank_files.loading(optimizers, self._folder_to_load)

    def _folder_to_load(self) -> Folder:
        """``last.ckpt`` may be a link to another checkpoint."""
        local = local_path(self._loaded_path)
        if local is not None and rank_folder(local.resolve()).names("*"):
            return rank_folder(local.resolve())
        return rank_folder(self._loaded_path)
