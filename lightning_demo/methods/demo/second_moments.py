"""Bringing the workers' second moments together. ``ops/shared_moment.py`` says why, and what is done with them."""

from collections.abc import Mapping

from lightning_demo.methods.demo.dispatch import choose_ops
from lightning_demo.methods.demo.parameter_ops import SecondMoment, view_of
from lightning_demo.ops.shared_moment import SharedMoment
from lightning_demo.sync import small_means
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Entry, Param

SHARED = "shared_moment"
_PERIODS = (64, 16, 16)  # in steps, by the level of topk
_EARLY_STEPS = frozenset([2, 3, 4, 6, 9, 13, 19, 28, 42, 94])  # a young moment changes quickly


def is_due(steps: int, level: int) -> bool:
    return steps % _PERIODS[level] == 0 or steps in _EARLY_STEPS


def shared_of(param: Param, entry: Entry) -> SharedMoment | None:
    return SharedMoment.of(entry[SHARED], view_of(param.weights.shape).cols) if SHARED in entry else None


def share(engine: Engine, moments: Mapping[Param, SecondMoment | None], fused: bool) -> None:
    """Collective. A worker has ``None`` for a parameter that has never had a gradient there."""
    for is_sharded in (False, True):
        params = [param for param in moments if param.is_sharded == is_sharded]
        if not params:
            continue
        ops = choose_ops([param.weights for param in params], fused)
        # Rounded as it travels, so that workers which agree find that they do.
        own = ops.marginals([moments[param] for param in params]).bfloat16().float()
        means = small_means.mean(own, engine.topology, engine.traffic, is_sharded)
        for param, packed in zip(params, ops.shared_moments(own, means, engine.topology.workers), strict=True):
            engine.state[param.tensor][SHARED] = packed
