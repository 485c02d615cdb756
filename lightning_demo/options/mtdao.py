"""MT-DAO's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import fsum, inf
from typing import Any, Literal, TypedDict, get_args

from lightning_demo.options.base import GAIN_RANGE, Exchange, Options, check_choice, checked_number

Base = Literal["auto", "own", "adam", "adopt", "sgdm", "muon"]
Outer = Literal["average", "nesterov"]
Wire = Literal["auto", "fp32", "bf16", "compressed"]
Preset = Literal["paper", "local_adam", "local_adopt", "diloco", "adopt", "qhadopt"]
Period = int | Literal["never"]

CHUNK = 64  # the side of a tile on the compressed wire
FIXED_PERIOD = 32  # the paper's

_AS_PUBLISHED = {"gain": 1.0, "momentum_warmup": 0.0, "sync_every": FIXED_PERIOD}
_SLOW_ADOPT = {**_AS_PUBLISHED, "base": "adopt", "betas": 0.999, "omegas": 0.95, "beta2": 0.9999}
_PLAIN_ADOPT = {**_SLOW_ADOPT, "betas": 0.9, "omegas": 1.0}
_PLAIN_ADAM = {**_AS_PUBLISHED, "base": "adam", "betas": 0.9, "omegas": 1.0}


class MTDAOKeywords(TypedDict, total=False):
    """The options as keyword arguments. ``None`` stands for the default; see :class:`MTDAOOptions`."""

    sync_every: int | None
    weights_every: int | None
    momenta_every: Period | Sequence[Period] | None
    second_moment_every: Period | None
    period_warmup: int | None
    base: Base | None
    betas: float | Sequence[float] | None
    omegas: float | Sequence[float] | None
    beta2: float | None
    clip: float | None
    gain: float | None
    momentum_warmup: float | None
    outer: Outer | None
    outer_lr: float | None
    outer_momentum: float | None
    wire: Wire | None
    topk: int | None
    overlap: bool | None
    diagnostics: bool | None
    preset: Preset | None
    exchange: Exchange | None


@dataclass(frozen=True)
class MTDAOOptions(Options):
    """Validated options. What is left as ``None`` follows the optimizer, or the other options.

    Attributes:
        sync_every: Steps between averagings, for whatever has no period of its own. By default the period follows
            what the workers measure.
        weights_every: The parameters' period.
        momenta_every: One period for all first momenta, or one each. ``"never"`` keeps a momentum local.
        second_moment_every: The second moment's period, or ``"never"``.
        period_warmup: Steps over which the parameters' period grows from 1, by doubling.
        base: The local update rule. ``"own"`` runs the script's optimizer itself. ``"auto"`` chooses that
            unless the optimizer is torch's Adam, AdamW, SGD or Muon.
        betas: The decay of each first momentum.
        omegas: The weight of each first momentum in the update. The gradient has the rest.
        beta2: The second moment's decay.
        clip: The largest norm of a worker's gradient.
        gain: A factor on the update, but not on the weight decay. It is measured if the period is.
        momentum_warmup: A momentum remembers at most this share of the steps so far. 0 turns the limit off.
        outer: What is done with the workers' mean change.
        outer_lr: A factor on the outer step.
        outer_momentum: The decay of the ``"nesterov"`` outer step's momentum.
        wire: How an averaging is sent. ``"auto"`` is bf16, or with a fixed period as wide as the parameter.
        topk: Coefficients sent for each 64 x 64 tile on the ``"compressed"`` wire.
        overlap: Average in the background, and apply the result a few steps later.
        diagnostics: Measure the paper's diagnostics whenever the parameters are averaged.
        preset: Start from the paper's settings, or from one of its baselines.
        exchange: How the ``"compressed"`` wire's tiles travel. ``"auto"`` takes whichever sends fewer bytes.

    >>> options = MTDAOOptions.from_keywords({"preset": "paper", "momenta_every": 128})
    >>> options.betas, options.momenta_every
    ((0.999,), (128,))
    """

    method, title, rule_option = "mtdao", "MT-DAO", "base"
    presets = {
        "paper": _SLOW_ADOPT,
        "local_adam": _PLAIN_ADAM,
        "local_adopt": _PLAIN_ADOPT,
        "diloco": {**_PLAIN_ADAM, "outer": "nesterov", "momenta_every": "never", "second_moment_every": "never"},
        "adopt": {**_PLAIN_ADOPT, "sync_every": 1},
        "qhadopt": {**_SLOW_ADOPT, "sync_every": 1},
    }

    sync_every: int | None = None
    weights_every: int | None = None
    momenta_every: tuple[Period, ...] | None = None
    second_moment_every: Period | None = None
    period_warmup: int = 0
    base: Base = "auto"
    betas: tuple[float, ...] | None = None
    omegas: tuple[float, ...] | None = None
    beta2: float | None = None
    clip: float | None = None
    gain: float | None = None
    momentum_warmup: float | None = None
    outer: Outer = "average"
    outer_lr: float | None = None
    outer_momentum: float = 0.9
    wire: Wire = "auto"
    topk: int = 512
    overlap: bool = False
    diagnostics: bool = False
    preset: Preset | None = None
    exchange: Exchange = "auto"

    def __post_init__(self) -> None:
        for name, choices in (("base", Base), ("outer", Outer), ("wire", Wire), ("exchange", Exchange)):
            check_choice(name, getattr(self, name), get_args(choices))
        if self.preset is not None:
            check_choice("preset", self.preset, tuple(self.presets))
        self._check_number("period_warmup", int, 0, inf)
        self._check_number("topk", int, 1, CHUNK**2, f" (a tile holds {CHUNK} x {CHUNK})")
        self._check_flag("overlap")
        self._check_flag("diagnostics")
        for name, check in (
            ("sync_every", _steps),
            ("weights_every", _steps),
            ("momenta_every", lambda name, value: tuple(_period(name, each) for each in _listed(value))),
            ("second_moment_every", _period),
            ("betas", lambda name, value: tuple(_decay(name, each) for each in _listed(value))),
            ("omegas", lambda name, value: tuple(_share(name, each) for each in _listed(value))),
            ("beta2", _decay),
            ("clip", _positive),
            ("gain", _factor),
            ("momentum_warmup", _share),
            ("outer_lr", _factor),
            ("outer_momentum", _decay),
        ):
            value = getattr(self, name)
            if value is not None:
                object.__setattr__(self, name, check(name, value))
        self._check_momenta()
        if self.exchange != "auto" and self.wire != "compressed":
            raise ValueError(
                f"exchange={self.exchange!r} is for wire='compressed', but the wire is {self.wire!r}, which uses an"
                " all-reduce. Remove exchange, or set wire='compressed'."
            )

    def _check_momenta(self) -> None:
        count = 1 if self.betas is None else len(self.betas)
        given = 1 if self.omegas is None else len(self.omegas)
        if given != count:
            raise ValueError(
                f"betas and omegas need one entry for each momentum, but have {count} and {given}: got"
                f" betas={self.betas} and omegas={self.omegas}. An option that is left out has one."
            )
        if self.momenta_every is not None and len(self.momenta_every) not in (1, count):
            raise ValueError(
                f"momenta_every must be one period, or one for each of the {count} betas, got {self.momenta_every}."
            )
        if self.omegas is not None and fsum(self.omegas) > 1 + 1e-12:
            raise ValueError(f"omegas must sum to 1 or less, as the gradient's weight is the rest, got {self.omegas}.")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _steps(name: str, value: Any) -> int:
    return checked_number(name, value, int, 1, inf)


def _period(name: str, value: Any) -> Period:
    return "never" if value == "never" else checked_number(name, value, int, 1, inf, ", or 'never'")


def _share(name: str, value: Any) -> float:
    return checked_number(name, value, float, 0, 1)


def _decay(name: str, value: Any) -> float:
    decay = _share(name, value)
    if decay == 1:
        raise ValueError(f"{name} must be below 1, or the average would ignore new values, got {value!r}.")
    return decay


def _positive(name: str, value: Any) -> float:
    number = checked_number(name, value, float, 0, inf)
    if not 0 < number < inf:
        raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")
    return number


def _factor(name: str, value: Any) -> float:
    return checked_number(name, _positive(name, value), float, *GAIN_RANGE)
