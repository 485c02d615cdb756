"""DeMo's options, shared by the optimizer, the strategy, the plugin and the YAML block."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, TypedDict, get_args

Update = Literal["auto", "adam", "sign", "identity", "muon"]
Transform = Literal["dct", "random", "identity"]

MAX_CHUNK = 512
_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"topk": 8, "beta": 0.999, "alpha": 0.2, "update": "sign", "value_bits": 32},
}


class DeMoKeywords(TypedDict, total=False):
    """The options as keyword arguments. ``None`` stands for the default; see :class:`DeMoOptions`."""

    topk: int | None
    chunk: int | None
    beta: float | None
    alpha: float | None
    update: Update | None
    transform: Transform | None
    value_bits: int | None
    fused: bool | None
    preset: Literal["paper"] | None


@dataclass(frozen=True)
class DeMoOptions:
    """Validated options.

    Attributes:
        topk: Coefficients sent for each ``chunk`` x ``chunk`` tile, each step.
        chunk: The side of a tile.
        beta: Momentum decay. The paper's 0.999 keeps what was not sent until it is stale.
        alpha: The share of a sent coefficient that leaves the momentum. ``None`` follows the update rule.
        update: The update rule. ``"auto"`` follows the optimizer that is taken over.
        transform: The basis in which coefficients are chosen.
        value_bits: 1 sends a sign a coefficient and a scale a tile; 32 sends floats.
        fused: Use the Triton kernels on a GPU.
        preset: ``"paper"`` starts from the paper's settings instead of ours.

    >>> options = DeMoOptions.from_keywords({"preset": "paper", "topk": 16})
    >>> options.topk, options.alpha
    (16, 0.2)
    """

    topk: int = 64
    chunk: int = 64
    beta: float = 0.95
    alpha: float | None = None
    update: Update = "auto"
    transform: Transform = "dct"
    value_bits: int = 1
    fused: bool = True
    preset: Literal["paper"] | None = None

    def __post_init__(self) -> None:
        self._check_number("chunk", int, 2, MAX_CHUNK)
        self._check_number("topk", int, 1, self.chunk**2, f" (a tile holds chunk x chunk = {self.chunk**2})")
        self._check_number("beta", float, 0, 1)
        if self.alpha is not None:
            self._check_number("alpha", float, 0, 1)
        check_choice("value_bits", self.value_bits, (1, 32))
        object.__setattr__(self, "value_bits", int(self.value_bits))
        if not isinstance(self.fused, bool):
            raise ValueError(f"fused must be true or false, got {self.fused!r}.")
        check_choice("update", self.update, get_args(Update))
        check_choice("transform", self.transform, get_args(Transform))
        if self.preset is not None:
            check_choice("preset", self.preset, tuple(_PRESETS))
        if self.beta == 1 and self.alpha == 0:
            raise ValueError("With beta=1 and alpha=0 the momentum grows for ever. Lower beta or raise alpha.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], also_valid: Iterable[str] = ()) -> "DeMoOptions":
        """Lay the user's keywords over their preset. ``also_valid`` names the caller's own arguments."""
        for name in keywords:
            if name not in OPTION_NAMES:
                valid = [*OPTION_NAMES, *also_valid]
                raise TypeError(
                    f"Unknown DeMo option {name!r}.{did_you_mean(name, valid)} Valid options: {', '.join(valid)}."
                )
        given = {name: value for name, value in keywords.items() if value is not None}
        return cls(**{**_PRESETS.get(str(given.get("preset")), {}), **given})

    @property
    def vector_topk(self) -> int:
        """Coefficients sent for each ``chunk`` elements of a vector.

        The paper sends ``topk``. We send eight times a matrix's share: vectors are few, and get less from
        the transform.
        """
        wanted = self.topk if self.preset == "paper" else round(8 * self.topk / self.chunk)
        return min(max(wanted, 1), self.chunk)

    def _check_number(self, name: str, kind: type, low: int, high: int, why: str = "") -> None:
        value = getattr(self, name)
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        if not (is_number and low <= value <= high):
            expected = "a whole number" if kind is int else "a number"
            raise ValueError(f"{name} must be {expected} from {low} to {high}{why}, got {value!r}.")
        object.__setattr__(self, name, kind(value))  # a numpy scalar would not load with weights_only=True


OPTION_NAMES = tuple(field.name for field in fields(DeMoOptions))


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
    close = get_close_matches(str(word).lower(), names, n=1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""
