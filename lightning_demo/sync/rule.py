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
    family: Family | None  # None unless it is one of torch's, or a subclass that has no step of its own
    coupled_decay: bool = False
    is_matched: bool = False  # its class and settings are ones that the family's rules are tested against
    family_of_groups: Family = "other"  # how to read its groups if the user names a rule


@dataclass(frozen=True)
class Rule(ABC):
    options: Options
    family: Family = "other"
    coupled_decay: bool = False  # weight decay is an L2 term in the gradient, as in torch.optim.Adam
    is_own: bool = False  # the optimizer takes its own steps

    @classmethod
    @abstractmethod
    def following(cls, source: Source, options: Any) -> Self:
        """The rule that stands in for the user's optimizer, or that lets it run as itself."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every option, with what was left open filled in."""

    def decays(self, group: Group) -> tuple[float, float]:
        """The group's weight decay as (decoupled, L2). One of them is zero."""
        decay = float(group.get("weight_decay") or 0)
        return (0.0, decay) if self.coupled_decay and not group.get("decoupled_weight_decay") else (decay, 0.0)
