"""Setting a rank's own values aside, while its tensors hold the values that all ranks share."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lightning_demo.ops import batches
from lightning_demo.ops.reductions import checksum

Key = TypeVar("Key", bound=Hashable)
Pairs = Mapping[int, tuple[Tensor, Tensor]]  # targets and sources, by the place of their flag


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """A vector on the first tensor's device."""
    return torch.stack([checksum(tensor).to(tensors[0].device) for tensor in tensors])


def pairs_of(targets: Iterable[Tensor | None], sources: Iterable[Tensor | None]) -> Pairs:
    """Those in which both tensors are there, with one shape."""
    return {
        place: (target, source)
        for place, (target, source) in enumerate(zip(targets, sources, strict=True))
        if target is not None and source is not None and target.shape == source.shape
    }


def copy_where_(flags: Tensor, pairs: Pairs) -> None:
    is_set = flags.tolist() if pairs else []
    chosen = [pair for place, pair in pairs.items() if is_set[place]]
    batches.copy_([target for target, _ in chosen], [source for _, source in chosen])


class Stash(Generic[Key]):
    """What the script writes in the meantime stays. A checksum tells of that, also if it went through ``.data``.

    The two functions may be replaced by kernels, with which the host never waits for the device.
    """

    def __init__(
        self,
        checksums: Callable[[Sequence[Tensor]], Tensor] = checksums,
        copy_where_: Callable[[Tensor, Pairs], None] = copy_where_,
    ) -> None:
        self.own: dict[Key, Tensor] = {}
        self._of_shared: dict[Key, Tensor] = {}
        self._checksums, self._copy_where_ = checksums, copy_where_

    def note_shared(self, tensors: Mapping[Key, Tensor]) -> None:
        """They hold the shared values now. A checksum is taken only once, until :meth:`forget_shared`."""
        new = {key: tensor for key, tensor in tensors.items() if key not in self._of_shared}
        if new:
            self._of_shared.update(zip(new, self._checksums(list(new.values())).unbind(), strict=True))

    def forget_shared(self, keys: Iterable[Key] | None = None) -> None:
        """These shared values have changed. By default all have."""
        for key in list(self._of_shared) if keys is None else keys:
            self._of_shared.pop(key, None)

    def are_written(self, tensors: Mapping[Key, Tensor]) -> Tensor:
        """A flag for each, on the device."""
        now = self._checksums(list(tensors.values()))
        return now != torch.stack([self._of_shared[key].to(now.device) for key in tensors])

    def put_back(self, tensors: Mapping[Key, Tensor], is_written: Tensor) -> None:
        self._copy_where_(~is_written, pairs_of(tensors.values(), map(self.own.get, tensors)))
