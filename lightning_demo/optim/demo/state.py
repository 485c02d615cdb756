"""A worker's momentum: one tensor a bucket for speed, seen through ``optimizer.state`` a parameter at a time."""

import torch
from torch import Tensor

from lightning_demo.optim.demo.layout import Bucket, Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.engine import OptimizerState


def buffer_names(rule: Rule) -> tuple[str, ...]:
    return ("momentum", "second_moment") if rule.has_second_moment else ("momentum",)


class Buffers:
    """Gathers what ``state`` holds into flat tensors, and leaves views of them in its place.

    Each parameter's entry has its buffers, shaped (tiles, height, width), and ``step``, the number of
    gradients that this worker has had for it.
    """

    def __init__(self, layout: Layout, rule: Rule, state: OptimizerState) -> None:
        self._flat: dict[tuple[Bucket, str], Tensor] = {}
        self._views: list[tuple[Tensor, str, Tensor]] = []
        for bucket in layout.buckets:
            for name in buffer_names(rule):
                shape = (bucket.tiles, bucket.height, bucket.width)
                flat = self._flat[bucket, name] = torch.zeros(shape, dtype=torch.float32, device=layout.device)
                views = flat.split([slot.tiling.tiles for slot in bucket.slots])
                for slot, view in zip(bucket.slots, views, strict=True):
                    entry = state[slot.param]
                    entry.setdefault("step", 0)
                    entry[name] = view.copy_(entry[name]) if name in entry else view
                    self._views.append((slot.param, name, view))

    def of(self, bucket: Bucket, name: str) -> Tensor:
        return self._flat[bucket, name]

    def back(self, state: OptimizerState) -> bool:
        """False once something has replaced the views, as moving an optimizer between devices does."""
        return all(state.get(param, {}).get(name) is view for param, name, view in self._views)
