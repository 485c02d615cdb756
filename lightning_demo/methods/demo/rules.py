"""What an optimizer's parameter groups mean for a DeMo step."""

from dataclasses import dataclass
from functools import cached_property
from math import erf, sqrt
from typing import Any

from lightning_demo.compression.compressor import Conditioning
from lightning_demo.compression.layout import Compression
from lightning_demo.compression.tiling import Tiling
from lightning_demo.ops import muon
from lightning_demo.options import DeMoOptions, Update
from lightning_demo.sync.params import Group
from lightning_demo.sync.rule import Family, Rule, Source

_UPDATES: dict[Family, Update] = {"sgd": "identity", "sign": "sign", "muon": "muon"}
# A unit normal z has E[z clamp(z, -1, 1)] = erf(1 / sqrt(2)). This gives back the length of Adam's step.
_CLAMP_GAIN = 1 / erf(sqrt(0.5))
_MOST_MUON_GAIN = 2.0


@dataclass(frozen=True)
class DeMoRule(Rule):
    options: DeMoOptions

    @classmethod
    def following(cls, source: Source, options: DeMoOptions) -> "DeMoRule":
        if source.family is None and options.update == "auto":
            raise TypeError(
                f"DeMo replaces the optimizer's step, and does not know which update rule matches {source.name}. Pick"
                " one with the `update` option: 'adam', 'sign', 'identity' (SGD) or 'muon', as in"
                " DeMoStrategy(update='adam') or `update: adam` under demo_config. The Adam family, SGD, Lion and Muon"
                " need no option."
            )
        return cls(options, source.family or "other", source.coupled_decay)

    @property
    def update(self) -> Update:
        return _UPDATES.get(self.family, "adam") if self.options.update == "auto" else self.options.update

    @property
    def beta(self) -> float:
        if self.options.beta is not None:
            return self.options.beta
        return 0.99 if self.update == "adam" else 0.95

    @property
    def alpha(self) -> float:
        if self.options.alpha is not None:
            return self.options.alpha
        if self.update == "muon":
            return 0.5
        # Lion's small learning rates count on a direction that lasts for many steps.
        return 0.2 if (self.family, self.update) == ("sign", "sign") else 1.0

    @cached_property
    def compression(self) -> Compression:
        options = self.options
        return Compression(
            *(options.chunk, options.topk, options.vector_topk / options.chunk, options.value_bits, options.transform),
            *(self.beta, self.alpha, self.update, self.coupled_decay, options.fused),
        )

    def settings(self) -> dict[str, Any]:
        return {**vars(self.options), "update": self.update, "beta": self.beta, "alpha": self.alpha}

    def conditioning(self, group: Group) -> Conditioning:
        is_adam = self.family == "adam"
        return Conditioning(
            maximize=bool(group.get("maximize", False)),
            l2=self.decays(group)[1],
            beta2=float(group["betas"][1]) if is_adam else 0.99,
            eps=float(group.get("eps", 1e-8)) if is_adam else 1e-8,
        )

    def rates(self, group: Group) -> tuple[float, float]:
        """The (step size, decay) of ``X <- (1 - decay) X - step size * update``."""
        lr, gain = float(group["lr"]), _CLAMP_GAIN if self.update == "adam" else 1.0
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
