"""A method's options, resolved for one optimizer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from typing_extensions import Self

from lightning_demo.options import Options
from lightning_demo.sync.params import Group

# Whose parameter groups we read. "other" is our own optimizer, or one for which the user chose the update.
Family = Literal["adam", "sgd", "sign", "muon", "other"]


class Source(NamedTuple):
    """The optimizer that is taken over."""

    name: str
    family: Family | None  # None if we do not know it, or if it has a step of its own
    coupled_decay: bool = False


@dataclass(frozen=True)
class Rule(ABC):
    options: Options
    family: Family = "other"
    coupled_decay: bool = False  # weight decay is an L2 term in the gradient, as in torch.optim.Adam

    @classmethod
    @abstractmethod
    def following(cls, source: Source, options: Any) -> Self:
        """The rule that stands in for the user's optimizer, or an error that names the option to set."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every option, with what was left open filled in."""

    def decays(self, group: Group) -> tuple[float, float]:
        """The group's weight decay as (decoupled, L2). One of them is zero."""
        decay = float(group.get("weight_decay") or 0)
        return (0.0, decay) if self.coupled_decay and not group.get("decoupled_weight_decay") else (decay, 0.0)
