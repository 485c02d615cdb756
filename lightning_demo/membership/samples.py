"""Ranks with larger batches count for more, so that every sample counts the same."""

from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.torch_patches import samples_in

_STEPS_A_COUNT = 32

# Not in the hooks themselves, which a copy of the model would inherit.
_counting: "WeakKeyDictionary[Module, ref[SampleWeights]]" = WeakKeyDictionary()


class SampleWeights:
    """A loss is taken to be a mean over its batch, whose size is the length of its first tensor.

    The ranks compare their counts after the first step that they take together, and then now and again.
    """

    def __init__(self, world: ElasticWorld) -> None:
        self._world, self.is_on = world, world.options.weigh_by_samples
        self.weight, self._steps, self._samples = 1.0, 0, 0

    def count_inputs_of(self, module: Module) -> RemovableHandle:
        _counting[module] = ref(self)
        return module.register_forward_pre_hook(_before_forward, with_kwargs=True)

    def count(self, batch: Any) -> None:
        self._samples += samples_in(batch)

    def weigh(self, loss: Any) -> None:
        """Before its backward pass. The script still sees the loss as it was."""
        if self.weight != 1 and isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * self.weight)

    def after_step(self) -> None:
        """Collective."""
        self._steps += 1
        if self.is_on and self._steps % _STEPS_A_COUNT == 1:
            counts = self._world.gather(self._samples).values()
            self.weight = self._samples * len(counts) / sum(counts) if all(counts) else 1.0
            self._samples = 0

    def start_again(self) -> None:
        self._steps = self._samples = 0


@torch.compiler.disable
def _before_forward(module: Module, args: Any, kwargs: Any) -> None:
    weights = _counting[module]() if module in _counting else None
    if weights is not None and module.training and torch.is_grad_enabled():
        weights.count((args, kwargs))
