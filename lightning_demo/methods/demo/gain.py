"""How much longer a worker's step must be, for the mean of the steps to be as long as DDP's.

An optimizer like Adam divides by the size of its gradient. A worker's gradient is noisier than the mean of W of them,
so its step along the true gradient is shorter, by up to sqrt(W). If the workers' gradients have the correlation rho,
the factor is sqrt(W / (1 + (W - 1) rho)). Each header carries the signs of a few elements of the gradient, and rho
follows from how often those agree.
"""

from collections.abc import Sequence
from math import pi, sin, sqrt

import numpy as np
import torch
from torch import Tensor

from lightning_demo.ops.transfers import upload
from lightning_demo.sync.params import Param

SAMPLE_BYTES = 32  # four signs each
_PARAMS_A_STEP = 8  # each costs a kernel launch
_SMOOTHING = 0.9

Agreement = tuple[float, float]  # the mean product of two workers' signs, and the mean square of one worker's


def sample_signs(params: Sequence[Param], step: int) -> Tensor:
    """Two bits for each of some elements of the gradient. Ranks with the same shapes choose the same elements."""
    generator, ends = np.random.default_rng(step), np.cumsum([param.weights.numel() for param in params])
    device, count = params[0].tensor.device, 4 * SAMPLE_BYTES // _PARAMS_A_STEP
    values = torch.zeros(_PARAMS_A_STEP, count, dtype=torch.float32, device=device)
    if ends[-1]:
        chosen = [params[at] for at in ends.searchsorted(generator.integers(ends[-1], size=_PARAMS_A_STEP), "right")]
        places = [generator.integers(param.weights.numel(), size=count).tolist() for param in chosen]
        for row, param, where in zip(values, chosen, upload(places, torch.int64, device), strict=True):
            if (gradient := param.dense_gradient()) is not None:
                row.copy_(gradient.take(where))
    codes = ((values > 0) + 2 * (values < 0)).view(-1, 4)
    return (codes << torch.arange(0, 8, 2, device=device)).sum(dim=1).to(torch.uint8)


def agreement_of(samples: Tensor) -> Agreement:
    """``samples`` is on the CPU, with a row of bytes for each worker."""
    codes = samples.numpy()[..., None] >> np.arange(0, 8, 2) & 3
    signs, workers = (codes & 1) - (codes >> 1), len(samples)
    squares = int((signs**2).sum())
    return (int((signs.sum(axis=0) ** 2).sum()) - squares) / max(workers - 1, 1) / workers, squares / workers


def smoothed(past: Agreement, latest: Agreement) -> Agreement:
    return _SMOOTHING * past[0] + latest[0], _SMOOTHING * past[1] + latest[1]


def gain_of(agreement: Agreement, workers: int) -> float:
    """
    >>> gain_of((5.0, 5.0), workers=16), gain_of((0.0, 5.0), workers=16)
    (1.0, 4.0)
    """
    products, squares = agreement
    # For normal variables, the mean product of the signs is 2 / pi times the arcsine of the correlation.
    correlation = sin(pi / 2 * max(products / squares, 0)) if squares else 1.0
    return sqrt(workers / (1 + (workers - 1) * correlation))
