"""Parameters of a wrapped model that no optimizer of ours holds, and that the script may update by hand.

No engine exchanges their steps, so their gradients are averaged after each backward pass, as DDP would.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_demo.distributed.topology import Topology
from lightning_demo.ops.shards import local
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import tensors_of
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.torch_patches import call_after_backward

_BUCKET_BYTES = 32 << 20
_PASSES_BEFORE_WARNING = 8  # a script may take a few gradients before it builds its optimizer

_accumulating: "weakref.WeakSet[Module]" = weakref.WeakSet()
_wrappers: "weakref.WeakKeyDictionary[Module, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def follow_no_sync(wrapper: DistributedDataParallel) -> None:
    _wrappers[wrapper.module] = weakref.ref(wrapper)


@contextmanager
def no_sync(module: Module) -> Iterator[None]:
    """As DDP's, for a model that has no wrapper: in the block, its gradients stay with their rank."""
    was_accumulating = module in _accumulating
    _accumulating.add(module)
    try:
        yield
    finally:
        if not was_accumulating:
            _accumulating.discard(module)


class UnheldParameters:
    """Most jobs have none. Their first backward pass shows that, and removes the hooks."""

    def __init__(self, topology: Topology, engines: Callable[[], Sequence[Engine]]) -> None:
        self._topology, self._engines = topology, engines
        self._of_model: dict[Module, dict[str, Tensor]] = {}
        self._hooks: list[Any] = []
        self._is_due, self._passes = False, 0

    def add_model(self, module: Module, params: Iterable[tuple[str, Tensor]]) -> None:
        self._of_model[module] = {name: param for name, param in params if param.requires_grad}
        self.watch()

    def watch(self) -> None:
        """Call it whenever the optimizers' parameters change."""
        self._remove_hooks()
        for module, params in self._of_model.items() if self._topology.workers > 1 else ():
            # On all of them, as a rank must join the others even if it has used none of the unheld ones.
            hook = partial(_on_gradient, weakref.ref(self), weakref.ref(module))
            self._hooks += [each.register_post_accumulate_grad_hook(hook) for each in params.values() if _trains(each)]

    def forget(self) -> None:
        self._remove_hooks()
        self._of_model = {}

    def averaged(self) -> dict[Tensor, tuple[Module, str]]:
        """Each with its model and its name."""
        held = {param for engine in self._engines() for param in tensors_of(engine.groups)}
        named = ((param, module, name) for module, params in self._of_model.items() for name, param in params.items())
        return {param: (module, name) for param, module, name in named if param not in held}

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _average(self) -> None:
        is_due, self._is_due = self._is_due, False
        if not is_due:
            return
        if not (unheld := self.averaged()):
            self._remove_hooks()
            return
        params = [param for param, (module, _) in unheld.items() if _syncs(module)]
        has_gradient = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device="cpu")
        users = self._topology.world.sum_(has_gradient).tolist() if params else []
        used = [param for param, count in zip(params, users, strict=True) if count]
        with torch.no_grad():
            for bucket in _buckets(used):
                self._average_gradients(bucket)
        if used:
            self._count(used, unheld[used[0]][1])

    def _average_gradients(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        gradients: list[Any] = [param.grad for param in params]
        dense = [each.to_dense() if each.is_sparse else local(each) for each in gradients]
        flat = torch.cat([each.reshape(-1) for each in dense]).div_(self._topology.workers)
        means = self._topology.replicate.sum_(flat).split([each.numel() for each in dense])
        for param, gradient, target, mean in zip(params, gradients, dense, means, strict=True):
            target.copy_(mean.view_as(target))
            if gradient.is_sparse:
                param.grad = target.to_sparse(gradient.sparse_dim())

    def _count(self, params: Sequence[Tensor], first_name: str) -> None:
        nbytes = sum(param.numel() * param.element_size() for param in params)
        sent = AllReduce.cost(nbytes, self._topology.workers).sent_bytes
        for engine in self._engines()[:1]:
            engine.traffic.add(sent_bytes=sent, received_bytes=sent, ddp_bytes=sent)
        self._passes += 1
        if self._passes == _PASSES_BEFORE_WARNING and self._topology.world.rank == 0:
            warnings.warn(
                f"{len(params)} parameter(s), such as {first_name}, get gradients but are in no optimizer that the"
                f" framework was given. Their {nbytes:,} bytes are averaged after every backward pass, as slowly as"
                " under DDP. To avoid that, put them in such an optimizer, or call requires_grad_(False) on them.",
                stacklevel=2,
            )


def _on_gradient(owner: "weakref.ref[UnheldParameters]", module: "weakref.ref[Module]", param: Tensor) -> None:
    if (unheld := owner()) is not None and _syncs(module()):
        unheld._is_due = True
        call_after_backward(unheld._average)  # each time, as an earlier pass may have raised before its callback ran


def _syncs(module: Module | None) -> bool:
    if module is None or module in _accumulating:
        return False
    wrapper = _wrappers[module]() if module in _wrappers else None
    return wrapper is None or wrapper.require_backward_grad_sync


def _trains(param: Tensor) -> bool:
    return param.requires_grad and param.is_leaf


def _buckets(params: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs that can share one message."""
    bucket: list[Tensor] = []
    nbytes = 0
    for param in params:
        if bucket and (nbytes > _BUCKET_BYTES or (param.dtype, param.device) != (bucket[0].dtype, bucket[0].device)):
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(param)
        nbytes += param.numel() * param.element_size()
    if bucket:
        yield bucket
