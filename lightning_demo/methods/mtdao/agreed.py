"""Having the model hold the workers' last agreed weights, while this worker's own are set aside."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import version_of


class _Shown(NamedTuple):
    own: Tensor | None  # None if the worker's own weights are the agreed ones
    version: int


class AgreedWeights:
    """The values are copied, as scripts, FSDP2 and cuDNN keep views of a parameter's memory.

    Meanwhile the script may write to the weights. That shows in a parameter's version or, if the script went through
    ``.data``, in its checksum.
    """

    def __init__(self) -> None:
        self._shown: dict[Tensor, _Shown] = {}
        self._checksums: dict[Tensor, Tensor] = {}

    @property
    def are_shown(self) -> bool:
        return bool(self._shown)

    def show(self, anchors: Mapping[Param, Tensor], has_drifted: bool) -> None:
        for param, anchor in anchors.items():
            # The version first, as the caller hides this write from autograd.
            self._shown[param.tensor] = _Shown(param.weights.clone() if has_drifted else None, version_of(param.tensor))
            if has_drifted:
                param.weights.copy_(anchor)
            if param.tensor not in self._checksums:
                self._checksums[param.tensor] = checksum(param.weights)

    def hide(self, params: Sequence[Param]) -> set[int]:
        """Put the worker's own weights back, except where the script has written. Returns the indices of those."""
        written = self._written(params)
        for param in (param for param in params if param.tensor in self._shown):
            if param.index in written:
                del self._checksums[param.tensor]
            elif (own := self._shown[param.tensor].own) is not None:
                param.weights.copy_(own)
        self._shown = {}
        return written

    def set_aside(self, params: Sequence[Param]) -> dict[int, Tensor]:
        """By index, the weights that :meth:`hide` would put back."""
        written = self._written(params)
        found = {param.index: self._shown[param.tensor].own for param in params if param.tensor in self._shown}
        return {index: own for index, own in found.items() if own is not None and index not in written}

    def note_new_anchors(self) -> None:
        """Call it while the weights are hidden."""
        self._checksums = {}

    def _written(self, params: Sequence[Param]) -> set[int]:
        if not (shown := [param for param in params if param.tensor in self._shown]):
            return set()
        device = shown[0].weights.device
        before = torch.stack([self._checksums[param.tensor].to(device) for param in shown])
        differs = (before != torch.stack([checksum(param.weights).to(device) for param in shown])).tolist()
        written = set()
        for param, has_changed in zip(shown, differs, strict=True):
            # Writing the agreed values again still undoes the steps that are set aside.
            own, version = self._shown[param.tensor]
            if has_changed or (own is not None and version_of(param.tensor) != version):
                written.add(param.index)
        return written
