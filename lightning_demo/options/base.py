"""What every set of options has in common: presets, and errors that name the fix."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

from typing_extensions import Self

from lightning_demo.versions import VERSION

GAIN_RANGE = (1e-6, 1e6)  # beyond it, a step would overflow or vanish in fp32

Exchange = Literal["auto", "all_gather", "two_hops"]


@dataclass(frozen=True)
class Options:
    """``from_keywords(vars(options))`` gives the options back, also after a trip through JSON."""

    method: ClassVar[str]  # as in `strategy="demo"` and `method: demo`
    title: ClassVar[str]  # in messages
    rule_option: ClassVar[str]  # the option that names the update rule
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], also_valid: Iterable[str] = ()) -> Self:
        """Lay the user's keywords over their preset. ``also_valid`` names the caller's own arguments."""
        for name in keywords:
            if name not in cls.names():
                valid = [*cls.names(), *also_valid]
                raise TypeError(
                    f"Unknown {cls.title} option {name!r}.{did_you_mean(name, valid)}"
                    f" Valid options: {', '.join(valid)}."
                )
        given = {name: value for name, value in keywords.items() if value is not None}
        return cls(**{**cls.presets.get(str(given.get("preset")), {}), **given})

    def describe(self) -> dict[str, Any]:
        """What must be the same on every rank."""
        return {"the lightning-demo version": VERSION, "method": self.method, **vars(self)}

    def _check_number(self, name: str, kind: type, low: float, high: float, why: str = "") -> None:
        object.__setattr__(self, name, checked_number(name, getattr(self, name), kind, low, high, why))

    def _check_flag(self, name: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, got {value!r}.")


def checked_number(name: str, value: Any, kind: type, low: float, high: float, why: str = "") -> Any:
    """The value as a plain ``int`` or ``float``: a numpy scalar would not load with ``weights_only=True``."""
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        expected = "a whole number" if kind is int else "a number"
        limits = f", {low} or more" if high == float("inf") else f" from {low} to {high}"
        raise ValueError(f"{name} must be {expected}{limits}{why}, got {value!r}.")
    return kind(value)


def check_choice(name: str, value: object, choices: tuple[Any, ...]) -> None:
    if isinstance(value, bool) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}.{did_you_mean(value, choices)}")


def did_you_mean(word: object, known: Iterable[object]) -> str:
    """A sentence to append to an error, or nothing.

    >>> did_you_mean("top_k", ["topk", "chunk"])
    " Did you mean 'topk'?"
    """
    names = {name.lower(): name for name in known if isinstance(name, str)}
    close = get_close_matches(str(word)[:100].lower(), names, n=1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""
