"""The cases in which DeMo is known to learn worse than DDP, as far as they show at set-up. See docs/loss.md."""

from collections.abc import Sequence
from statistics import median

from lightning_demo.sync.params import Group, ParamSet
from lightning_demo.sync.traits import Traits

_MANY_WORKERS = 8
_HIGH_RATE = 0.25  # of a typical weight
_MATRICES_SAMPLED = 32


def for_adam(groups: Sequence[Group]) -> str:
    matrices = [each for each in ParamSet(groups).trainable if each.weights.ndim > 1 and each.is_plain]
    ratios = [
        float(each.group.get("initial_lr", each.group["lr"])) / size
        for each in matrices[:: len(matrices) // _MATRICES_SAMPLED + 1]
        if (size := float(each.weights.norm()) / max(each.weights.numel(), 1) ** 0.5)
    ]
    if not ratios or median(ratios) < _HIGH_RATE:
        return ""
    return (
        f"The learning rate is {median(ratios):.0%} of a typical weight. At such rates DeMo's loss was 6 to 13% above"
        " DDP's in our tests. Halve the learning rate."
    )


def for_own(groups: Sequence[Group], traits: Sequence[Traits], workers: int) -> str:
    if all(each.is_adam for each in traits):
        return for_adam(groups)
    if workers >= _MANY_WORKERS and not all(each.is_linear for each in traits):
        return (
            "On 16 workers with small batches, DeMo's loss under Adafactor was 11% above DDP's in our tests, and this"
            " optimizer may be alike. Use AdamW, or give each worker a large batch."
        )
    if workers >= _MANY_WORKERS:
        return "On 16 workers, DeMo's loss under SGD was 6 to 7% above DDP's in our tests. AdamW loses less."
    return ""
