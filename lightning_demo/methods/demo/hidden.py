"""Which of an optimizer's parameters ``local_muon`` orthogonalises: the matrices of the hidden layers."""

from collections import Counter
from collections.abc import Sequence

from lightning_demo.sync import layers
from lightning_demo.sync.params import Param

_FUSED = (1, 2, 3)  # a layer may compute a gate, or queries, keys and values, in one product
_REPEATED = 3  # an embedding and a head share a shape, and a shape that more have is that of a layer in each block


def hidden_among(params: Sequence[Param]) -> set[int]:
    """Their indices. The models say which they are, unless the optimizer is used without a front end."""
    classified = layers.classified_parameters()
    verdicts = [classified.get(param.tensor) for param in params]
    if None in verdicts:
        return guess_hidden(params)
    return {param.index for param, is_hidden in zip(params, verdicts, strict=True) if is_hidden}


def guess_hidden(params: Sequence[Param]) -> set[int]:
    """From the shapes, in the optimizer's order.

    A matrix with a rare shape is an embedding or a head if it is the first, the last, or if its number of rows is not
    a width that any matrix takes as input.
    """
    matrices = {param.index: param.tensor.shape for param in params if layers.is_matrix(param.tensor)}
    counts, ends = Counter(matrices.values()), (min(matrices, default=0), max(matrices, default=0))
    widths = {times * shape[1] for shape in matrices.values() for times in _FUSED}
    return {
        index
        for index, shape in matrices.items()
        if counts[shape] >= _REPEATED or (index not in ends and (len(shape) > 2 or shape[0] in widths))
    }
