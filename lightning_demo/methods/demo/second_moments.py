"""Bringing the workers' second moments together. ``ops/shared_moment.py`` says why, and what is done with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_demo.methods.demo.dispatch import choose_ops
from lightning_demo.methods.demo.parameter_ops import FirstMoment, ParameterOps, SecondMoment, view_of
from lightning_demo.ops.shared_moment import SharedMoment, row_factors
from lightning_demo.ops.transfers import upload
from lightning_demo.sync import small_means
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Entry, Param

SHARED, _ROW_FACTORS = "shared_moment", "row_factors"
_PERIODS = (64, 16, 16)  # in steps, by the level of topk
_EARLY_STEPS = frozenset([2, 3, 4, 6, 9, 13, 19, 28, 42, 94])  # a young moment changes quickly


def is_due(steps: int, level: int) -> bool:
    return steps % _PERIODS[level] == 0 or steps in _EARLY_STEPS


def shared_of(param: Param, entry: Entry) -> SharedMoment | None:
    """The kernels get its addresses, so it is put on the weights' device and its sizes are checked."""
    if SHARED not in entry:
        return None
    view = view_of(param.weights.shape)
    for name, length in ((SHARED, 2 + view.rows + view.cols), (_ROW_FACTORS, view.rows)):
        if name in entry and (entry[name].device, len(entry[name])) != (param.weights.device, length):
            entry[name] = entry[name].to(param.weights.device).view(length)
    return SharedMoment.of(entry[SHARED], view.cols, entry.get(_ROW_FACTORS))


def share(
    engine: Engine,
    seconds: Mapping[Param, SecondMoment | None],
    firsts: Mapping[Param, FirstMoment | None],
    fused: bool,
) -> None:
    """Collective. A worker has ``None`` for a parameter that has never had a gradient there.

    ``firsts`` is empty on all workers or on none.
    """
    for is_sharded in (False, True):
        params = [param for param in seconds if param.is_sharded == is_sharded]
        if not params:
            continue
        ops, workers = choose_ops([param.weights for param in params], fused), engine.topology.workers
        mean = partial(small_means.mean, topology=engine.topology, traffic=engine.traffic, is_sharded=is_sharded)
        # Rounded as it travels, so that workers which agree find that they do.
        own = ops.marginals([seconds[param] for param in params]).bfloat16().float()
        entries = [engine.state[param.tensor] for param in params]
        if firsts:
            means, factors = _with_row_factors(ops, own, list(map(firsts.get, params)), mean, engine.steps)
            for entry, of_rows in zip(entries, factors, strict=True):
                entry[_ROW_FACTORS] = of_rows
        else:
            means = mean(own)
            for entry in entries:
                entry.pop(_ROW_FACTORS, None)
        for entry, packed in zip(entries, ops.shared_moments(own, means, workers), strict=True):
            entry[SHARED] = packed


def _with_row_factors(
    ops: ParameterOps, own: Tensor, firsts: Sequence[FirstMoment | None], mean: Callable[[Tensor], Tensor], step: int
) -> tuple[Tensor, Sequence[Tensor]]:
    """The workers' mean marginals, and each parameter's row factors, from one exchange."""
    views = [view_of(weights.shape) for weights in ops.weights]
    rows = [view.rows for view in views]
    numbers = upload([(each.bias, each.gain) if each else (1, 1) for each in firsts], torch.float32, own.device)
    biases, gains = numbers.repeat_interleave(upload(rows, torch.int64, own.device), 0, output_size=sum(rows)).T
    sizes = ops.signed_row_sizes([each and each.values for each in firsts], step) / biases
    marginals, mean_sizes = mean(torch.cat([own, sizes])).split([len(own), len(sizes)])
    row_means = torch.cat(marginals.split([length for view in views for length in (view.cols, view.rows)])[1::2])
    return marginals, row_factors(mean_sizes, row_means, gains).split(rows)
