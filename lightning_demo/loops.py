"""What a hand-written training loop needs under ``min_workers``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

from lightning_demo.distributed.elastic.process_group import is_leader
from lightning_demo.job.loop import latest_job
from lightning_demo.membership import data
from lightning_demo.membership.membership import Stateful

__all__ = ["is_leader", "rejoinable"]

T = TypeVar("T")


def rejoinable(items: Iterable[T], *stateful: Stateful) -> Iterator[T]:
    """Iterate over the steps, batches or epochs of the outermost training loop, and let lost workers join again.

    A process that joins gets the models' and optimizers' state, and begins at the item that the others are at. Without
    ``min_workers``, this only yields the items.

    .. code-block:: python

        for step in lightning_demo.rejoinable(range(steps), scheduler):
            ...

    Args:
        items: The same on every rank, in number at least.
        *stateful: Whatever else the loop changes, such as schedulers. Each needs ``state_dict`` and
            ``load_state_dict``. What an ``Accelerator`` has prepared or registered is included anyway.
    """
    for each in stateful:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(f"rejoinable() got a {type(each).__name__}, which lacks state_dict() or load_state_dict().")
    return _iterate(items, stateful)


def _iterate(items: Iterable[T], stateful: Sequence[Stateful]) -> Iterator[T]:
    job = latest_job()
    if job is None or job.membership is None:
        yield from items
        return
    job.loops_begun, job.in_loop = job.loops_begun + 1, stateful
    loop, membership = _HandWrittenLoop(items, [*stateful, *job.carried], job.loops_begun), job.membership
    if membership.world.is_joining:
        job.before_joining()
        loop.position = membership.get_admitted(loop)["position"]
    for item in loop.remaining():
        membership.pass_point(loop)
        yield item
        loop.position += 1


class _HandWrittenLoop:
    def __init__(self, items: Iterable[Any], stateful: Sequence[Stateful], number: int) -> None:
        self._items, self._stateful, self._number = items, stateful, number
        self._reader = None if data.can_skip(items) else data.Reader(items)
        # Counted from the end where that is known, as a script may begin its range at its latest checkpoint.
        self.position = self._start = -len(items) if isinstance(items, Sized) and _has_length(items) else 0

    def read_up_to(self, position: int) -> None:
        if self._reader is not None:
            self._reader.read_up_to(position - self._start)

    def remaining(self) -> Iterator[Any]:
        if self._reader is None:
            with data.skipping(self._items, self.position - self._start):
                return iter(self._items)
        self.read_up_to(self.position)
        return self._reader.rest

    def describe(self) -> dict[str, Any]:
        return {
            "the number of calls to rejoinable(), which belongs around the outermost loop,": self._number,
            "what the loop carries": [type(each).__name__ for each in self._stateful],
        }

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "stateful": [each.state_dict() for each in self._stateful]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for each, saved in zip(self._stateful, state["stateful"], strict=True):
            each.load_state_dict(saved)


def _has_length(items: Sized) -> bool:
    """A ``DataLoader`` has the method, whether or not its dataset does."""
    try:
        return len(items) >= 0
    except TypeError:
        return False
