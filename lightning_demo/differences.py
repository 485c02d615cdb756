"""Naming what differs between ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_NAMED = 5


def describe_differences(views: Sequence[Mapping[str, Any]]) -> str:
    """Compare each rank's view with rank 0's. Empty if they all agree.

    >>> describe_differences([{"topk": 8, "chunk": 64}, {"topk": 16, "chunk": 64}])
    'topk is 8 on rank 0 but 16 on rank 1'
    """
    found: dict[str, str] = {}
    for rank, view in enumerate(views):
        for name in {**views[0], **view}:
            first, other = views[0].get(name, "absent"), view.get(name, "absent")
            if first != other:
                found.setdefault(name, f"{name} is {first} on rank 0 but {other} on rank {rank}")
    more = [f"and {len(found) - _MOST_NAMED} more"] if len(found) > _MOST_NAMED else []
    return "; ".join([*list(found.values())[:_MOST_NAMED], *more])
