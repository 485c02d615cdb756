"""Naming what differs between ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

_MOST_NAMED = 5


def describe_differences(views: Sequence[Mapping[str, Any]], places: Sequence[str] = ()) -> str:
    """Compare each rank's view with rank 0's. Empty if they all agree. ``places`` replace "on rank 0" and so on.

    >>> describe_differences([{"topk": 8, "chunk": 64}, {"topk": 16, "chunk": 64}])
    'topk is 8 on rank 0 but 16 on rank 1'
    """
    found: dict[str, str] = {}
    places = places or [f"on rank {rank}" for rank in range(len(views))]
    for place, view in zip(places, views, strict=True):
        for name in {**views[0], **view}:
            first, other = views[0].get(name, "absent"), view.get(name, "absent")
            if first != other:
                found.setdefault(name, f"{name} is {first} {places[0]} but {other} {place}")
    more = [f"and {len(found) - _MOST_NAMED} more"] if len(found) > _MOST_NAMED else []
    return "; ".join([*list(found.values())[:_MOST_NAMED], *more])


def describe_disagreement(all_settings: Sequence[Mapping[str, Any]]) -> str:
    """Why ranks with these settings cannot start a job together. Empty if they can."""
    differences = describe_differences(all_settings)
    return differences and f"The ranks disagree: {differences}. Use the same version and options on every machine."
