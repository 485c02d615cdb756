"""What DeMo compresses: gradients under one of its own rules, or the steps of the script's optimizer (``own.py``)."""

from collections.abc import Iterable
from typing import Protocol
from weakref import proxy

from torch import Tensor

from lightning_demo.compression.inputs import GradInput
from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo.parameter_ops import FirstMoment, SecondMoment
from lightning_demo.methods.demo.plan import Plan, weights_in_model
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.demo.statistics import sketch_gradients
from lightning_demo.sync.own import Holder
from lightning_demo.sync.params import Entry, Param


class DeMoHolder(Holder, Protocol):
    rule: DeMoRule


class Inputs(Protocol):
    def take(self, plan: Plan, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        """By the parameter's index. Each is counted in its entry."""

    def sketch(self, plan: Plan) -> Tensor | None:
        """Of this step's gradients."""

    def second_moments(self, plan: Plan) -> dict[Param, SecondMoment | None]:
        """Of the same parameters on every worker."""

    def first_moments(self, params: Iterable[Param], gain: float) -> dict[Param, FirstMoment | None]:
        """Of those that take Adam's steps. The ``params`` are those whose second moments have just been read."""

    def rates(self, group_index: int) -> tuple[float, float]:
        """The (step size, decay) of ``X <- (1 - decay) X - step size * update``."""

    def weights_of(self, param: Param) -> Tensor:
        """The tensor that the packets update."""


class Gradients:
    def __init__(self, engine: DeMoHolder) -> None:
        self._engine: DeMoHolder = proxy(engine)

    def take(self, plan: Plan, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        rule, inputs = self._engine.rule, {}
        of_groups = [rule.conditioning(group) for group in self._engine.groups]
        for param, entry in zip(plan.params.trainable, entries, strict=True):
            gradient = param.dense_gradient()
            if gradient is None:
                continue
            entry["step"] = count = int(entry["step"]) + 1
            how, moments = of_groups[param.group_index], None
            if rule.compression.normalizes:
                is_orthogonalized = param.index in plan.orthogonalized
                moments = adam.moments_of(param, entry, is_orthogonalized)
                how = how._replace(scale=how.scale * adam.gain_for(gain, how.beta2, count, self._engine.steps + 1))
                how = rule.conditioning_to_orthogonalize(param, how) if is_orthogonalized else how
            inputs[param.index] = GradInput(gradient, how, count, moments)
        return inputs

    def sketch(self, plan: Plan) -> Tensor | None:
        return sketch_gradients(plan.params.trainable, self._engine.steps)

    def second_moments(self, plan: Plan) -> dict[Param, SecondMoment | None]:
        engine = self._engine
        if not engine.rule.compression.normalizes:
            return {}
        moments: dict[Param, SecondMoment | None] = {}
        for param in plan.params.trainable:
            if param.weights.numel() and param.index not in plan.orthogonalized:
                entry = engine.state[param.tensor]
                beta2 = engine.rule.conditioning(engine.groups[param.group_index]).beta2
                bias = 1 - beta2 ** entry["step"] if adam.SECOND in entry else 0
                moments[param] = SecondMoment(entry[adam.SECOND], bias) if bias else None
        return moments

    def first_moments(self, params: Iterable[Param], gain: float) -> dict[Param, FirstMoment | None]:
        engine, moments = self._engine, {}
        for param in params:
            entry, how = engine.state[param.tensor], engine.rule.conditioning(param.group)
            betas = how.beta1, how.beta2
            moments[param] = adam.first_moment(entry.get(adam.FIRST), betas, entry["step"], gain, engine.steps + 1)
        return moments

    def rates(self, group_index: int) -> tuple[float, float]:
        return self._engine.rule.rates(self._engine.groups[group_index])

    def weights_of(self, param: Param) -> Tensor:
        return weights_in_model(param)
