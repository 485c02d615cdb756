"""Every patch and private name that only a run of ``compare`` needs. test_compare.py fails when one of them moves.

They last as long as the process, which exists only for that run.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_demo.ddp_patches import remembering_unscaled_losses, unscaled
from lightning_demo.wrapping import wrap


def call_before_backward(callback: Callable[[Tensor], None]) -> None:
    """With each scalar loss, as it was before a ``GradScaler`` scaled it."""

    def backward(original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(loss) is Tensor and loss.numel() == 1:  # a subclass comes here again as a plain tensor
            callback(unscaled(loss))
        return original(loss, *args, **kwargs)

    remembering_unscaled_losses()
    wrap(Tensor, "backward", backward)


def call_after_scaler_update(callback: Callable[[], None]) -> None:
    def update(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        callback()

    wrap(torch.amp.GradScaler, "update", update)


def filter_batches(choose: Callable[[Any, Any], Any]) -> None:
    """Each ``DataLoader`` yields ``choose(dataset, batch)``."""

    def next_batch(original: Callable[..., Any], iterator: Any) -> Any:
        return choose(iterator._dataset, original(iterator))

    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", next_batch)


def with_own_memory(batch: Any) -> Any:
    """A batch may be a view of the whole data set, all of which ``torch.save`` would write."""
    return tree_map_only(Tensor, Tensor.clone, batch)


def shift_seeds(shift: Callable[..., Any], offset: int) -> None:
    """Wrap the functions that seed torch, and change the seed of each ``DistributedSampler``."""

    def build_sampler(original: Callable[..., None], sampler: Any, *args: Any, **kwargs: Any) -> None:
        original(sampler, *args, **kwargs)
        sampler.seed ^= offset

    for owner in (torch, torch.random, torch.cuda):
        wrap(owner, "manual_seed", shift)
    wrap(torch.utils.data.DistributedSampler, "__init__", build_sampler)


def validate_after_this_batch(trainer: Any) -> Callable[[], None]:
    """Returns a function that gives a Lightning ``Trainer`` its own schedule back."""
    now = {"val_check_batch": 1, "check_val_every_n_epoch": None, "_val_check_time_interval": None}
    before = {name: getattr(trainer, name, None) for name in now}
    vars(trainer).update(now)
    return lambda: vars(trainer).update(before)


def choice_of(strategy: Any) -> tuple[str, dict[str, Any]]:
    """The method and the keywords of one of our strategies, or of its name. Another has a method that is not ours."""
    return (strategy.partition("_")[0], {}) if isinstance(strategy, str) else getattr(strategy, "_choice", ("", {}))
