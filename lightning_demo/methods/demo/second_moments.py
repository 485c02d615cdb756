"""Bringing the workers' second moments together. ``ops/shared_moment.py`` says why, and what is done with them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops import shared_moment
from lightning_demo.ops.shared_moment import SharedMoment
from lightning_demo.sync import small_means
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Entry, Param

SHARED = "shared_moment"
_PERIODS = (64, 16, 16)  # in steps, by the level of topk
_EARLY_STEPS = frozenset([2, 3, 4, 6, 9, 13, 19, 28, 42, 94])  # a young moment changes quickly


def is_due(steps: int, level: int) -> bool:
    return steps % _PERIODS[level] == 0 or steps in _EARLY_STEPS


def view_of(param: Param) -> Tiling:
    return Tiling.of(param.weights.shape, chunk=2)


def shared_of(param: Param, entry: Entry) -> SharedMoment | None:
    return SharedMoment.of(entry[SHARED], view_of(param).cols) if SHARED in entry else None


def marginals_of(param: Param, second_moment: Tensor, bias: float) -> Tensor:
    return shared_moment.marginals(second_moment.reshape(-1, view_of(param).cols).float()) / bias


def share(engine: Engine, marginals: Mapping[Param, Tensor | None]) -> None:
    """Collective. A worker has ``None`` for a parameter that has never had a gradient there."""
    for is_sharded in (False, True):
        alike = {param: each for param, each in marginals.items() if param.is_sharded == is_sharded}
        if alike:
            _share(engine, alike, is_sharded)


def _share(engine: Engine, marginals: Mapping[Param, Tensor | None], is_sharded: bool) -> None:
    workers, views = engine.topology.workers, [view_of(param) for param in marginals]
    sizes = [view.rows + view.cols for view in views]
    parts = [
        param.weights.new_zeros(size, dtype=torch.float32) if each is None else each
        for (param, each), size in zip(marginals.items(), sizes, strict=True)
    ]
    own = torch.cat(parts).bfloat16().float()  # as it travels, so that workers which agree find that they do
    means = small_means.mean(own, engine.topology, engine.traffic, is_sharded)
    for param, view, *each in zip(marginals, views, own.split(sizes), means.split(sizes), strict=True):
        engine.state[param.tensor][SHARED] = shared_moment.packed(each[0], each[1], view.cols, workers)
