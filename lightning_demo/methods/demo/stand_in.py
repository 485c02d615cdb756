"""Under overlap, a worker's own packet stands in for the workers' mean while the next gradient is computed.

A gradient that knows nothing of the last step makes training oscillate. Between steps the packet is out again, so that
all workers hold the same weights.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from lightning_demo.compression.compressor import Changes
from lightning_demo.methods.demo.dispatch import choose_ops
from lightning_demo.methods.demo.parameter_ops import Replaced
from lightning_demo.sync.params import Group, ParamSet, tensors_of
from lightning_demo.torch_patches import unseen_by_autograd


class StandIn:
    def __init__(self, fused: bool) -> None:
        self._fused = fused
        self.changes: Changes | None = None  # by the parameter's index, while a packet is in flight
        self._replaced: dict[int, Replaced] = {}

    @property
    def is_in(self) -> bool:
        return bool(self._replaced)

    def put_in(self, groups: Sequence[Group]) -> None:
        if self.changes is None or self.is_in:
            return
        # The script may have begun its pass by calling a part of the model.
        with torch.inference_mode(False), torch.no_grad(), unseen_by_autograd(tensors_of(groups)):
            weights = _weights_among(groups, self.changes)
            ops = choose_ops(list(weights.values()), self._fused)
            self._replaced = dict(zip(weights, ops.subtract([self.changes[index] for index in weights]), strict=True))

    def take_out(self, groups: Sequence[Group]) -> None:
        """What the script has written in the meantime stays."""
        if not self.is_in:
            return
        with torch.inference_mode(False), torch.no_grad():
            weights = _weights_among(groups, self._replaced)
            choose_ops(list(weights.values()), self._fused).restore([self._replaced[index] for index in weights])
        self._replaced = {}

    def end(self, groups: Sequence[Group]) -> None:
        self.take_out(groups)
        self.changes = None


def _weights_among(groups: Sequence[Group], indices: Container[int]) -> dict[int, Tensor]:
    return {param.index: param.weights for param in ParamSet(groups).all if param.index in indices}
