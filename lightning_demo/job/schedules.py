"""Whether a scheduler that has loaded its state still follows the saved schedule.

A ``LambdaLR`` does not save its functions. The script builds them anew, perhaps from the number of ranks.
"""

import inspect
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler


def lambda_schedulers(schedulers: Iterable[Any]) -> Iterator[LambdaLR]:
    """Including those inside a ``SequentialLR`` or the like."""
    for scheduler in schedulers:
        if isinstance(scheduler, LambdaLR):
            yield scheduler
        elif isinstance(scheduler, LRScheduler):
            lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
            yield from lambda_schedulers(item for each in lists for item in each)


def gives_saved_rates(scheduler: LambdaLR, position: int) -> bool:
    """Whether its functions give, at that position, the rates with which it was saved."""
    groups = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=True)
    return all(math.isclose(base * function(position), rate, rel_tol=1e-6) for base, function, rate in groups)


def captured_counts(schedulers: Iterable[Any]) -> list[int]:
    """The integers that the functions were built with, such as their total steps.

    They show a change that the rates do not show yet, as during a warm-up. Calling the functions ahead of time would
    too, but they may have a state.
    """
    values: list[Any] = []
    for function in (function for scheduler in lambda_schedulers(schedulers) for function in scheduler.lr_lambdas):
        if isinstance(function, partial):
            values += [*function.args, *function.keywords.values()]
        elif inspect.isfunction(function):
            values += [*(function.__defaults__ or ()), *map(_contents, function.__closure__ or ())]
    return [value for value in values if type(value) is int]


def were_rebuilt(schedulers: list[Any], saved_counts: list[int]) -> bool:
    """Whether the script has given them other functions than those that they were saved with."""
    begun = (each for each in lambda_schedulers(schedulers) if each.last_epoch > 0)
    return captured_counts(schedulers) != saved_counts or not all(
        gives_saved_rates(each, each.last_epoch) for each in begun
    )


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that the enclosing function never set
        return None
