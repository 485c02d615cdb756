"""How many ranks make a worker."""

from collections.abc import Sequence
from math import gcd


def ranks_per_worker(local_ranks: Sequence[int], wanted: int | None, whole_node: bool = False) -> int:
    """From each rank's place in its node, in rank order. Unequal nodes are split into equal workers.

    A lone node's ranks are a worker each, unless it is to be a ``whole_node``.

    >>> ranks_per_worker([0, 1, 0, 1], None), ranks_per_worker([0, 1, 2, 3], None)
    (2, 1)
    >>> ranks_per_worker([0, 1, 2, 3, 0, 1], None)
    2
    """
    size = len(local_ranks)
    if wanted is not None:
        if size % wanted:
            raise ValueError(f"ranks_per_worker={wanted} does not divide the {size} ranks. Choose a number that does.")
        return wanted
    firsts = [rank for rank, local_rank in enumerate(local_ranks) if local_rank == 0]
    node_sizes = [end - first for first, end in zip(firsts, [*firsts[1:], size], strict=True)]
    if list(local_ranks) != [local_rank for count in node_sizes for local_rank in range(count)]:
        raise ValueError(
            f"A node's ranks must be consecutive to act as one worker, but the local ranks are {list(local_ranks)}."
            " Place ranks node by node (srun --distribution=block), or set ranks_per_worker=1."
        )
    return gcd(*node_sizes) if len(node_sizes) > 1 or whole_node else 1
