"""A batch whose gradient is not finite is left out. Its forward pass must not stay in BatchNorm's statistics either."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_demo.torch_patches import persistent_buffers

_MOST_ELEMENTS = 1 << 18  # a larger buffer is a mask or a table, and not worth a copy at every step


class FiniteBuffers:
    """Keeps each element's last finite value. It never waits for the device."""

    def __init__(self) -> None:
        self._places: list[tuple[Module, str]] = []  # as a module may replace its buffer
        self._last_finite: dict[Any, Tensor] = {}

    @property
    def has_buffers(self) -> bool:
        return bool(self._places)

    def follow(self, models: Iterable[Module]) -> None:
        """Start from the values that these models' buffers have now."""
        named = ((model, *each) for model in models for each in persistent_buffers(model))
        paths = ((model, *name.rpartition(".")) for model, name, buffer in named if _is_statistic(buffer))
        self._places = [(model.get_submodule(owner), name) for model, owner, _, name in paths]
        self._last_finite = {layout: torch.cat(parts) for layout, parts in self._groups()}

    def repair(self, evidence: Tensor) -> None:
        """Call it after a forward pass. If ``evidence`` is not finite, neither was the batch."""
        if not self._places:
            return
        was_finite, last_finite = evidence.detach().isfinite().all(), {}
        for layout, parts in self._groups():
            now = torch.cat(parts)
            last_finite[layout] = torch.where(now.isfinite(), now, self._last_finite.get(layout, now))
            if not (was_finite.is_cpu and was_finite):
                repaired = torch.where(was_finite.to(now.device), now, last_finite[layout])
                torch.split_with_sizes_copy(repaired, list(map(len, parts)), out=parts)
        self._last_finite = last_finite

    def _groups(self) -> Iterator[tuple[Any, list[Tensor]]]:
        """Flat views, outside autograd, of the buffers that can be joined into one tensor."""
        groups: dict[Any, list[Tensor]] = {}
        for module, name in self._places:
            buffer: Any = getattr(module, name, None)
            if _is_statistic(buffer):
                groups.setdefault((buffer.device, buffer.dtype), []).append(buffer.data.view(-1))
        return (((*kind, *map(len, parts)), parts) for kind, parts in groups.items())


def _is_statistic(buffer: Any) -> bool:
    if type(buffer) is not Tensor or buffer.layout != torch.strided or buffer.is_inference():
        return False
    is_float = buffer.is_floating_point() and buffer.element_size() > 1
    return is_float and buffer.is_contiguous() and 0 < buffer.numel() <= _MOST_ELEMENTS
