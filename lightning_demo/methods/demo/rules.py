"""What an optimizer's parameter groups mean for a DeMo step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt
from typing import Any

from lightning_demo.compression.inputs import Conditioning
from lightning_demo.compression.layout import Compression, Phi
from lightning_demo.compression.tiling import Tiling
from lightning_demo.methods.demo.hidden import hidden_among
from lightning_demo.ops import muon
from lightning_demo.options import DeMoOptions, Transform, Update
from lightning_demo.sync.params import Group, Param
from lightning_demo.sync.rule import Rule, Source
from lightning_demo.sync.two_hops import takes_two_hops

TOPKS = (64, 256, 1024)  # by level, unless the user gives a topk
SENDS_STEPS = frozenset(["adam", "local_muon", "own"])  # these updates; the others send gradients
# A vector sends this many times a matrix's share of its elements. Vectors are few, and their steps are seldom noise.
_VECTOR_DENSITY, _VECTOR_DENSITY_OF_GRADIENTS = 16, 8
_LAG = 9 / 7  # fitted to the steps that an element waits: 9 if one in 64 is sent, and 4 if one in 16 is
_MOST_MUON_GAIN = 2.0
# Under "local_muon": the decay of the buffer, the momentum, and a tile's RMS in place of Adam's and of Muon's.
_LOCAL_MUON_BETA, _SHORT_MOMENTUM, _RMS_FOR_ADAM, _RMS_FOR_MUON = 0.98, 0.6, 1.0, 0.54


@dataclass(frozen=True)
class DeMoRule(Rule):
    options: DeMoOptions
    level: int = 0  # of the topk that the run has been found to need
    # Under "local_muon", by index. A resumed run keeps its choice, as hidden matrices have no second moment.
    saved_hidden: Mapping[int, bool] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.options.exchange == "two_hops" and not self._can_be_summed:
            raise ValueError(
                "exchange='two_hops' keeps part of the workers' sum for a later step, which is not possible with"
                f" update={self.update!r} and transform={self.transform!r}. Remove exchange, or use the default update"
                " and transform."
            )

    @classmethod
    def following(cls, source: Source, options: DeMoOptions) -> "DeMoRule":
        is_adam = source.is_matched and source.family == "adam"
        is_own = options.update == "own" or (options.update == "auto" and not is_adam)
        return cls(options, source.family or source.family_of_groups, source.coupled_decay, is_own)

    @property
    def update(self) -> Update:
        if self.is_own:
            return "own"
        return "adam" if self.options.update == "auto" else self.options.update

    @property
    def sends_steps(self) -> bool:
        """Whether the momentum holds whole steps, learning rate included, rather than gradients."""
        return self.update in SENDS_STEPS

    @property
    def _can_be_summed(self) -> bool:
        return self.sends_steps and self.transform != "random"

    def takes_two_hops(self, workers: int) -> bool:
        return self._can_be_summed and takes_two_hops(self.options.exchange, workers)

    @property
    def chooses_topk(self) -> bool:
        return self.options.topk is None and self.sends_steps

    @property
    def topk(self) -> int:
        return self.options.topk or min(TOPKS[self.level], self.options.chunk**2)

    def lead(self, memory: float) -> float:
        """For an optimizer whose momentum is going to add ``memory`` times its step. It is 0 if everything is sent."""
        return min(memory, _LAG * (self.options.chunk / sqrt(self.topk) - 1))

    @property
    def transform(self) -> Transform:
        if self.options.transform != "auto":
            return self.options.transform
        return "identity" if self.sends_steps else "dct"

    @property
    def beta(self) -> float:
        if self.options.beta is not None:
            return self.options.beta
        return _LOCAL_MUON_BETA if self.update == "local_muon" else 1.0 if self.sends_steps else 0.95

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
        options, phis = self.options, dict[str, Phi](sign="sign", muon="muon")
        return Compression(
            *(options.chunk, self.topk, self._vector_topk / options.chunk, options.value_bits, self.transform),
            beta=self.beta,
            alpha=self.alpha,
            phi=phis.get(self.update, "identity"),
            normalizes=self.update in ("adam", "local_muon"),
            has_l2=self.coupled_decay and not self.is_own,
            fused=options.fused,
        )

    @property
    def _vector_topk(self) -> int:
        """Coefficients sent for each ``chunk`` elements of a vector. The paper sends ``topk``."""
        chunk = self.options.chunk
        density = _VECTOR_DENSITY if self.sends_steps else _VECTOR_DENSITY_OF_GRADIENTS
        wanted = self.topk if self.options.preset == "paper" else round(density * self.topk / chunk)
        return min(max(wanted, 1), chunk)

    def settings(self) -> dict[str, Any]:
        resolved = {"update": self.update, "beta": self.beta, "alpha": self.alpha, "transform": self.transform}
        return vars(self.options) | resolved | {"topk": self.topk}

    def conditioning(self, group: Group) -> Conditioning:
        """Before the gain."""
        how = Conditioning(maximize=bool(group.get("maximize", False)), l2=self.decays(group)[1])
        if self.family == "adam":
            beta1, beta2 = map(float, group["betas"][:2])
            how = how._replace(beta1=beta1, beta2=beta2, eps=float(group.get("eps", how.eps)))
        if not self.sends_steps:
            return how
        return how._replace(scale=float(group["lr"]), lead=self.lead(how.beta1 / (1 - how.beta1)))

    def orthogonalized(self, params: Sequence[Param]) -> set[int]:
        """Of all the optimizer's parameters. Whoever uses Muon has already chosen them."""
        if self.update != "local_muon":
            return set()
        if self.family == "muon":
            return {param.index for param in params}
        hidden = hidden_among(params)
        return {param.index for param in params if self.saved_hidden.get(param.index, param.index in hidden)}

    def conditioning_to_orthogonalize(self, param: Param, usual: Conditioning) -> Conditioning:
        rms = _RMS_FOR_ADAM
        if self.family == "muon":
            # Muon's steps point the same way for longer than ours, and so add up to more.
            (rows, cols), momentum = param.tensor.shape, min(float(param.group["momentum"]), 0.99)
            theirs = muon.scale_of(param.group, rows, cols) / sqrt(max(rows, cols))
            rms = _RMS_FOR_MUON * theirs * sqrt((1 + momentum) / (1 - momentum))
        return usual._replace(beta1=_SHORT_MOMENTUM, scale=rms * usual.scale, lead=0.0)

    def rates(self, group: Group) -> tuple[float, float]:
        """The (step size, decay) of ``X <- (1 - decay) X - step size * update``."""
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
