"""torch's names for a rule's state, so that a script which resets ``exp_avg`` or ``exp_avg_sq`` resets ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_demo.ops.shards import own_rows
from lightning_demo.sync.params import Entry

FIRST_MOMENTS, SECOND_MOMENTS = ("exp_avg", "momentum_buffer"), ("exp_avg_sq",)


class EntryWithAliases(dict[str, Any]):
    """A parameter's state. Reading an alias stores a copy under that name, which :func:`take_aliases` takes back."""

    readers: Mapping[str, Callable[[Entry], Tensor]] = {}

    def __missing__(self, name: str) -> Tensor:
        self[name] = self.readers[name](self)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self.readers or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def take_aliases(param: Tensor, entry: Entry) -> Iterator[tuple[bool, Tensor]]:
    """Remove what the script has read or written: whether each is a first moment, and this rank's shard of it."""
    if "step" in entry:
        entry["step"] = int(entry["step"])
    for name in (*FIRST_MOMENTS, *SECOND_MOMENTS):
        value = entry.pop(name, None)
        if value is not None:
            shard = own_rows(value, param) if value.shape == param.shape else value
            yield name in FIRST_MOMENTS, shard.detach()
