"""The course of a run for the report's plots, in bounded memory."""

from collections.abc import Mapping, Sequence
from math import nan

from torch import Tensor

_MOST_POINTS = 400
_TOTALS = ("steps", "sent_bytes", "ddp_bytes", "script_bytes")


class History:
    """Each point has the totals so far, and the mean loss since the point before. Adding never waits for a GPU."""

    def __init__(self) -> None:
        self._points: list[tuple[dict[str, float], Tensor | float, int]] = []  # the totals, a sum of losses, its steps
        self._steps_a_point = 1
        self.validation: dict[str, list[tuple[float, float]]] = {}  # each metric's steps and values

    def add(self, totals: Mapping[str, float], losses: Sequence[Tensor]) -> None:
        """``losses`` has one for each step since the last call."""
        total: Tensor | float = sum(losses)
        count = len(losses)
        if self._points and self._points[-1][2] < self._steps_a_point:
            _, earlier, earlier_count = self._points.pop()
            total, count = total + earlier, count + earlier_count
        self._points.append(({name: totals[name] for name in _TOTALS}, total, count))
        if len(self._points) == _MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=True)
            self._points = [(later[0], first[1] + later[1], first[2] + later[2]) for first, later in pairs]
            self._steps_a_point *= 2

    def add_validation(self, steps: float, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            points = self.validation.setdefault(name, [])
            if points and points[-1][0] == steps:
                points.pop()
            if len(points) == _MOST_POINTS:
                del points[1::2]
            points.append((steps, value))

    def points(self) -> list[dict[str, float]]:
        return [{**totals, "loss": float(total) / count if count else nan} for totals, total, count in self._points]
