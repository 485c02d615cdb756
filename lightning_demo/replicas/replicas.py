"""A model's copies on the ranks, with no DDP wrapper to keep them equal."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, WeakSet

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.ops.shards import local
from lightning_demo.sync.engine import has_engine
from lightning_demo.sync.params import check_sharding, tensors_of
from lightning_demo.torch_patches import ignored_by_ddp, is_dtensor

# For each wrapped model: the parameters that another optimizer may step, as their gradients are averaged.
_replicas: "WeakKeyDictionary[Module, WeakMethod[Callable[[], Collection[Tensor]]]]" = WeakKeyDictionary()
_wrapped: "WeakSet[Module]" = WeakSet()  # a script may go on with one after its job has let go of it
_guard: list[RemovableHandle] = []


def replicate(module: Module, topology: Topology, free_to_step: Callable[[], Collection[Tensor]]) -> None:
    """Give every rank rank 0's parameters and buffers, and let no optimizer part them from here on."""
    copy_from_rank_0(module, topology.world)
    shards = {name: param for name, param in module.named_parameters() if is_dtensor(param)}
    for name, param in shards.items():
        check_sharding(param, name, topology)
    topology.replicate.broadcast_changed(local(param) for param in shards.values() if local(param).numel())
    _replicas[module] = WeakMethod(free_to_step)
    _wrapped.add(module)
    if not _guard:
        _guard.append(register_optimizer_step_pre_hook(_refuse_local_step))


def shared(module: Module, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Without the tensors that the model tells DDP to ignore, which belong to their rank."""
    ignored = set(ignored_by_ddp(module))
    return ((name, tensor) for name, tensor in named if name not in ignored)


def shared_parameters() -> set[Tensor]:
    """Those of all wrapped models."""
    return {param for module in _wrapped for _, param in shared(module, module.named_parameters())}


def copy_from_rank_0(module: Module, communicator: Communicator) -> None:
    """Check that the ranks have built the same model, and copy what is not sharded from rank 0."""
    if any(isinstance(child, DistributedDataParallel) for child in module.modules()):
        raise TypeError(
            "The model is already wrapped in DistributedDataParallel, which would all-reduce its gradients."
            " Pass the plain module."
        )
    tensors = dict(shared(module, chain(module.named_parameters(), module.named_buffers())))
    lazy = [name for name, tensor in tensors.items() if is_lazy(tensor)]
    if lazy:
        raise RuntimeError(f"{lazy[0]} is not initialized yet. Run one forward pass before training is set up.")
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if empty:
        raise RuntimeError(
            f"{empty[0]} is on the meta device. Build the model on the CPU, or shard it yourself with fully_shard and"
            " then call to_empty() and initialize it."
        )
    shapes = {name: f"{list(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()}
    differences = communicator.differences(shapes)
    if differences:
        raise RuntimeError(f"The ranks built different models: {differences}. Build the same one on all of them.")
    communicator.broadcast_changed(tensor for tensor in tensors.values() if tensor.numel() and not is_dtensor(tensor))


def release(module: Module) -> None:
    _replicas.pop(module, None)
    if _guard and not _replicas:
        _guard.pop().remove()


def _refuse_local_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Under DDP any optimizer keeps the replicas equal. Here one that we never saw could let them drift apart."""
    if has_engine(optimizer) or not _replicas or Communicator().size == 1:
        return
    if any(isinstance(each, Optimizer) and has_engine(each) for each in vars(optimizer).values()):
        return  # a wrapper, such as Lookahead, around one that we follow
    params = set(tensors_of(optimizer.param_groups))
    for module, reference in list(_replicas.items()):
        stepped = params.intersection(param for _, param in shared(module, module.named_parameters()))
        free_to_step = reference()
        if not stepped or free_to_step is None or stepped.issubset(free_to_step()):
            continue
        raise RuntimeError(
            f"{type(optimizer).__name__} is about to step a model that lightning-demo trains, but was never handed"
            " over, so the method cannot follow its steps. Return it from configure_optimizers(), or pass it to"
            " fabric.setup() or accelerator.prepare()."
        )
