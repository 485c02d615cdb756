"""FSDP2 among one worker's ranks, for models that are larger than a GPU."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.elastic.process_group import current_world
from lightning_demo.distributed.topology import group_of, ranks_per_worker
from lightning_demo.ops.shards import local, own_rows
from lightning_demo.options import did_you_mean
from lightning_demo.options.job import JobOptions
from lightning_demo.replicas import replicas
from lightning_demo.torch_patches import is_dtensor

_SUCCESSOR = "_demo_shard"  # on a parameter that FSDP2 has replaced
_IS_READY = "_demo_loads_whole_weights"


def device_mesh(device: torch.device, local_rank: int, options: JobOptions) -> DeviceMesh:
    """All ranks, with the dimensions "replicate" between workers and "shard" within one. Collective."""
    if not hasattr(dist.fsdp, "fully_shard"):
        raise RuntimeError(f"shard needs FSDP2, which torch {torch.__version__} lacks. Install torch 2.6 or newer.")
    world, timeout = Communicator(), context.apply_timeout(options)
    elastic, local_ranks = current_world(), world.all_gather_object(local_rank)
    size = elastic.worker_size if elastic else ranks_per_worker(local_ranks, options.ranks_per_worker, whole_node=True)
    groups = [group_of(world.size // size, size, timeout), group_of(size, 1, timeout)]
    ranks = torch.arange(world.size, device="cpu").view(-1, size)
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=("replicate", "shard"))


def is_sharded(module: nn.Module) -> bool:
    return bool(units_of(module))


def units_of(module: nn.Module) -> list[Any]:
    """The modules that FSDP2 manages."""
    return [each for each in module.modules() if isinstance(each, getattr(dist.fsdp, "FSDPModule", ()))]


def shard(module: nn.Module, mesh: DeviceMesh, options: JobOptions, methods: Iterable[str] = ()) -> None:
    """Cut up rank 0's weights, unless the script has sharded the model itself. ``methods`` act like ``forward``."""
    if not is_sharded(module):
        blocks = _blocks(module, options.shard)
        loaders = _ranks_around_a_loader(module, mesh)
        if loaders is None:
            replicas.copy_from_rank_0(module, Communicator())
        names = {param: name for name, param in module.named_parameters()}
        for unit in (*blocks, module):
            whole = [param for param in unit.parameters() if not is_dtensor(param)]
            if loaders is not None:
                _fill([*whole, *(module.buffers() if unit is module else ())], loaders, mesh.device_type)
            dist.fsdp.fully_shard(unit, mesh=mesh["shard"])
            # An optimizer may still hold the whole weights, which are on the device by now.
            for param in whole:
                param.data = param.new_empty(0)
        shards = dict(module.named_parameters())
        for param, name in names.items():
            setattr(param, _SUCCESSOR, shards[name])
        for method in methods:
            dist.fsdp.register_fsdp_forward_method(module, method)
    if not hasattr(module, _IS_READY):
        setattr(module, _IS_READY, True)
        module.register_load_state_dict_pre_hook(_cut_whole_weights)


def _ranks_around_a_loader(module: nn.Module, mesh: DeviceMesh) -> Communicator | None:
    """If some ranks have left the weights on the meta device: the smallest group whose first rank has them."""
    is_empty = Communicator().all_gather_object(any(param.is_meta for param in module.parameters()))
    if is_empty[0] or not any(is_empty):
        return None
    return Communicator() if any(is_empty[:: mesh["shard"].size()]) else Communicator(mesh["shard"].get_group())


def _fill(tensors: Sequence[Tensor], ranks: Communicator, device: str) -> None:
    """From the first rank. Each stays the same object, so tied weights stay tied."""
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device)
            torch.utils.swap_tensors(
                tensor, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            )
    ranks.broadcast(tensors)


def point_at_shards(optimizer: Optimizer) -> None:
    """For an optimizer that was built before its model was sharded."""
    for group in optimizer.param_groups:
        if any(hasattr(param, _SUCCESSOR) and optimizer.state.get(param) for param in group["params"]):
            raise RuntimeError(
                f"{type(optimizer).__name__} has state for weights that have since been sharded. Load its state after"
                " fabric.setup() or accelerator.prepare()."
            )
        group["params"][:] = [getattr(param, _SUCCESSOR, param) for param in group["params"]]


def whole_state_dict(module: nn.Module) -> dict[str, Any]:
    """On the CPU of each worker's first rank; the others get an empty one. Call it on all of a worker's ranks."""
    state_dict = module.state_dict(keep_vars=True)
    is_first = all(not value.device_mesh.get_local_rank() for value in state_dict.values() if is_dtensor(value))
    gathered: dict[int, Any] = {}  # so that tied weights stay tied
    for value in state_dict.values():
        if isinstance(value, Tensor) and id(value) not in gathered:
            whole = cast(Any, value).detach().full_tensor() if is_dtensor(value) else value.detach()
            gathered[id(value)] = whole.cpu() if is_first else None
    return {name: gathered.get(id(value), value) for name, value in state_dict.items()} if is_first else {}


@contextmanager
def whole_weights(module: nn.Module) -> Iterator[None]:
    """In the block, ``module.state_dict()`` is :func:`whole_state_dict`'s, and needs no other rank."""
    whole = whole_state_dict(module)

    def substitute(_: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        state_dict.update({prefix + name: value for name, value in whole.items()})

    with module.register_state_dict_post_hook(substitute):
        yield


def _blocks(model: nn.Module, classes: bool | Sequence[str]) -> list[nn.Module]:
    """The modules that are gathered one at a time, inner ones first."""
    if isinstance(classes, bool):
        found = list(_repeated(model))
    else:
        known = {type(each).__name__ for each in model.modules()}
        found = [each for each in model.modules() if type(each).__name__ in classes and each is not model]
        if not known & set(classes):
            raise ValueError(
                f"shard names {', '.join(classes)}, but {type(model).__name__} has no module of that class."
                f"{did_you_mean(classes[0], known)} Name its repeated block, or pass shard=True."
            )
    # FSDP2 needs all uses of a tied weight in one unit.
    uses = _uses(model)
    within = {block: _uses(block) for block in found}
    return [block for block in reversed(found) if within[block] and all(uses[p] == n for p, n in within[block].items())]


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _repeated(child)


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(param for _, param in module.named_parameters(remove_duplicate=False))


def _cut_whole_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets ``load_state_dict`` take an ordinary checkpoint."""
    for unit in units_of(module):
        unit.reshard()
    for name, param in module.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        whole = state_dict.get(name)
        if is_dtensor(param) and isinstance(whole, Tensor) and not is_dtensor(whole) and whole.shape == param.shape:
            local(param).copy_(own_rows(whole, param))
            state_dict[name] = param.detach()
