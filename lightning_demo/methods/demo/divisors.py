"""What the script's own optimizer divides a gradient by, so that its step can be given the workers' common divisor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_demo.methods.demo import adam, second_moments
from lightning_demo.ops import shared_moment
from lightning_demo.ops.shards import local
from lightning_demo.sync.params import Entry, Group, Param
from lightning_demo.sync.traits import Traits

_SQUARES, _COUNT = "squares", "squares_counted"
_BETA = 0.99
_TINY = 1e-30


class Divisor:
    """The second moment of one parameter's gradients on this worker.

    It is read from ``theirs``, the optimizer's state, if that is Adam's. Otherwise a running mean is kept in ``entry``:
    for each element if the optimizer treats each by itself, and for each row and column if not.
    """

    def __init__(self, param: Param, group: Group, traits: Traits, entry: Entry, theirs: Mapping[str, Any]) -> None:
        self._param, self._traits, self._entry, self._theirs = param, traits, entry, theirs
        self._cols = second_moments.view_of(param).cols
        self._beta = float(group["betas"][1]) if traits.is_adam else _BETA
        self._eps = max(group["eps"], _TINY) if traits.is_adam and isinstance(group.get("eps"), float) else _TINY

    def take_in_gradient(self) -> None:
        """Before the optimizer's step. Whether Adam's state can be read shows only after its first."""
        if self._traits.is_adam and (not self._theirs or self._is_adams):
            return
        gradient = self._param.dense_gradient()
        assert gradient is not None
        squares = gradient.float().square().reshape(-1, self._cols)
        if not self._traits.is_elementwise:
            squares = shared_moment.marginals(squares)
        if _SQUARES not in self._entry:
            self._entry |= {_SQUARES: torch.zeros_like(squares), _COUNT: 0}
        self._entry[_SQUARES] = self._entry[_SQUARES].to(squares.device).lerp_(squares, 1 - self._beta)
        self._entry[_COUNT] += 1

    def marginals(self) -> Tensor | None:
        own, bias = self._moment()
        return None if own is None else second_moments.marginals_of(self._param, own, bias)

    def as_if_shared(self, step: Tensor) -> Tensor:
        if second_moments.SHARED not in self._entry:
            return step
        self._entry[second_moments.SHARED] = self._entry[second_moments.SHARED].to(step.device)
        shared, (own, bias) = second_moments.shared_of(self._param, self._entry), self._moment()
        if own is None or shared is None:
            return step
        eps = self._eps * bias**0.5
        return step * own.sqrt().add_(eps).div_(shared.in_place_of(own, bias).sqrt_().add_(eps)).reshape(step.shape)

    @property
    def _is_adams(self) -> bool:
        moment = self._theirs.get(adam.SECOND)
        is_plain = isinstance(moment, Tensor) and type(local(moment)) is Tensor and moment.is_floating_point()
        return self._traits.is_adam and is_plain and "step" in self._theirs

    def _moment(self) -> tuple[Tensor | None, float]:
        """A matrix, and the factor by which it is too small."""
        count = int(self._theirs["step"]) if self._is_adams else 0
        if count:
            return local(self._theirs[adam.SECOND]).float().reshape(-1, self._cols), 1 - self._beta**count
        if _SQUARES not in self._entry:
            return None, 1.0
        squares = self._entry[_SQUARES]
        own = squares if self._traits.is_elementwise else shared_moment.rank_one(squares, self._cols)
        return own, 1 - self._beta ** self._entry[_COUNT]
