"""Parameters of a wrapped model that no optimizer of ours holds, and that the script may update by hand.

No engine exchanges their steps, so their gradients are averaged after each backward pass, as DDP would.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    """Most models have none. Their first backward pass shows that, and removes their hooks."""

    def __init__(self, topology: Topology, engines: Callable[[], Sequence[Engine]]) -> None:
        self._topology, self._engines = topology, engines
        self._of_model: dict[Module, dict[str, Tensor]] = {}
        self._hooks: dict[Module, list[Any]] = {}
        self._due: set[Module] = set()  # the models that the running backward pass has reached
        self._passes = 0

    def add_model(self, module: Module, params: Iterable[tuple[str, Tensor]]) -> None:
        self._of_model[module] = {name: param for name, param in params if param.requires_grad}
        self.watch()

    def watch(self) -> None:
        """Call it whenever the optimizers' parameters change."""
        for module, params in self._of_model.items() if self._topology.workers > 1 else ():
            self._remove_hooks(module)
            # On all of them, as a rank must join the others even if it has used none of the unheld ones.
            hook = partial(_on_gradient, weakref.ref(self), weakref.ref(module))
            trained = [each for each in params.values() if each.requires_grad]
            self._hooks[module] = [each.register_post_accumulate_grad_hook(hook) for each in trained]

    def forget(self) -> None:
        for module in self._of_model:
            self._remove_hooks(module)
        self._of_model, self._due = {}, set()

    def averaged(self) -> set[Tensor]:
        return {param for module in self._of_model for param in self._unheld_in(module).values()}

    def _unheld_in(self, module: Module) -> dict[str, Tensor]:
        held = {param for engine in self._engines() for param in tensors_of(engine.groups)}
        return {name: param for name, param in self._of_model[module].items() if param not in held}

    def _remove_hooks(self, module: Module) -> None:
        for hook in self._hooks.pop(module, ()):
            hook.remove()

    def _after_backward(self) -> None:
        due, self._due = self._due, set()
        for module in filter(due.__contains__, self._of_model):  # in the same order on every rank
            unheld = self._unheld_in(module)
            if unheld:
                self._average(unheld)
            else:
                self._remove_hooks(module)

    @torch.no_grad()
    def _average(self, unheld: Mapping[str, Tensor]) -> None:
        has_gradient = [param.grad is not None for param in unheld.values()]
        users = self._topology.world.sum_(torch.tensor(has_gradient, dtype=torch.int32, device="cpu")).tolist()
        used = [param for param, count in zip(unheld.values(), users, strict=True) if count]
        for bucket in _buckets(used):
            self._average_gradients(bucket)
        self._count(list(unheld), sum(param.numel() * param.element_size() for param in used))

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

    def _count(self, names: Sequence[str], nbytes: int) -> None:
        sent = AllReduce.cost(nbytes, self._topology.workers).sent_bytes
        for engine in self._engines()[:1]:
            engine.traffic.add(sent_bytes=sent, received_bytes=sent, ddp_bytes=sent)
        self._passes += 1
        if self._passes == _PASSES_BEFORE_WARNING and self._topology.world.rank == 0:
            warnings.warn(
                f"{len(names)} parameter(s), such as {names[0]}, require a gradient but are in no optimizer that the"
                f" framework was given. Averaging their gradients costs a round trip and {nbytes:,} bytes at every"
                " backward pass. To avoid that, put them in such an optimizer, or call requires_grad_(False) on them.",
                stacklevel=2,
            )


def _on_gradient(owner: "weakref.ref[UnheldParameters]", module: "weakref.ref[Module]", param: Tensor) -> None:
    unheld, model = owner(), module()
    if unheld is not None and model is not None and _syncs(model):
        unheld._due.add(model)
        call_after_backward(unheld._after_backward)  # each time, as an earlier pass may have raised before its end


def _syncs(module: Module) -> bool:
    if module in _accumulating:
        return False
    wrapper = _wrappers[module]() if module in _wrappers else None
    return wrapper is None or wrapper.require_backward_grad_sync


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
