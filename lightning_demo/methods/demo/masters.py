"""Master copies of 16-bit weights, in whose rounding one worker's part of a step would be lost."""

from torch import Tensor

from lightning_demo.methods.demo.dispatch import choose_ops
from lightning_demo.methods.demo.plan import weights_in_model
from lightning_demo.ops.shards import local
from lightning_demo.sync.params import Param

MASTER = "master_weights"  # in a parameter's entry of a checkpoint


class MasterWeights:
    def __init__(self, fused: bool) -> None:
        self._fused = fused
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
        weights, masters = self._pairs()
        choose_ops(weights, self._fused).read_into_masters(masters)

    def write_model(self) -> None:
        weights, masters = self._pairs()
        choose_ops(weights, self._fused).write_from_masters(masters)

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        tensors = [tensor for tensor, master in self.by_param.items() if tensor.dtype != master.dtype]
        return [local(tensor).detach() for tensor in tensors], [self.by_param[tensor] for tensor in tensors]
