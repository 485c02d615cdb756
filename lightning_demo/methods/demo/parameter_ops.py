"""What DeMo does to every parameter outside the compressor, in plain torch and a tensor at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops import shared_moment
from lightning_demo.ops.shared_moment import SharedMoment
from lightning_demo.sync.params import Param


class SecondMoment(NamedTuple):
    """A running mean of one parameter's squared gradients."""

    values: Tensor  # contiguous, or else in the parameter's shape
    bias: float  # the factor by which they are too small
    is_factored: bool = False  # the values are only the matrix's ``shared_moment.marginals``

    def matrix(self, cols: int) -> Tensor:
        return shared_moment.rank_one(self.values, cols) if self.is_factored else self.values.float().reshape(-1, cols)


class FirstMoment(NamedTuple):
    """Adam's running mean of one parameter's gradients."""

    values: Tensor
    bias: float  # the factor by which they are too small
    gain: float  # on the parameter's steps


class Squaring(NamedTuple):
    """The parameter's gradient joins a moment, whose values are in fp32."""

    param: Param
    moment: SecondMoment
    beta: float


class Rescaling(NamedTuple):
    """A step was divided by the root of ``own``, and should have been by that of ``shared``."""

    own: SecondMoment
    shared: SharedMoment
    eps: float


class Undoing(NamedTuple):
    """How to read an optimizer's step off the weights."""

    decay: float
    rounds: bool  # the optimizer has rounded the decayed weights to their dtype
    rescaling: Rescaling | None


class Replaced(NamedTuple):
    """Places in the flattened weights, with their values before and after a change."""

    places: Tensor
    before: Tensor
    after: Tensor


@lru_cache(maxsize=1024)
def view_of(shape: torch.Size) -> Tiling:
    """The matrix whose rows and columns a second moment is factored by."""
    return Tiling.of(shape, chunk=2)


class ParameterOps:
    """Every list follows ``weights``. The subclass in ``kernels`` takes a launch or two for all of them."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights

    def copies(self) -> list[Tensor]:
        return [weights.clone() for weights in self.weights]

    def zero_unless(self, gradients: Sequence[Tensor | None], proceed: Tensor) -> bool:
        """Zero the gradients if ``proceed`` is false, provided that the host need not read it. Returns whether so."""
        return False

    def take_in_squares(self, squarings: Sequence[Squaring | None]) -> None:
        for each in filter(None, squarings):
            _take_in_(*each)

    def undo_steps(self, copies: Sequence[Tensor], undoings: Sequence[Undoing | None]) -> None:
        """Put the copies back into the weights. A copy that has an ``Undoing`` becomes the step without its decay."""
        for weights, before, how in zip(self.weights, copies, undoings, strict=True):
            if how is None:
                weights.copy_(before)
            else:
                _undo_(weights, before, _step_between(before, weights, how))

    def read_into_masters(self, masters: Sequence[Tensor]) -> None:
        """A master's element stays where it rounds to the weight, and takes the weight's value elsewhere."""
        for weights, master in zip(self.weights, masters, strict=True):
            weights = weights.to(master.device)
            torch.where(master.to(weights.dtype) == weights, master, weights, out=master)

    def write_from_masters(self, masters: Sequence[Tensor]) -> None:
        for weights, master in zip(self.weights, masters, strict=True):
            weights.copy_(master)

    def marginals(self, moments: Sequence[SecondMoment | None]) -> Tensor:
        """Each moment's without its bias, or zeros, end to end."""
        parts = []
        for weights, moment in zip(self.weights, moments, strict=True):
            view = view_of(weights.shape)
            if moment is None:
                parts.append(weights.new_zeros(view.rows + view.cols, dtype=torch.float32))
            else:
                parts.append(shared_moment.marginals(moment.matrix(view.cols)) / moment.bias)
        return torch.cat(parts)

    def signed_row_sizes(self, tensors: Sequence[Tensor | None], step: int) -> Tensor:
        """Each tensor's, or zeros, end to end."""
        parts = []
        for weights, tensor in zip(self.weights, tensors, strict=True):
            view = view_of(weights.shape)
            if tensor is None:
                parts.append(weights.new_zeros(view.rows, dtype=torch.float32))
            else:
                parts.append(shared_moment.signed_row_sizes(tensor.float().reshape(-1, view.cols), step))
        return torch.cat(parts)

    def shared_moments(self, own: Tensor, means: Tensor, workers: int) -> Sequence[Tensor]:
        """Packed, from this worker's :meth:`marginals` and the mean of all workers'."""
        views = [view_of(weights.shape) for weights in self.weights]
        sizes = [view.rows + view.cols for view in views]
        parts = zip(own.split(sizes), means.split(sizes), views, strict=True)
        return [shared_moment.packed(ours, mean, view.cols, workers) for ours, mean, view in parts]

    def subtract(self, changes: Sequence[Sequence[Tensor]]) -> list[Replaced]:
        """Each change is (places, amounts). A place's amounts that are not zero follow each other."""
        replaced = []
        for tensor, (flat, amounts) in zip(self.weights, changes, strict=True):
            weights, places = _places(tensor, flat)
            before = weights[places]
            weights.index_put_(places, -amounts.to(weights), accumulate=True)
            replaced.append(Replaced(flat, before, weights[places]))
        return replaced

    def restore(self, replaced: Sequence[Replaced]) -> None:
        """Undo :meth:`subtract`, except where a weight has changed since."""
        for tensor, (flat, before, after) in zip(self.weights, replaced, strict=True):
            weights, places = _places(tensor, flat)
            now = weights[places]
            weights.index_put_(places, before.to(weights).where(now == after.to(weights), now))


def _take_in_(param: Param, moment: SecondMoment, beta: float) -> None:
    gradient = param.dense_gradient()
    assert gradient is not None
    squares = gradient.float().square().reshape(-1, view_of(gradient.shape).cols)
    moment.values.lerp_(shared_moment.marginals(squares) if moment.is_factored else squares, 1 - beta)


def _undo_(weights: Tensor, before: Tensor, step: Tensor) -> None:
    weights.copy_(before)
    before.copy_(step)


def _step_between(before: Tensor, after: Tensor, how: Undoing) -> Tensor:
    # The decay is rounded as the optimizer's was, so that a weight with no gradient is left with no step.
    dtype = torch.promote_types(before.dtype, torch.float32)
    decayed = before if how.rounds else before.to(dtype)
    step = (decayed * (1 - how.decay) if how.decay else decayed).to(dtype) - after
    if how.rescaling is None:
        return step
    moment, common, eps = how.rescaling
    own = moment.matrix(view_of(step.shape).cols)
    shared = common.in_place_of(own, moment.bias, own.new_empty(3, *own.shape))
    return step * own.sqrt().add_(eps).div_(shared.sqrt_().add_(eps)).reshape(step.shape)


def _places(weights: Tensor, flat: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    flat = flat.to(weights.device)
    if weights.is_contiguous():
        return weights.view(-1), (flat,)
    return weights, torch.unravel_index(flat, weights.shape)
