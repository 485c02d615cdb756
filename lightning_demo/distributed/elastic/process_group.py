"""A process group on the elastic world, which takes the place of the one that a script or a framework asks for.

Groups within a worker stay on the backend that was asked for, so NCCL still does the work inside a node.
"""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_demo.distributed import open_files
from lightning_demo.distributed.elastic import collectives
from lightning_demo.distributed.elastic.collectives import Rounds
from lightning_demo.distributed.elastic.discovery import Place
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions
from lightning_demo.torch_patches import PythonProcessGroup
from lightning_demo.wrapping import wrap_everywhere

BACKEND = "lightning_demo"

_COMBINE: dict[str, collectives.Combine] = {
    **{"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum},
    **{"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor},
}

_world: ElasticWorld | None = None


def current_world() -> ElasticWorld | None:
    """If the default process group is ours."""
    return _world if _world is not None and _world.is_in_this_process and dist.is_initialized() else None


def is_joining() -> bool:
    """Whether this process is about to get a running job's state. That job may be replacing its checkpoint."""
    world = current_world()
    return world is not None and world.is_joining


def is_leader() -> bool:
    """Whether this process is the one to write logs and checkpoints.

    That is rank 0 or, under ``min_workers``, the lowest rank that is in the job now.
    """
    if _world is not None and _world.is_in_this_process and (_world.is_closed != dist.is_initialized()):
        return _world.is_leader
    return not dist.is_initialized() or dist.get_rank() == 0


def making_elastic_groups(
    options: Options, job_options: JobOptions, local_rank: int | None = None
) -> AbstractContextManager[Any]:
    """In the block, ``init_process_group`` starts an elastic world or finds one, if the options ask for that."""
    if job_options.min_workers is None:
        return nullcontext()
    script = getattr(sys.modules["__main__"], "__file__", "")
    settings = options.describe() | vars(job_options) | {"report": None, "the script": Path(script).name}
    settings["the run's id"] = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return wrap_everywhere(dist.init_process_group, partial(_init_process_group, job_options, settings, local_rank))


def _init_process_group(
    options: JobOptions,
    settings: Mapping[str, Any],
    local_rank: int | None,
    original: Callable[..., None],
    *args: Any,
    **kwargs: Any,
) -> None:
    global _world
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    place = None if given.get("backend") == BACKEND or dist.is_initialized() else _place(given, local_rank)
    if place is None or place.size == 1:
        original(*args, **kwargs)
        return
    open_files.require_room([open_files.raise_limit()], 2 * place.size, store_connections=0)
    _world = world = ElasticWorld(place, options, settings)
    patches = ExitStack()

    def make_group(of: Any, _: Any) -> ElasticGroup:
        ranks = list(of.global_ranks_in_group) or list(range(place.size))
        return ElasticGroup(world, ranks, of.group_id, None if of.global_ranks_in_group else patches)

    dist.Backend.register_backend(BACKEND, make_group, extended_api=True, devices=["cpu", "cuda"])
    timeout = timedelta(seconds=options.timeout)
    original(BACKEND, store=world.worker_store(), rank=place.rank, world_size=place.size, timeout=timeout)
    within = str(given.get("backend") or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"))
    patches.enter_context(wrap_everywhere(dist.new_group, partial(_new_group, world, within)))
    for name in ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"):
        patches.enter_context(wrap_everywhere(getattr(dist, name), _repeated_after_loss))


def _place(given: Mapping[str, Any], local_rank: int | None) -> Place:
    url, variables = urlparse(given.get("init_method") or "env://"), os.environ
    try:
        if given.get("store") is not None or url.scheme not in ("env", "tcp"):
            raise KeyError("MASTER_ADDR")
        master = url.hostname or variables["MASTER_ADDR"], url.port or int(variables["MASTER_PORT"])
        rank, size = (given.get(name, -1) for name in ("rank", "world_size"))
        rank, size = int(variables["RANK"] if rank < 0 else rank), int(variables["WORLD_SIZE"] if size < 0 else size)
    except KeyError as error:
        raise ValueError(
            f"Under min_workers, the ranks find each other by MASTER_ADDR and MASTER_PORT, but {error.args[0]} is not"
            " set or not used. Launch the script with torchrun, and give init_process_group no store and no file."
        ) from None
    if local_rank is None:
        local_rank = int(variables.get("LOCAL_RANK") or variables.get("SLURM_LOCALID") or 0)
    return Place(rank, size, local_rank, master)


def _new_group(world: ElasticWorld, within: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if len(world.mesh.roster.workers_of(given.get("ranks") or range(world.place.size))) > 1:
        return original(**given | {"backend": BACKEND, "pg_options": None})
    return original(**given | {"backend": within if given.get("backend") in (None, BACKEND) else given["backend"]})


class _LostMidway(Exception):
    """All live ranks raise this together."""


def _repeated_after_loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch sends objects' sizes first and their bytes second, and both must come from the same ranks."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    group = given.get("group") or dist.group.WORLD
    if not isinstance(group, ElasticGroup):
        return original(*args, **kwargs)
    while True:
        try:
            group.expected_live = None
            group.barrier()
            group.expected_live = group.last_live
            return original(**_with_live_source(given, group, original))
        except _LostMidway:
            continue
        finally:
            group.expected_live = None


def _with_live_source(given: Mapping[str, Any], group: "ElasticGroup", function: Callable[..., Any]) -> dict[str, Any]:
    """Only the rank that takes itself for the source pickles its objects."""
    end = next((name for name in ("src", "dst") if name in inspect.signature(function).parameters), None)
    if end is None:
        return dict(given)
    place = given.get(f"group_{end}")
    rank = (given.get(end) or 0) if place is None else group.ranks[place]
    rest = {name: value for name, value in given.items() if name != f"group_{end}"}
    stand_in = rank if rank in group.last_live else group.last_live[0]
    if stand_in != rank and "scatter_object_output_list" in given:
        raise RuntimeError(
            f"Rank {rank} is not in the job now, so it cannot scatter objects, as torch.distributed.checkpoint has it"
            " do. Under min_workers, save and load through Lightning or Accelerate, or pass a group within the worker."
        )
    if stand_in != rank and end == "dst" and stand_in == dist.get_rank() and not rest.get("object_gather_list"):
        rest["object_gather_list"] = [None] * len(group.ranks)
    return {**rest, end: stand_in}


class _Done(dist.Work):
    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._tensors = list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> "torch.futures.Future[Any]":
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class ElasticGroup(PythonProcessGroup):
    """Each call has finished when it returns. ``patches`` belong to the default group, and come off with it.

    A lost rank answers with the value of a live one, and a sum is scaled up to the full number of ranks.
    """

    def __init__(self, world: ElasticWorld, ranks: list[int], name: str, patches: ExitStack | None) -> None:
        super().__init__(ranks.index(world.place.rank), len(ranks), BACKEND, name)
        self._world, self.ranks, self._channel, self._patches = world, ranks, f"group {name}", patches
        self.last_live: list[int] = ranks
        self.expected_live: list[int] | None = None

    def collectives_begun(self) -> int:
        return self._world.channels.count_started(self._channel)

    def shutdown(self) -> None:
        if self._patches is not None:
            self._patches.close()
            error = sys.exc_info()[1]
            self._world.close(self._world.watchdog.describe_own_end(error if isinstance(error, Exception) else None))

    def barrier(self, opts: Any = None) -> dist.Work:
        self._run(lambda _: None)  # every collective ends with a round among all
        return _Done()

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            _write([tensor], [self._reduced(tensor, opts)])
        return _Done(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        total, root = self._reduced(tensors[0], opts), self.ranks[opts.rootRank]
        if self._world.place.rank == (root if root in self.last_live else self.last_live[0]):
            _write(tensors, [total])
        return _Done(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            received = self._run(partial(collectives.broadcast, _sent(tensor), self.ranks[opts.rootRank]))
            _write([tensor], [received.clone()])
        return _Done(tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        for output, tensor in zip(outputs, inputs, strict=True):
            _write(output, self._run(partial(collectives.all_gather, _sent(tensor))))
        return _Done(outputs[0])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        _write([output], [torch.cat(self._run(partial(collectives.all_gather, _sent(tensor))))])
        return _Done([output])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        parts = self._run(partial(collectives.gather, _sent(inputs[0]), self.ranks[opts.rootRank]))
        if outputs and parts:
            _write(outputs[0], parts)
        return _Done()

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:  # type: ignore[override]
        parts = [_sent(each) for each in inputs[0]] if inputs else [outputs[0].new_empty(0, device="cpu")] * self.size()
        received = self._run(partial(collectives.all_to_all, parts))[opts.rootRank]
        if received is not None:  # or its source is lost, and nobody has the data
            _write(outputs, [received])
        return _Done(outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:  # type: ignore[override]
        total = self._reduced(torch.cat([each.reshape(-1) for each in inputs[0]]), opts)
        _write(outputs, [total.split([each.numel() for each in inputs[0]])[self.rank()]])
        return _Done(outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter([output], [list(tensor.reshape(-1).tensor_split(self.size()))], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        received = self._run(partial(collectives.all_to_all, list(map(_sent, inputs))))
        _write(
            outputs,
            [torch.zeros_like(to) if each is None else each for to, each in zip(outputs, received, strict=True)],
        )
        return _Done(outputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, from_each: list[int], to_each: list[int], opts: Any = None
    ) -> dist.Work:
        def parts(whole: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(whole.split(sizes) if sizes else whole.tensor_split(self.size()))

        return self.alltoall(parts(output, from_each), parts(tensor, to_each))

    def send(self, *args: Any) -> NoReturn:
        raise RuntimeError(
            "Under min_workers, a script cannot send to or receive from one rank of another worker, since that rank"
            " may be gone. Use a collective, such as broadcast or all_gather."
        )

    recv = recv_anysource = send  # type: ignore[assignment]

    def _reduced(self, tensor: Tensor, opts: Any) -> Tensor:
        operation = getattr(opts, "reduceOp", opts or dist.ReduceOp.SUM)
        name = next((name for name in _COMBINE if operation == getattr(dist.ReduceOp, name)), None)
        if name is None:
            raise ValueError(f"Under min_workers, the reductions are {', '.join(_COMBINE)}. Use one of them.")
        total: Tensor = self._run(partial(collectives.all_reduce, _sent(tensor), _COMBINE[name]))
        return total / self.size() if name == "AVG" else total

    def _run(self, function: Callable[[Rounds], Any]) -> Any:
        outcome = self._world.start(self._channel, self.ranks, function)()
        self.last_live = outcome.live
        if self.expected_live not in (None, self.last_live):
            raise _LostMidway
        return outcome.result


def _sent(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().cpu()


@torch.no_grad()
def _write(targets: Sequence[Tensor], flat: Sequence[Tensor]) -> None:
    """A lost rank's place may have another size than its stand-in's, and then gets zeros."""
    for target, values in zip(targets, flat, strict=True):
        if values.numel() == target.numel():
            whole = values.view(target.shape)
            target.copy_(whole.to_sparse(target.sparse_dim()) if target.is_sparse else whole)
        else:
            target.zero_()
