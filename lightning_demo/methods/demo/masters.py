"""Master copies of 16-bit weights, in whose rounding one worker's part of a step would be lost."""

import torch
from torch import Tensor

from lightning_demo.methods.demo.plan import weights_in_model
from lightning_demo.ops.shards import local
from lightning_demo.sync.params import Param

MASTER = "master_weights"  # in a parameter's entry of a checkpoint


class MasterWeights:
    def __init__(self) -> None:
        self.by_param: dict[Tensor, Tensor] = {}

    def of(self, param: Param) -> Tensor:
        """The weights themselves, if they need no master."""
        weights, master = weights_in_model(param), self.by_param.get(param.tensor)
        is_trained = master is not None or param.tensor.requires_grad or param.tensor.grad is not None
        if weights.dtype == param.working_dtype or not is_trained:
            return weights
        if master is None or master.shape != weights.shape:
            master = weights.detach().to(param.working_dtype)
        self.by_param[param.tensor] = master = master.to(weights.device)
        return master

    def read_model(self) -> None:
        """Take in whatever the script has written. A master counts where it rounds to the weights."""
        for weights, master in self._pairs():
            weights = weights.to(master.device)
            torch.where(master.to(weights.dtype) == weights, master, weights, out=master)

    def write_model(self) -> None:
        for weights, master in self._pairs():
            weights.copy_(master)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = ((local(tensor).detach(), master) for tensor, master in self.by_param.items())
        return [(weights, master) for weights, master in pairs if weights.dtype != master.dtype]
