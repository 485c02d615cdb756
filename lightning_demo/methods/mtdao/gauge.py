"""What a rank measures during a period, for the default period and gain."""

from collections.abc import Mapping, Sequence
from math import nan

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.ops import batches
from lightning_demo.ops.sketch import sketch
from lightning_demo.ops.transfers import upload
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import foreach

SKETCH_WIDTH = 127


class Gauge:
    """It stays on the device, so that the host waits for it only at an averaging."""

    def __init__(self, saved: list[float] | None = None) -> None:
        self._first = torch.tensor(saved, dtype=torch.float32, device="cpu") if saved else None
        self._last_norm = torch.full((), nan, dtype=torch.float32, device="cpu")

    def state_dict(self) -> list[float]:
        return [] if self._first is None else self._first.tolist()

    def begin_period(self) -> None:
        self._first = None

    def observe(
        self, inputs: Sequence[LocalInput], norm: Tensor, loss_scale: Tensor | None, clipped_by: Tensor | None
    ) -> None:
        """Call it at each step. A norm counts as it was before the script's clipping, which would hide its growth."""
        unscale = 1 if loss_scale is None else 1 / loss_scale.reshape(())
        self._last_norm = (norm * unscale / (1 if clipped_by is None else clipped_by)).float()
        if self._first is None:
            # Always by one seed, as the sketches of successive periods are compared.
            image = sketch([each.gradient for each in inputs], SKETCH_WIDTH, 0, norm.device)
            self._first = torch.cat([self._last_norm.reshape(1), image * unscale])

    def readings(self, anchors: Mapping[Param, Tensor], age: int) -> Tensor:
        """The ``age``, the stride, the norm of the period's last gradient, and the norm and sketch of its first.

        The *stride* is how far the weights are from these ``anchors``, as a share of their norm.
        """
        device = self._last_norm.device
        first = self._last_norm.new_full((1 + SKETCH_WIDTH,), nan) if self._first is None else self._first.to(device)
        latest = torch.stack([first.new_full((), age), _stride(anchors, device), self._last_norm])
        return torch.cat([latest, first]).cpu()


def _stride(anchors: Mapping[Param, Tensor], device: torch.device) -> Tensor:
    """The mean over the tensors, each counted by its size, so that one with large values hides none of the others."""
    total, limit = torch.zeros((), dtype=torch.float32, device=device), batches.scratch_limit(device)
    for alike in batches.grouped(
        (param for param in anchors if param.weights.numel()), lambda param: param.weights.dtype
    ):
        for params in batches.bounded(alike, lambda param: param.weights.numel(), limit):
            weights = batches.converted([param.weights for param in params], torch.float32)
            distances = foreach.norm(
                foreach.sub(weights, batches.converted([anchors[p] for p in params], torch.float32))
            )
            shares = (torch.stack(distances) / torch.stack(foreach.norm(weights))).nan_to_num_(0).clamp_(max=1)
            total += (shares * upload([each.numel() for each in weights], torch.float32, device)).sum()
    return total / max(sum(param.weights.numel() for param in anchors), 1)
