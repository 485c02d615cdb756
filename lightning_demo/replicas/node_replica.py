"""DDP among one worker's ranks."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.replicas import unheld
from lightning_demo.torch_patches import drop_reducer

# These go to the node's DDP, so they have no effect where a worker is a single rank.
_PASSED_ON = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb")
# DDP's own arguments that still mean something. forward_sync_buffers is the newer name of broadcast_buffers.
DDP_ARGUMENTS = (*_PASSED_ON, "broadcast_buffers", "forward_sync_buffers")
# The job has given every rank the same weights already, and shares the buffers itself.
WITHOUT_BROADCASTS = (
    {"forward_sync_buffers": False, "init_sync": False}
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    else {"broadcast_buffers": False}
)


def shares_buffers(ddp_arguments: Mapping[str, Any]) -> bool:
    return bool(ddp_arguments.get("forward_sync_buffers", ddp_arguments.get("broadcast_buffers", True)))


class NodeReplica(DistributedDataParallel):
    """Averages gradients over the fast link. Unlike DDP, it also does so for parameters that are unfrozen later."""

    def __init__(self, module: Module, node: Communicator, **arguments: Any) -> None:
        device = next(module.parameters()).device
        self._node = node
        self._arguments = {
            **{name: value for name, value in arguments.items() if name in _PASSED_ON},
            **WITHOUT_BROADCASTS,
            "device_ids": None if device.type == "cpu" else [device],
        }
        self._wrap(module)
        unheld.follow_no_sync(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._frozen and torch.is_grad_enabled() and any(param.requires_grad for param in self._frozen):
            self._rewrap_with_unfrozen()
        return super().forward(*args, **kwargs)

    def _wrap(self, module: Module) -> None:
        super().__init__(module, process_group=self._node.group, **self._arguments)
        self.training = module.training
        self._frozen = [param for param in module.parameters() if not param.requires_grad]

    @torch.compiler.disable
    def _rewrap_with_unfrozen(self) -> None:
        module, syncs, frozen = self.module, self.require_backward_grad_sync, set(self._frozen)
        toggled = [param for param in module.parameters() if not param.requires_grad and param not in frozen]
        drop_reducer(self)
        for param in toggled:
            param.requires_grad_(True)
        self._wrap(module)
        for param in toggled:
            param.requires_grad_(False)
        self.require_backward_grad_sync = syncs

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A model wrapped in DDP within its node cannot be copied or pickled. Use its `.module`.")
