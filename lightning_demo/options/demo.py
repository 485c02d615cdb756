"""DeMo's options."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from lightning_demo.options.base import GAIN_RANGE, Exchange, Options, check_choice

Update = Literal["auto", "adam", "own", "local_muon", "sign", "identity", "muon"]
Transform = Literal["auto", "dct", "random", "identity"]

MAX_CHUNK = 512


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
    overlap: bool | None
    diagnostics: bool | None
    preset: Literal["paper"] | None
    gain: float | None
    exchange: Exchange | None


@dataclass(frozen=True)
class DeMoOptions(Options):
    """Validated options.

    Attributes:
        topk: Coefficients sent for each ``chunk`` x ``chunk`` tile, each step. ``None`` follows the run.
        chunk: The side of a tile.
        beta: The decay of what has yet to be sent. ``None`` follows the update rule.
        alpha: The share of a sent coefficient that leaves the momentum. ``None`` follows the update rule.
        update: The update rule. ``"own"`` runs the script's optimizer itself. ``"auto"`` is ``"adam"`` for torch's
            Adam and AdamW, which gives the same result in fewer passes, and ``"own"`` for any other optimizer.
        transform: The basis in which coefficients are chosen. ``"auto"`` follows the update rule.
        value_bits: 1 sends a sign a coefficient and a scale a tile; 32 sends floats.
        fused: Use the Triton kernels on a GPU.
        overlap: Apply a step's packets one step late, so that they travel during the next forward and backward.
        diagnostics: Also log the share of the momentum that is sent, and which rank the others wait for.
        preset: ``"paper"`` starts from the paper's settings instead of ours.
        gain: A factor on each worker's update under ``"adam"``, ``"local_muon"`` and ``"own"``. ``None`` measures it.
        exchange: How the packets travel. ``"auto"`` takes whichever sends fewer bytes.

    >>> options = DeMoOptions.from_keywords({"preset": "paper", "topk": 16})
    >>> options.topk, options.alpha
    (16, 0.2)
    """

    method, title, rule_option = "demo", "DeMo", "update"
    presets = {"paper": {"topk": 8, "beta": 0.999, "alpha": 0.2, "update": "sign", "value_bits": 32}}

    topk: int | None = None
    chunk: int = 64
    beta: float | None = None
    alpha: float | None = None
    update: Update = "auto"
    transform: Transform = "auto"
    value_bits: int = 1
    fused: bool = True
    overlap: bool = False
    diagnostics: bool = False
    preset: Literal["paper"] | None = None
    gain: float | None = None
    exchange: Exchange = "auto"

    def __post_init__(self) -> None:
        self._check_number("chunk", int, 2, MAX_CHUNK)
        if self.topk is not None:
            self._check_number("topk", int, 1, self.chunk**2, f" (a tile holds chunk x chunk = {self.chunk**2})")
        if self.beta is not None:
            self._check_number("beta", float, 0, 1)
        if self.alpha is not None:
            self._check_number("alpha", float, 0, 1)
        if self.gain is not None:
            self._check_number("gain", float, *GAIN_RANGE)
        check_choice("value_bits", self.value_bits, (1, 32))
        object.__setattr__(self, "value_bits", int(self.value_bits))
        self._check_flag("fused")
        self._check_flag("overlap")
        self._check_flag("diagnostics")
        check_choice("update", self.update, get_args(Update))
        check_choice("exchange", self.exchange, get_args(Exchange))
        check_choice("transform", self.transform, get_args(Transform))
        if self.preset is not None:
            check_choice("preset", self.preset, tuple(self.presets))
        if self.beta == 1 and self.alpha == 0:
            raise ValueError("With beta=1 and alpha=0 the momentum grows for ever. Lower beta or raise alpha.")
