"""A data loader whose epochs have a given length, whatever the length of its data."""

from collections.abc import Callable, Iterator
from typing import Any


class ResizedLoader:
    """Each epoch goes on in the data where the last one ended, so no part of the data is left out for good."""

    def __init__(self, loader: Any, batches: int, current_epoch: Callable[[], int]) -> None:
        self.loader, self._batches, self._current_epoch = loader, batches, current_epoch
        self._pass: Iterator[Any] = iter(())
        self._pass_number = -1

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._batches):
            try:
                batch = next(self._pass)
            except StopIteration:
                self._begin_pass()
                batch = next(self._pass)
            yield batch

    def __getattr__(self, name: str) -> Any:
        """Scripts read ``dataset``, ``sampler`` and the like from ``trainer.train_dataloader``."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def _begin_pass(self) -> None:
        """Two passes within one epoch must be shuffled differently."""
        self._pass_number = max(self._pass_number + 1, self._current_epoch())
        for owner in (self.loader, getattr(self.loader, "batch_sampler", None)):
            sampler: Any = getattr(owner, "sampler", None)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._pass_number)
        self._pass = iter(self.loader)


class _StatefulResizedLoader(ResizedLoader):
    """Lightning looks for these two methods on the class."""

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)


def resized(loader: Any, batches: int, current_epoch: Callable[[], int]) -> ResizedLoader:
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return (_StatefulResizedLoader if is_stateful else ResizedLoader)(loader, batches, current_epoch)
