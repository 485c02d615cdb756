"""What an optimizer's parameter groups mean for a DeMo step."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import Any

from lightning_demo.compression.compressor import Conditioning
from lightning_demo.compression.layout import Compression, Phi
from lightning_demo.compression.tiling import Tiling
from lightning_demo.methods.demo.hidden import are_hidden
from lightning_demo.ops import muon
from lightning_demo.options import DeMoOptions, Transform, Update
from lightning_demo.sync.params import Group, Param
from lightning_demo.sync.rule import Family, Rule, Source
from lightning_demo.sync.two_hops import takes_two_hops

_UPDATES: dict[Family, Update] = {"sgd": "identity", "sign": "sign", "muon": "muon"}
# What waits in the momentum goes stale, so it decays. Adam's steps are this much longer to make up for that.
_BETAS, _LENGTHENING = {"adam": 0.993, "local_muon": 0.98, "own": 1.0}, 0.08
# Under "own" it cannot decay. A coefficient is sent this much too far, so that the weights do not always lag.
# The pairs are without and with overlap.
_OVERSHOOT, _OVERSHOOT_FOR_SGD = (0.5, 0.0), (0.8, 0.2)
_MOST_MUON_GAIN = 2.0
# Under "local_muon": the momentum, and a tile's RMS in place of Adam's and, with no momentum, of Muon's RMS of 1.
_SHORT_MOMENTUM, _RMS_FOR_ADAM, _RMS_FOR_MUON = 0.6, 0.92, 0.5


@dataclass(frozen=True)
class DeMoRule(Rule):
    options: DeMoOptions
    clamps: bool = False  # as "adam" did in checkpoint format 1

    def __post_init__(self) -> None:
        if self.options.exchange == "two_hops" and not (self._can_be_summed or self.clamps):
            raise ValueError(
                "exchange='two_hops' keeps part of the workers' sum for a later step, which is not possible with"
                f" update={self.update!r} and transform={self.transform!r}. Remove exchange, or use the default update"
                " and transform."
            )

    @classmethod
    def following(cls, source: Source, options: DeMoOptions) -> "DeMoRule":
        sets_momentum = options.beta is not None or options.alpha is not None
        if options.update == "auto":
            # Under overlap a worker must see its own latest steps, which only "own" gives it.
            has_rule = source.is_matched and source.family in ("adam", "muon") and not options.overlap
            is_own = not (has_rule or (source.family is not None and sets_momentum))
        else:
            is_own = options.update == "own"
        if is_own and sets_momentum:
            warnings.warn(
                f"The beta and alpha options have no effect, because {source.name} takes its own steps and keeps its"
                " own momentum. Remove them, or name one of DeMo's rules with the `update` option.",
                stacklevel=2,
            )
        return cls(options, source.family or source.family_of_groups, source.coupled_decay, is_own)

    @property
    def update(self) -> Update:
        if self.is_own:
            return "own"
        if self.options.update != "auto":
            return self.options.update
        sets_momentum = self.options.beta is not None or self.options.alpha is not None
        return "local_muon" if self.family == "muon" and not sets_momentum else _UPDATES.get(self.family, "adam")

    @property
    def sends_steps(self) -> bool:
        """Whether the momentum holds whole steps, learning rate included, rather than gradients."""
        return self.update in ("adam", "local_muon", "own") and not self.clamps

    @property
    def _can_be_summed(self) -> bool:
        return self.sends_steps and self.transform != "random"

    def takes_two_hops(self, workers: int) -> bool:
        return self._can_be_summed and takes_two_hops(self.options.exchange, workers)

    @property
    def is_lossy(self) -> bool:
        """Whether part of a step has to wait for a later packet."""
        return self.options.topk < self.options.chunk**2 or self.options.value_bits == 1

    @property
    def transform(self) -> Transform:
        if self.options.transform != "auto":
            return self.options.transform
        return "identity" if self.sends_steps else "dct"

    @property
    def overshoot(self) -> float:
        """The factor on what is sent. It is 1 if everything is."""
        most = (_OVERSHOOT_FOR_SGD if self.family == "sgd" else _OVERSHOOT)[self.options.overlap]
        return 1 + most * self._unsent_share if self.is_own else 1.0

    @property
    def _unsent_share(self) -> float:
        return 1 - self.options.topk / self.options.chunk**2

    @property
    def beta(self) -> float:
        if self.options.beta is not None and not self.is_own:
            return self.options.beta
        return _BETAS[self.update] if self.sends_steps else 0.95

    @property
    def alpha(self) -> float:
        if self.options.alpha is not None and not self.is_own:
            return self.options.alpha
        if self.update == "muon":
            return 0.5
        # Lion's small learning rates count on a direction that lasts for many steps.
        return 0.2 if (self.family, self.update) == ("sign", "sign") else 1.0

    @cached_property
    def compression(self) -> Compression:
        options, phis = self.options, dict[str, Phi](sign="sign", muon="muon")
        return Compression(
            *(options.chunk, options.topk, options.vector_topk / options.chunk, options.value_bits, self.transform),
            beta=self.beta,
            alpha=self.alpha * self.overshoot,
            phi="clamp" if self.clamps else phis.get(self.update, "identity"),
            normalizes=self.update in ("adam", "local_muon"),
            moment="moment" if self.update == "local_muon" else "second_moment",
            has_l2=self.coupled_decay and not self.is_own,
            fused=options.fused,
        )

    def settings(self) -> dict[str, Any]:
        resolved = {"update": self.update, "beta": self.beta, "alpha": self.alpha, "transform": self.transform}
        return vars(self.options) | resolved

    def conditioning(self, group: Group, gain: float = 1.0) -> Conditioning:
        is_adam, lengthening = self.family == "adam", 1 + _LENGTHENING * self._unsent_share * (self.beta < 1)
        return Conditioning(
            maximize=bool(group.get("maximize", False)),
            l2=self.decays(group)[1],
            beta2=float(group["betas"][1]) if is_adam else 0.99,
            eps=float(group.get("eps", 1e-8)) if is_adam else 1e-8,
            scale=float(group["lr"]) * gain * lengthening if self.sends_steps else 1.0,
        )

    def orthogonalized(self, params: Sequence[Param]) -> set[int]:
        """Of all the optimizer's parameters. Whoever uses Muon has already chosen them."""
        if self.update != "local_muon":
            return set()
        hidden = are_hidden([param.tensor.shape for param in params])
        return {
            param.index for param, is_hidden in zip(params, hidden, strict=True) if is_hidden or self.family == "muon"
        }

    def conditioning_to_orthogonalize(self, param: Param, usual: Conditioning) -> Conditioning:
        rms = _RMS_FOR_ADAM
        if self.family == "muon":
            # Muon's steps point the same way for longer than ours, and so add up to more.
            (rows, cols), momentum = param.tensor.shape, min(float(param.group["momentum"]), 0.99)
            theirs = muon.scale_of(param.group, rows, cols) / sqrt(max(rows, cols))
            rms = _RMS_FOR_MUON * theirs * sqrt((1 + momentum) / (1 - momentum))
        return usual._replace(beta2=_SHORT_MOMENTUM, scale=rms * usual.scale, corrects_bias=False)

    def rates(self, group: Group) -> tuple[float, float]:
        """The (step size, decay) of ``X <- (1 - decay) X - step size * update``, before any overshoot."""
        lr, gain = float(group["lr"]), 1.0
        if self.family == "sgd" and self.update == "identity":
            # Under a steady gradient G, SGD moves by lr G / (1 - momentum) and our M settles at G / gain.
            momentum = float(group.get("momentum", 0))
            if momentum >= 1:
                raise ValueError(f"DeMo needs SGD's momentum to be below 1, got {momentum}.")
            if momentum:
                lr *= (1 - group.get("dampening", 0)) / (1 - momentum)
            gain = 1 - self.beta * (1 - self.alpha)
        return lr * gain, lr * self.decays(group)[0]

    def muon_scale(self, group: Group, tiling: Tiling) -> float:
        """The factor on an orthogonalised matrix that keeps the meaning of the user's learning rate."""
        rows, cols = tiling.rows, tiling.cols
        if tiling.is_vector:  # which is not orthogonalised
            return 1.0
        if self.family != "muon":
            # An RMS of 1, like the sign's. The paper does not scale.
            return 1.0 if self.options.preset == "paper" else sqrt(max(rows, cols))
        # Muon's steps add up over its momentum's memory, and ours is shorter: longer steps make up for some of it.
        theirs, ours = 1 - float(group.get("momentum", 0.95)), 1 - self.beta * (1 - self.alpha)
        return min(sqrt(ours / theirs), _MOST_MUON_GAIN) * muon.scale_of(group, rows, cols)
