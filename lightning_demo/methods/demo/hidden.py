"""Which of an optimizer's parameters ``local_muon`` orthogonalises: the matrices of the hidden layers."""

from collections import Counter
from collections.abc import Sequence

_FUSED = (1, 2, 3)  # a layer may compute a gate, or queries, keys and values, in one product
_REPEATED = 3  # an embedding and a head share a shape, and a shape that more have is that of a layer in each block


def are_hidden(shapes: Sequence[Sequence[int]]) -> list[bool]:
    """An optimizer knows no modules, so this goes by the shapes, in the optimizer's order.

    A matrix with a rare shape is an embedding or a head if it is the first, the last, or if its number of rows is not
    a width that any matrix takes as input.

    >>> tokens, positions, attention, up, down, norm = (1000, 64), (100, 64), (192, 64), (170, 64), (64, 170), (64,)
    >>> are_hidden([tokens, positions, attention, up, down, norm, tokens])
    [False, False, True, True, True, False, False]
    """
    matrices = {at: tuple(shape) for at, shape in enumerate(shapes) if sum(side > 1 for side in shape) > 1}
    counts, ends = Counter(matrices.values()), (min(matrices, default=0), max(matrices, default=0))
    widths = {times * shape[1] for shape in matrices.values() for times in _FUSED}
    return [
        (shape := matrices.get(at)) is not None
        and (counts[shape] >= _REPEATED or (at not in ends and (len(shape) > 2 or shape[0] in widths)))
        for at in range(len(shapes))
    ]
