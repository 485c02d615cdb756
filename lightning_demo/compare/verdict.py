"""Whether a method learns as well as DDP, and how long its steps take, from the three runs."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from math import inf, isfinite, nan, sqrt
from statistics import fmean
from typing import NamedTuple

from lightning_demo.compare.runs import Run

_LEAST_TOLERANCE = 0.01
# Unless the loss has fallen by several tolerances, a model that has learnt far less would pass too.
_LEAST_FALL = 5 * _LEAST_TOLERANCE
_PARTS = 5  # of a run: the last gives its final training loss, and all give the spread of its step time
_STANDARD_ERRORS = 3


class Scores(NamedTuple):
    """Of the agreed models of the method, of DDP, and of DDP on another seed."""

    values: list[float]
    step: int
    metric: str | None = None  # None for the loss on the common batches
    is_maximized: bool = False


class Verdict(NamedTuple):
    name: str  # same, better, worse, too early or unknown
    scores: Scores
    gap: float  # of the method's score from DDP's, as a share of that
    noise: float
    reason: str = ""  # for too early and unknown
    seed_draws_data: bool = False  # so the third score and the noise come from the training loss


class Timing(NamedTuple):
    seconds: list[float]  # of a step of each run
    ratio: float
    noise: float  # of the ratio


def judge(ours: Run, ddp: Run, other_seed: Run) -> Verdict:
    scores = _scores([ours, ddp, other_seed])
    own, reference, other = scores.values
    if not (reference and isfinite(reference) and isfinite(other)):
        return Verdict("unknown", scores, nan, nan, "DDP's own score is zero, missing or not finite")
    gap, noise = (own - reference) / abs(reference), abs(other - reference) / abs(reference)
    curve, other_curve = ([loss for loss in run.losses() if isfinite(loss)] for run in (ddp, other_seed))
    if min(len(curve), len(other_curve)) < 2:
        return Verdict("unknown", scores, nan, nan, "DDP's own training loss is not finite")
    # A script that makes up its data from the seed has trained its third model for another task than the first run's.
    end, other_end = _last_part(curve), _last_part(other_curve)
    apart = abs(fmean(end) - fmean(other_end))
    error = _spread(end) * sqrt(2 / len(end)) + _LEAST_TOLERANCE * abs(reference)
    seed_draws_data = scores.metric is None and other - reference > apart + _STANDARD_ERRORS * error
    if seed_draws_data:
        scores, noise = scores._replace(values=[own, reference, fmean(other_end)]), apart / abs(reference)

    loss = -gap if scores.is_maximized else gap
    name = "same" if abs(gap) <= max(noise, _LEAST_TOLERANCE) else "better" if loss < 0 else "worse"
    reason = _warm_up(ddp) if isfinite(gap) else ""
    if not reason and (name != "worse" or loss <= _LEAST_FALL):
        reason = _lack_of_progress(curve)
    return Verdict("too early" if reason else name, scores, gap, noise, reason, seed_draws_data)


def time_steps(ours: Run, ddp: Run, other_seed: Run) -> Timing:
    """The noise is the gap between DDP's two runs, or twice the ratio's standard error if that is more."""
    seconds = [run.step_seconds() for run in (ours, ddp, other_seed)]
    means = list(map(fmean, seconds))
    reference = fmean(means[1:])
    ratio = means[0] / reference
    error = sqrt(sum((_standard_error(each) / fmean(each)) ** 2 for each in seconds[:2]))
    return Timing(means, ratio, ratio * max(abs(means[1] - means[2]) / reference, 2 * error))


def _scores(runs: Sequence[Run]) -> Scores:
    metrics = [run.recent_metrics() for run in runs]
    for step in sorted(metrics[0], reverse=True):
        name, _, is_maximized = metrics[0][step]
        if all(step in each and each[step].name == name for each in metrics):
            return Scores([each[step].value for each in metrics], step, name, is_maximized)
    common = min(len(run.held_losses()) for run in runs)
    return Scores([fmean(run.held_losses()[:common] or [nan]) for run in runs], runs[0].steps)


def _warm_up(run: Run) -> str:
    """What shows that the learning rate was still on its way up at the end, or ""."""
    for optimizer in dict.fromkeys(update["optimizer"] for update in run.updates):
        updates = [update for update in run.updates if update["optimizer"] == optimizer]
        levels = [(rate, len(list(steps))) for rate, steps in groupby(update["rate"] for update in updates)]
        (rate, length), peak = levels[-1], updates[-1]["peak_rate"]
        if len(levels) == 1:  # a schedule that goes by epochs may not have moved yet
            is_rising = rate < peak
        else:
            is_rising = rate > max(rate for rate, _ in levels[:-1]) and length <= levels[-2][1]
        if is_rising:
            level = f"{rate / peak:.0%} of its peak" if rate < peak else f"{rate:.3g} and rising"
            return f"the run stopped inside its warm-up, with the learning rate at {level}"
    return ""


def _lack_of_progress(losses: Sequence[float]) -> str:
    """The start is measured over 1, 2, 4 or more steps, as a loss may be noisy, or may fall at once."""
    end = _last_part(losses)
    lengths = [1 << power for power in range(len(end).bit_length())]
    start = max(fmean(losses[:length]) - 2 * _spread(end) / sqrt(length) for length in lengths)
    if start - fmean(end) >= _LEAST_FALL * abs(start):
        return ""
    return (
        f"DDP has hardly learnt, as its training loss went from {fmean(losses[: len(end)]):#.4g} to {fmean(end):#.4g}"
    )


def _last_part(losses: Sequence[float]) -> Sequence[float]:
    return losses[-max(len(losses) // _PARTS, 2) :]


def _spread(values: Sequence[float]) -> float:
    """The standard deviation about a slow trend."""
    return sqrt(fmean((after - before) * (after - before) for before, after in pairwise(values)) / 2)


def _standard_error(values: Sequence[float]) -> float:
    """Of their mean. It is taken over parts of the run, as neighbouring steps are slowed down together."""
    parts = min(_PARTS, len(values))
    means = [fmean(values[len(values) * at // parts : len(values) * (at + 1) // parts]) for at in range(parts)]
    return sqrt(sum((each - fmean(means)) ** 2 for each in means) / (parts * (parts - 1))) if parts > 1 else inf
