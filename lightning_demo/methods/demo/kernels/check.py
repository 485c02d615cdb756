"""Comparing the kernels with the torch path, on the device that will run them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import torch
from torch import Tensor

from lightning_demo.methods.demo.kernels.launch import FusedOps
from lightning_demo.methods.demo.parameter_ops import ParameterOps, Rescaling, SecondMoment, Squaring, Undoing, view_of
from lightning_demo.ops.shared_moment import SharedMoment
from lightning_demo.ops.triton_support import require_close
from lightning_demo.sync.params import Param


def check_ops(dtypes: frozenset[torch.dtype], device: torch.device) -> None:
    """Compile and run every kernel. Raises if a result is wrong."""

    def new_weights() -> list[Tensor]:
        """In each dtype, a contiguous matrix and one that is not."""
        values = torch.randn(36, 36, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
        matrices = values[:, :8].contiguous(), values[:8].T
        return [each.to(device, dtype, copy=True) for dtype in sorted(dtypes, key=str) for each in matrices]

    compare_ops(new_weights)


@torch.no_grad()
def compare_ops(new_weights: Callable[[], Sequence[Tensor]]) -> None:
    both = results_of(ParameterOps(new_weights())), results_of(FusedOps(new_weights()))
    for (name, expected, tolerance), (_, actual, _) in zip(*both, strict=True):
        for ours, theirs in zip(actual, expected, strict=True):
            rounding = torch.finfo(theirs.dtype).eps if tolerance else 0
            require_close(name, ours.float(), theirs.float(), max(tolerance, rounding))


def results_of(ops: ParameterOps) -> Iterator[tuple[str, Sequence[Tensor], float]]:
    """Of every operation, with a name and a tolerance. The weights take turns to have a factored second moment."""
    weights, device, generator = ops.weights, ops.weights[0].device, torch.Generator().manual_seed(1)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    # Multiples of a quarter, whose sums are exact in any order. Each place comes twice.
    changes = []
    for each in weights:
        places = torch.arange(0, each.numel(), 3, device=device).repeat_interleave(2)
        changes.append((places, (places % 5 - 2).float() / 4))
        each.mul_(4).round_().div_(4)
    replaced = ops.subtract(changes)
    yield "the weights with a packet in", weights, 0.0
    weights[0].clamp_(min=0)
    ops.restore(replaced)
    yield "the weights with a packet out", weights, 0.0

    squarings = []
    for index, (each, is_factored) in enumerate(zip(weights, cycle([False, True]))):
        each.grad, view = random(*each.shape).to(each.dtype), view_of(each.shape)
        shape = (view.rows + view.cols,) if is_factored else (view.rows, view.cols)
        moment = SecondMoment(torch.full(shape, 0.25, dtype=torch.float32, device=device), 0.5, is_factored)
        squarings.append(Squaring(Param(each, index, {}), moment, 0.25))
    ops.take_in_squares(squarings)
    moments = [each.moment for each in squarings]
    yield "the second moment", [each.values for each in moments], 1e-5
    own = ops.marginals(moments)
    packed = ops.shared_moments(own, own * (0.5 + random(len(own))), workers=1)
    yield "the shared moment", [own, *packed], 1e-5
    yield "the sizes of the rows", [ops.signed_row_sizes(weights, step=5)], 1e-5

    copies = [(each + random(*each.shape)).to(each.dtype) for each in weights]
    rescalings = []
    for each, moment, numbers in zip(weights, moments, packed, strict=True):
        view = view_of(each.shape)
        row_factors = None if moment.is_factored else 1 + random(view.rows)
        rescalings.append(Rescaling(moment, SharedMoment.of(numbers, view.cols, row_factors), eps=0.1))
    ops.undo_steps(copies, [Undoing(0.1, not each.own.is_factored, each) for each in rescalings])
    yield "the weights", weights, 0.0
    yield "the step", copies, 1e-5

    masters = [each.float() * (1 + random(*each.shape) * torch.finfo(each.dtype).eps) for each in weights]
    ops.read_into_masters(masters)
    yield "the master weights", masters, 0.0

    gradients = [each.grad for each in weights if each.grad is not None]
    for proceed in (True, False):
        if not ops.zero_unless(gradients, torch.full((), proceed, device=device)):
            gradients = [each * proceed for each in gradients]
        yield "the gradient", gradients, 0.0
