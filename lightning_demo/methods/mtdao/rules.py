"""What the options and an optimizer's parameter groups mean for a local step, and when what is averaged."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import log, prod, sqrt
from typing import Any

import torch

from lightning_demo.compression.layout import Compression
from lightning_demo.ops import muon
from lightning_demo.options.mtdao import CHUNK, FIXED_PERIOD, Base, MTDAOOptions, Period
from lightning_demo.sync.params import Group, Param
from lightning_demo.sync.rule import Family, Rule, Source
from lightning_demo.sync.wires import CompressedWire, DenseWire, Wire

# What is averaged goes by these names, and by "momentum_0", "momentum_1" and so on.
WEIGHTS, SECOND_MOMENT = "weights", "second_moment"
TYPICAL_PERIOD = 8  # which estimates assume for a measured one
MOMENT_PERIODS = 8  # measured periods of the weights, in one of the moments

_BETA, _OMEGA, _WARMUP, _GAIN = 0.999, 0.9, 0.1, 2.0
_SMALL_STEP = 0.015  # over the square root of a weight's fan-in
_MEMORY_AT_UNIT_GAIN = 25  # in steps
_NESTEROV_LR = 0.7
_BASES: dict[Family, Base] = {"adam": "adam", "sgd": "sgdm", "muon": "muon"}


@dataclass(frozen=True)
class MTDAORule(Rule):
    options: MTDAOOptions
    follows_adam: bool = False  # the momentum is Adam's, with each group's own ``betas[0]``

    @classmethod
    def following(cls, source: Source, options: MTDAOOptions) -> "MTDAORule":
        tuning = [name for name in ("betas", "omegas", "beta2", "momentum_warmup") if vars(options)[name] is not None]
        family = source.family or source.family_of_groups
        has_rule = source.is_matched or (bool(tuning) and family in _BASES)
        is_own = options.base == "own" or (options.base == "auto" and not has_rule)
        if is_own and tuning:
            raise ValueError(
                f"The {tuning[0]} option belongs to MT-DAO's update rules, but {source.name} takes its own steps."
                " Remove the option, or name a rule with the `base` option: 'adam', 'adopt', 'sgdm' or 'muon'."
            )
        return cls(options, family, source.coupled_decay or family == "sgd", is_own)

    @cached_property
    def base(self) -> Base:
        if self.is_own:
            return "own"
        return _BASES.get(self.family, "adam") if self.options.base == "auto" else self.options.base

    @cached_property
    def has_second_moment(self) -> bool:
        return self.base in ("adam", "adopt")

    @cached_property
    def follows_sgd(self) -> bool:
        """Whether the local step is ``torch.optim.SGD``'s, with each group's own momentum."""
        return (self.family, self.base, self.options.betas, self.options.omegas) == ("sgd", "sgdm", None, None)

    @cached_property
    def on_shared_gradients(self) -> "MTDAORule":
        """Workers that step on their mean gradient do not drift, so Adam keeps its momentum and steps as under DDP."""
        options = self.options
        is_tuned = any(each is not None for each in (options.betas, options.omegas, options.momentum_warmup))
        if is_tuned or (self.family, self.base) != ("adam", "adam"):
            return self
        return replace(self, options=replace(options, omegas=(1.0,), momentum_warmup=0.0), follows_adam=True)

    @cached_property
    def betas(self) -> tuple[float, ...]:
        return () if self.is_own else (_BETA,) if self.options.betas is None else self.options.betas

    @cached_property
    def omegas(self) -> tuple[float, ...]:
        return (_OMEGA,) if self.options.omegas is None else self.options.omegas

    @cached_property
    def measures_period(self) -> bool:
        """An outer step is tuned for one period, and so fixes it, as the options that speak of the weights' do."""
        options = self.options
        return not (options.sync_every or options.weights_every or options.period_warmup or self.has_outer_step)

    @cached_property
    def measures_gain(self) -> bool:
        return self.measures_period and self.options.gain is None and self.base != "sgdm"

    @cached_property
    def has_outer_step(self) -> bool:
        return self.options.outer != "average" or self.outer_lr != 1

    @cached_property
    def gain(self) -> float:
        """Unless it is measured."""
        keeps_its_length = self.base == "sgdm" or (self.family, self.base) == ("muon", "muon")
        return self.options.gain or (1.0 if keeps_its_length else _GAIN)

    @cached_property
    def gain_warms_up(self) -> bool:
        is_open = self.options.gain is None and not self.measures_gain
        return is_open and self.has_second_moment and self.momentum_warmup > 0

    @cached_property
    def momentum_warmup(self) -> float:
        return _WARMUP if self.options.momentum_warmup is None else self.options.momentum_warmup

    @cached_property
    def outer_lr(self) -> float:
        return self.options.outer_lr or (_NESTEROV_LR if self.options.outer == "nesterov" else 1.0)

    @cached_property
    def momenta(self) -> tuple[str, ...]:
        return tuple(f"momentum_{number}" for number in range(len(self.betas)))

    @cached_property
    def periods(self) -> dict[str, Period]:
        """Everything that can be averaged, in the order in which it is."""
        options = self.options
        usual = MOMENT_PERIODS * TYPICAL_PERIOD if self.measures_period else options.sync_every or FIXED_PERIOD
        default: Period = "never" if options.wire == "compressed" else usual
        given = options.momenta_every or (default,)
        periods = dict(zip(self.momenta, given * len(self.momenta), strict=False))
        if self.has_second_moment:
            periods[SECOND_MOMENT] = options.second_moment_every or default
        return {**periods, WEIGHTS: self.weights_every}

    @cached_property
    def measured(self) -> tuple[str, ...]:
        """The quantities whose periods are measured, and so only estimated in ``periods``."""
        options = self.options
        given = {**dict.fromkeys(self.momenta, options.momenta_every), SECOND_MOMENT: options.second_moment_every}
        names = (name for name, period in self.periods.items() if period != "never" and not given.get(name))
        return tuple(names) if self.measures_period else ()

    @property
    def weights_every(self) -> int:
        if self.measures_period:
            return TYPICAL_PERIOD
        return self.options.weights_every or self.options.sync_every or FIXED_PERIOD

    @cached_property
    def delay(self) -> int:
        """The steps between the start of an averaging and its effect. One is over before the next starts."""
        if not self.options.overlap:
            return 0
        return max(min(period for period in self.periods.values() if period != "never") // 4, 1)

    def due(self, step: int) -> tuple[str, ...]:
        """What is averaged after this step, counting from 1."""
        due = tuple(name for name, period in self.periods.items() if period != "never" and step % period == 0)
        warmup = self.options.period_warmup
        if step < warmup and WEIGHTS not in due:
            grown = max(self.weights_every * step // warmup, 1)
            if step % 2 ** (grown.bit_length() - 1) == 0:  # the largest power of two that it has reached
                return (*due, WEIGHTS)
        return due

    def settings(self) -> dict[str, Any]:
        """An option that is ``None`` has no effect, or is read from the groups."""
        is_ours = not (self.follows_sgd or self.is_own)
        periods = {**self.periods, **dict.fromkeys(self.measured, "measured")}
        gain = self.options.gain if self.is_own or self.gain_warms_up else self.gain
        return {
            **vars(self.options),
            "weights_every": periods[WEIGHTS],
            "momenta_every": [periods[name] for name in self.momenta],
            "second_moment_every": periods.get(SECOND_MOMENT),
            "base": self.base,
            "betas": list(self.betas) if is_ours else None,
            "omegas": list(self.omegas) if is_ours else None,
            "gain": "measured" if self.measures_gain else gain,
            "momentum_warmup": self.momentum_warmup if is_ours else None,
            "outer_lr": self.outer_lr,
            "outer_momentum": self.options.outer_momentum if self.options.outer == "nesterov" else None,
            "topk": self.options.topk if self.options.wire == "compressed" else None,
        }

    def moments(self, group: Group) -> tuple[str, ...]:
        """The running averages that a parameter of this group has."""
        if self.follows_sgd and not group.get("momentum"):
            return ()
        return (*self.momenta, SECOND_MOMENT) if self.has_second_moment else self.momenta

    def quantities(self, group: Group) -> tuple[str, ...]:
        return (*self.moments(group), WEIGHTS)

    def wire(self, name: str, param: Param) -> Wire:
        wire = self.options.wire
        if wire == "compressed" and name == WEIGHTS:
            return self._compressed_wire
        if wire == "fp32":
            return DenseWire(torch.float32)
        return DenseWire(torch.bfloat16) if wire == "bf16" or self.measures_period else self.exact_wire(param)

    @staticmethod
    def exact_wire(param: Param) -> Wire:
        dtype = param.tensor.dtype
        return DenseWire(torch.bfloat16 if dtype == torch.float16 else dtype)  # a second moment needs the range

    @cached_property
    def _compressed_wire(self) -> CompressedWire:
        topk = self.options.topk  # a vector sends eight times a matrix's share, as in DeMo
        return CompressedWire(
            Compression(CHUNK, topk, vector_density=min(8 * topk / CHUNK**2, 1)), self.options.exchange
        )

    def decay(self, name: str, group: Group, number: int) -> float:
        """The share of a moment that outlives a parameter's ``number``-th gradient.

        Adam's bias correction is part of it, so that the state means the same whatever the decays were.
        """
        if self.follows_sgd:
            return float(group["momentum"]) if number > 1 else 0.0
        is_second = name == SECOND_MOMENT
        beta = self.beta2(group) if is_second else self.betas[self.momenta.index(name)]
        if self.follows_adam and not is_second:
            beta = float(group["betas"][0])
        if self.base == "adopt":  # its first gradient only sets the second moment
            if number == 1:
                return 0.0 if is_second else 1.0
            number -= 1
        if self.momentum_warmup and not is_second:
            return min(beta, max(1 - 1 / (self.momentum_warmup * number), 0.0))
        return 1 - (1 - beta) / (1 - beta**number) if self.base == "adam" else beta

    def survival(self, name: str, group: Group, since: int, count: int) -> float:
        """The share of a moment after ``since`` gradients that is left after ``count``."""
        return prod(self.decay(name, group, number) for number in range(since + 1, count + 1))

    def memory(self, step: int) -> float:
        """The steps that the slowest of our own momenta remembers by now."""
        if self.follows_sgd or not self.betas:
            return 0.0
        return min(1 / (1 - max(self.betas)), self.momentum_warmup * step or step)

    def longest_half_life(self, group: Group) -> float:
        """Of the first momenta, once they have warmed up."""
        betas = [group.get("momentum", 0)] if self.follows_sgd else self.betas
        return half_life(float(max(betas, default=0)))

    def beta2(self, group: Group) -> float:
        if self.options.beta2 is not None:
            return self.options.beta2
        return float(group["betas"][1]) if self.family == "adam" else 0.999

    def eps(self, group: Group) -> float:
        if self.base == "adopt":
            return 1e-6
        return float(group.get("eps", 1e-8)) if self.family == "adam" else 1e-8

    def rates(self, param: Param, number: int, measured_gain: float) -> tuple[float, float, float]:
        """The (step size, decay, l2) of ``X <- (1 - decay) X - step size * update(G + l2 X)``."""
        group = param.group
        lr, (decay, l2) = float(group["lr"]), self.decays(group)
        step_size = lr * (measured_gain if self.measures_gain else self.gain)
        if self.gain_warms_up:
            # While the momentum is short, it averages little noise away. Only a small step can then take the full gain.
            by_memory = lr * sqrt(max(self.momentum_warmup * number, 1) / _MEMORY_AT_UNIT_GAIN)
            step_size = min(step_size, max(by_memory, _SMALL_STEP / sqrt(param.fan_in)))
        if (self.family, self.base) == ("sgd", "sgdm") and not self.follows_sgd and group.get("momentum"):
            momentum = float(group["momentum"])
            # SGD's buffer is a sum and ours are averages: keep the length of its step under a steady gradient.
            if momentum >= 1:
                raise ValueError(f"With betas or omegas, MT-DAO needs SGD's momentum to be below 1, got {momentum}.")
            step_size *= (1 - group.get("dampening", 0)) / (1 - momentum)
        return step_size, lr * decay, l2

    def muon_scale(self, group: Group, rows: int, cols: int) -> float:
        """The factor on an orthogonalised matrix that keeps the meaning of the user's learning rate."""
        return muon.scale_of(group, rows, cols) if self.family == "muon" else muon.ADAMW_RMS * sqrt(max(rows, cols))


def half_life(beta: float) -> float:
    """
    >>> round(half_life(0.999))
    693
    """
    if not 0 < beta < 1:
        return 0.0 if beta <= 0 else float("inf")
    return log(0.5) / log(beta)
