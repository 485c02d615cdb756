"""What the script's own optimizer divides a gradient by, so that its step can be given the workers' common divisor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_demo.methods.demo import adam, second_moments
from lightning_demo.methods.demo.parameter_ops import Rescaling, SecondMoment, view_of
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

    Each tensor is handed on as a view of the size that it must have, since a kernel cannot check that.
    """

    def __init__(self, param: Param, group: Group, traits: Traits, entry: Entry, theirs: Mapping[str, Any]) -> None:
        self._weights, self._traits, self._entry, self._theirs = param.weights, traits, entry, theirs
        self._param, self._view = param, view_of(param.weights.shape)
        self.beta = float(group["betas"][1]) if traits.is_adam else _BETA
        self._eps = max(group["eps"], _TINY) if traits.is_adam and isinstance(group.get("eps"), float) else _TINY

    def count_gradient(self) -> SecondMoment | None:
        """The running mean that must take in the gradient, before the optimizer's step.

        Whether Adam's state can be read shows only after its first.
        """
        if self._traits.is_adam and (not self._theirs or self._is_adams):
            return None
        if _SQUARES not in self._entry:
            self._entry |= {_SQUARES: self._weights.new_zeros(self._shape_of_squares, dtype=torch.float32), _COUNT: 0}
        self._entry[_COUNT] += 1
        return self._running_mean()

    def moment(self, their_steps: int) -> SecondMoment | None:
        """``their_steps`` is the optimizer's count for the parameter."""
        if self._is_adams and their_steps:
            return SecondMoment(self._like_weights(self._theirs[adam.SECOND]), 1 - self.beta**their_steps)
        return self._running_mean() if _SQUARES in self._entry else None

    def rescaling(self, their_steps: int) -> Rescaling | None:
        """What gives the optimizer's step the common divisor."""
        shared = second_moments.shared_of(self._param, self._entry)
        own = shared and self.moment(their_steps)
        return Rescaling(own, shared, self._eps * own.bias**0.5) if shared and own else None

    def adams_first_moment(self) -> Tensor | None:
        moment = self._theirs.get(adam.FIRST)
        return self._like_weights(moment) if self._is_adams and _is_plain(moment) else None

    def _like_weights(self, moment: Any) -> Tensor:
        return local(moment).to(self._weights.device).reshape(self._weights.shape)

    @property
    def _is_adams(self) -> bool:
        return self._traits.is_adam and _is_plain(self._theirs.get(adam.SECOND)) and "step" in self._theirs

    @property
    def _shape_of_squares(self) -> tuple[int, ...]:
        rows, cols = self._view.rows, self._view.cols
        return (rows, cols) if self._traits.is_elementwise else (rows + cols,)

    def _running_mean(self) -> SecondMoment:
        squares = self._entry[_SQUARES] = self._entry[_SQUARES].to(self._weights.device).contiguous()
        bias = 1 - self.beta ** self._entry[_COUNT]
        return SecondMoment(squares.view(self._shape_of_squares), bias, is_factored=not self._traits.is_elementwise)


def _is_plain(moment: object) -> bool:
    return isinstance(moment, Tensor) and type(local(moment)) is Tensor and moment.is_floating_point()
