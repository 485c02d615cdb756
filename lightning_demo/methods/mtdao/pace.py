"""The default period and gain, worked out from what the workers measure. docs/methods.md gives the reasons.

Each rank adds its readings to the header of an averaging. All ranks then compute the same pace from all of them.
"""

from dataclasses import dataclass, field
from math import exp, sqrt

import numpy as np
from numpy.typing import NDArray

from lightning_demo.methods.mtdao.rules import MOMENT_PERIODS, TYPICAL_PERIOD

LONGEST_PERIOD = 64
WARMUP = 8  # a period is at most an eighth of the steps since the start, or since the script wrote to the weights

_SMOOTHING = 0.9
_GROWTH, _LEAST_GROWTH = 0.12, 0.02  # that a period may cause in the logarithm of a worker's gradient norm
_MEMORY, _MOST_MEMORIES = 15, 2  # a momentum that remembers n times this many steps bears n times the growth
_RESPONSE, _LARGEST_RESPONSE = 1.5, 0.7  # of the period's logarithm to the growth
_LONGEST_STRIDE = 0.04  # at which the trial may end, and the period may leave 1
_TRIAL = 12  # steps on shared gradients that open a run, while the workers are compared
_MOST_READINGS = 64  # in the means that say whether the workers differ
_SLOWEST_DECAY = 0.999  # that an optimizer's second moment is taken to have
_MOST_PERSISTENCE, _MOST_SPREAD = 0.2, 0.6

Array = NDArray[np.float64]


@dataclass
class Pace:
    """The same on every rank. Its fields go into checkpoints."""

    target: float = 1.0  # the period, before it is rounded down
    weights_at: int = 0  # the steps after which each was last averaged
    moments_at: int = 0
    readings: int = 0
    own_energy: float = 0.0  # running sums of the squared norm of a worker's gradient, and of the workers' mean
    mean_energy: float = 0.0
    gain: float = 1.0
    persistence: float = 0.0  # the mean cosine between a worker's successive deviations from the mean gradient
    spread: float = 0.0  # the mean standard deviation, among the workers, of the logarithm of the gradient's norm
    deviations: list[list[float]] = field(default_factory=list)
    workers_differ: bool = False
    trial_goes_on: bool = False  # as the steps have been too long to be taken alone
    trial_end: int = 0  # the step, and how many the optimizer had taken by then
    age_at_trial_end: int = 0

    @property
    def period(self) -> int:
        return int(self.target)

    @property
    def shares_gradients(self) -> bool:
        return self.workers_differ or self.readings < _TRIAL or self.trial_goes_on

    def weights_are_due(self, step: int) -> bool:
        return step >= self.weights_at + self.period

    def moments_are_due(self, step: int) -> bool:
        longest = min(MOMENT_PERIODS * self.period, max(step // WARMUP, 1))
        return self.weights_are_due(step) and step >= self.moments_at + longest

    def update(self, step: int, readings: Array, memory: float, is_linear: bool) -> None:
        """After an averaging of the weights. ``readings`` has those of each rank's ``Gauge``, by worker and rank.

        ``memory`` is that of the slow momentum, in steps. ``is_linear`` says that a step grows with the gradient.
        """
        if self.moments_are_due(step):
            self.moments_at = step
        self.weights_at = step
        if self.workers_differ or not np.isfinite(readings).all():
            return
        age, stride = int(readings[..., 0].max()), readings[..., 1].mean()
        last, first = readings[:, 0, 2], readings[:, 0, 3]
        sketches, has_gradient = readings[..., 4:].reshape(len(readings), -1), (first > 0) & (last > 0)
        if not has_gradient.any():
            return
        if self.shares_gradients:
            self.trial_end, self.age_at_trial_end = step, age
            self.trial_goes_on = bool(stride > _LONGEST_STRIDE)
        self._compare_workers(sketches, np.log(first[has_gradient]))
        if self.readings < _TRIAL:
            return

        # Chance alone gives the cosines a mean of up to about this much.
        persistence = max(self.persistence - 0.5 / sqrt(min(self.readings, _MOST_READINGS)), 0)
        if persistence > _MOST_PERSISTENCE or (self.spread > _MOST_SPREAD and not is_linear):
            self.workers_differ, self.target, self.gain = True, TYPICAL_PERIOD, 1.0
            return
        excess = min(self.own_energy / self.mean_energy, len(readings)) if self.mean_energy else 1.0
        self.gain = self._gain_at(step, excess)

        # Steps taken alone do least harm where a worker's gradient is mostly noise, which a slow momentum smooths.
        memories = min(max(memory / _MEMORY, 1), _MOST_MEMORIES)
        allowed = max(_GROWTH * (excess / len(readings)) ** 2 * memories, _LEAST_GROWTH)
        # A worker with data of its own fits that data while it drifts, so its gradient shrinks and hides the drift.
        growth = float(np.log(last[has_gradient] / first[has_gradient]).mean()) + 2 * persistence
        response = min(max(_RESPONSE * (allowed - growth), -_LARGEST_RESPONSE), _LARGEST_RESPONSE)
        # With steps this long, even one trial of a longer period can do lasting harm.
        longest = 1 if stride > _LONGEST_STRIDE else min(step / WARMUP, LONGEST_PERIOD)
        self.target = max(min(self.target * exp(response), longest), 1.0)

    def _gain_at(self, step: int, excess: float) -> float:
        """An optimizer like Adam divides by the size of a worker's gradient, where under DDP it is the mean's.

        The gain makes up for that ``excess``, as fast as the gradients since the trial take over the second moment.
        """
        alone = step - self.trial_end
        share = (1 - _SLOWEST_DECAY**alone) / (1 - _SLOWEST_DECAY ** max(alone + self.age_at_trial_end, 1))
        return sqrt(1 + (excess - 1) * share)

    def _compare_workers(self, sketches: Array, log_norms: Array) -> None:
        self.own_energy = _SMOOTHING * self.own_energy + float(np.square(sketches).sum(axis=1).mean())
        self.mean_energy = _SMOOTHING * self.mean_energy + float(np.square(sketches.mean(axis=0)).sum())
        deviations, before = sketches - sketches.mean(axis=0), np.array(self.deviations)
        lengths = float(np.linalg.norm(deviations) * np.linalg.norm(before)) if before.shape == sketches.shape else 0
        cosine = float((deviations * before).sum()) / lengths if lengths else 0.0
        spread = float(log_norms.std(ddof=1)) if len(log_norms) > 1 else 0.0
        self.readings, self.deviations = self.readings + 1, deviations.tolist()
        weight = 1 / min(self.readings, _MOST_READINGS)
        self.persistence += weight * (cosine - self.persistence)
        self.spread += weight * (spread - self.spread)
