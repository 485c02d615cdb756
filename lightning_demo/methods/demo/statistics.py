"""What the workers learn of each other from their headers, and the gain and the ``topk`` that follow from it.

Each header has a sketch of the worker's gradient, and says how much of its steps the worker has yet to send. Every rank
reads the same headers, so all reach the same decisions, in every run.
"""

from collections.abc import Iterable, Sequence
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_demo.ops.sketch import sketch
from lightning_demo.sync.params import Param

_WIDTH = 17
SAMPLE_BYTES = 2 * (_WIDTH + 1)  # in bf16
MEASURES_UNSENT_EVERY = 4  # steps

_PARAMS_A_STEP, _MOST_ELEMENTS = 8, 1 << 18  # each parameter costs a kernel launch
_SMOOTHING = 0.9
# The gain corrects a second moment, so it must remember as long. The early gradients that fill one are not noise.
_SQUARES_SMOOTHING = 0.99
# For each level of topk but the last: a run leaves it above the first of each pair, and returns below the second.
_UNSENT = ((0.2, 0.05), (0.25, 0.05))
_PERSISTENCE = ((0.25, 0.1), (inf, inf))
_UNSENT_RATIO = 3.0  # between a level and the next
_LEAST_PAIRS = 64  # of numbers, before their correlation counts in full
_STEPS_DOWN_EVERY = 64  # steps


def sketch_gradients(params: Sequence[Param], step: int) -> Tensor:
    """Of a part of the gradient. Ranks with the same shapes choose the same part, anew for every pair of steps."""
    generator, ends = np.random.default_rng(step // 2), np.cumsum([param.weights.numel() for param in params])
    parts = []
    chosen: Iterable[int] = (
        ends.searchsorted(generator.integers(ends[-1], size=_PARAMS_A_STEP), "right") if ends[-1] else []
    )
    for at in range(len(params)) if len(params) <= _PARAMS_A_STEP else sorted(set(chosen)):
        size = params[at].weights.numel()
        start = int(generator.integers(max(size - _MOST_ELEMENTS, 0) + 1))
        gradient = params[at].dense_gradient()
        if gradient is None:
            parts.append(params[at].weights.new_zeros(min(size, _MOST_ELEMENTS)))
        else:
            parts.append(gradient.reshape(-1)[start : start + _MOST_ELEMENTS])
    return sketch(parts, _WIDTH, step // 2, params[0].tensor.device)


def sample(gradient_sketch: Tensor | None, unsent: Tensor, finite: Tensor) -> Tensor:
    """A header's bytes. ``unsent`` is the norm of the worker's buffer over that of the weights, or 0 if unknown."""
    values = torch.cat([unsent.new_zeros(_WIDTH) if gradient_sketch is None else gradient_sketch, unsent.view(1)])
    return values.where(finite, 0).nan_to_num(0, 0, 0).bfloat16().view(torch.uint8)


class Statistics(NamedTuple):
    """Running sums, of which only ratios are used."""

    own_squares: float = 0.0  # of a worker's sketch
    mean_squares: float = 0.0  # of the workers' mean sketch
    correlations: float = 0.0  # between a worker's deviations from the mean in two successive steps
    pairs: float = 0.0  # of numbers that those were taken from
    unsent: float = 0.0  # the latest
    deviations: tuple[float, ...] = ()  # in the first step of a pair

    def after(self, samples: Tensor, step: int) -> "Statistics":
        """``samples`` is on the CPU, with a row of bytes for each worker."""
        if not samples.numel():
            return self
        values = samples.flatten().clone().view(torch.bfloat16).view(len(samples), -1).double().numpy()
        sketches, unsent = values[:, :_WIDTH], values[:, _WIDTH]
        mean = sketches.mean(axis=0)
        deviations = (sketches - mean).flatten()
        updated = self._replace(
            own_squares=_SQUARES_SMOOTHING * self.own_squares + float((sketches**2).sum()) / len(sketches),
            mean_squares=_SQUARES_SMOOTHING * self.mean_squares + float((mean**2).sum()),
            unsent=sqrt(float((unsent**2).mean())) or self.unsent,
            deviations=() if step % 2 else tuple(deviations.tolist()),
        )
        earlier = np.array(self.deviations)
        if step % 2 == 0 or len(earlier) != len(deviations) or not (earlier.any() and deviations.any()):
            return updated
        cosine = float((earlier * deviations).sum()) / sqrt(float((earlier**2).sum() * (deviations**2).sum()))
        pairs = len(deviations) - _WIDTH
        return updated._replace(
            correlations=_SMOOTHING * self.correlations + pairs * cosine, pairs=_SMOOTHING * self.pairs + pairs
        )

    def gain(self, workers: int) -> float:
        """How much larger a worker's gradient is than the workers' mean.

        An optimizer like Adam divides by the size of its gradient, so a worker's steps are too short by this factor.
        It is the square root of the workers if the gradients are all noise, and more if they pull against each other.

        >>> Statistics(own_squares=8.0, mean_squares=2.0).gain(workers=16)
        2.0
        """
        if not self.own_squares:
            return 1.0
        return sqrt(self.own_squares / max(self.mean_squares, self.own_squares / (2 * workers)))

    def is_strained(self, at: int, level: int, workers: int, was_strained: bool = False) -> bool:
        """Whether a run that has ``level`` would leave too much of its progress unsent ``at`` another level.

        It also would if the workers' data differ, as most of a packet is then spent on what the others' cancel.
        """
        unsent = self.unsent / self.gain(workers) * _UNSENT_RATIO ** (level - at)  # of the workers' mean
        persistence = self.correlations / (self.pairs + _LEAST_PAIRS)
        return unsent > _UNSENT[at][was_strained] or persistence > _PERSISTENCE[at][was_strained]

    def next_level(self, level: int, workers: int, step: int) -> int:
        """It rises at once, and falls only now and then, as a change costs a new layout of the packet."""
        if level < len(_UNSENT) and self.is_strained(level, level, workers):
            return level + 1
        if level and step % _STEPS_DOWN_EVERY == 0 and not self.is_strained(level - 1, level, workers, True):
            return level - 1
        return level
