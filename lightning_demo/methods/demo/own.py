"""DeMo on the steps that the script's own optimizer takes. tests/helpers/reference_own.py is its plain twin.

The optimizer writes each step into the weights. That is read off and undone, so the weights stay those that all workers
have agreed on.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.inputs import Conditioning, GradInput
from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo.dispatch import choose_ops
from lightning_demo.methods.demo.divisors import Divisor
from lightning_demo.methods.demo.inputs import DeMoHolder
from lightning_demo.methods.demo.masters import MASTER, MasterWeights
from lightning_demo.methods.demo.parameter_ops import FirstMoment, ParameterOps, SecondMoment, Squaring, Undoing
from lightning_demo.methods.demo.plan import Plan, weights_in_model
from lightning_demo.methods.demo.stand_in import StandIn
from lightning_demo.methods.demo.statistics import sketch_gradients
from lightning_demo.methods.demo.step_counts import StepCounts
from lightning_demo.sync.own import OwnOptimizer
from lightning_demo.sync.params import Entry, Param, ParamSet, State

# A step that grows with its gradient has no bound, and the largest elements go out at once. A lead on those would make
# SGD diverge at the highest rates that DDP bears. The limit is in units of the RMS of the buffer's tile.
_LEAD_LIMIT_IF_LINEAR = 2.0


class OwnSteps(OwnOptimizer):
    """The engine's ``Inputs`` under ``update="own"``."""

    _engine: DeMoHolder

    def __init__(self, engine: DeMoHolder, stand_in: StandIn) -> None:
        super().__init__(engine)
        self.masters, self._stand_in = MasterWeights(engine.rule.options.fused), stand_in
        self.copies_differ = False  # the optimizer's copies of the weights, between workers
        self._before: dict[Param, Tensor] = {}  # the weights, during the optimizer's step
        self._moves_before_closure: bool | None = None
        self._steps_taken: dict[int, Tensor] = {}
        self._with_gradient: set[int] = set()
        self._sketch: Tensor | None = None
        self._their_steps = StepCounts()
        self.was_finite: Tensor | bool = True  # this step's gradient, if only the device knows

    def take(self, plan: Plan, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        engine, rule, inputs = self._engine, self._engine.rule, {}
        for param, entry in zip(plan.params.trainable, entries, strict=True):
            if param.index not in self._steps_taken:
                continue
            entry["step"] += 1
            traits = self.traits[param.group_index]
            how = Conditioning(scale=gain, lead=rule.lead(traits.memory))
            if traits.is_linear:
                how = how._replace(scale=rule.options.gain or 1.0, lead_limit=_LEAD_LIMIT_IF_LINEAR)
            elif traits.is_adam:
                beta1, beta2 = map(float, engine.groups[param.group_index]["betas"])
                scale = adam.gain_for(gain, beta2, self._their_steps.latest[param.index], engine.steps + 1)
                how = Conditioning(scale=scale, lead=rule.lead(beta1 / (1 - beta1)))
            inputs[param.index] = GradInput(self._steps_taken[param.index], how)
        return inputs

    def sketch(self, plan: Plan) -> Tensor | None:
        return self._sketch

    def second_moments(self, plan: Plan) -> dict[Param, SecondMoment | None]:
        divisors = {param: self._divisor(param) for param in plan.params.trainable}
        self._their_steps.wait()
        counts = self._their_steps.latest
        return {p: each.moment(counts.get(p.index, 0)) for p, each in divisors.items() if each is not None}

    def first_moments(self, params: Iterable[Param], gain: float) -> dict[Param, FirstMoment | None]:
        moments: dict[Param, FirstMoment | None] = {}
        for param in params:
            if self.traits[param.group_index].is_adam:
                divisor, count = self._divisor(param), self._their_steps.latest.get(param.index, 0)
                values, betas = divisor.adams_first_moment() if divisor else None, param.group["betas"]
                moments[param] = adam.first_moment(values, betas, count, gain, self._engine.steps + 1)
        return moments

    def rates(self, group_index: int) -> tuple[float, float]:
        group, traits = self._engine.groups[group_index], self.traits[group_index]
        lr = 1.0 if group.get("lr") is None else float(group["lr"])
        decay = traits.decay and traits.decay * lr * float(group["weight_decay"] or 0)
        # A decay that the optimizer loses in rounding must not act on the master weights either.
        is_lost = traits.rounds and decay < traits.resolution / 2
        return lr, 0.0 if is_lost else decay

    def weights_of(self, param: Param) -> Tensor:
        return self.masters.of(param) if self._engine.topology.workers > 1 else weights_in_model(param)

    def install(self, state: State) -> None:
        """Take the master weights out of a loaded state. The model may be loaded before or after it."""
        for param in ParamSet(self._engine.groups).all:
            master = state.get(param.tensor, {}).pop(MASTER, None)
            if master is not None and self.weights_of(param) is self.masters.by_param.get(param.tensor):
                self.masters.by_param[param.tensor].copy_(master)
        self.copies_differ = self._engine.topology.workers > 1

    @contextmanager
    def updating_outside_a_step(self) -> Iterator[None]:
        with torch.no_grad(), self.moving_weight_copies():
            self.masters.read_model()
            yield
            self.masters.write_model()

    @override
    def _before_step(self) -> None:
        """The copy waits until after the closure, in which the script may write, unless the optimizer writes first."""
        if self._moves_before_closure:
            self._stand_in.end(self._engine.groups)
        self._before = {} if self._moves_before_closure is False else self._copy_of_weights()

    @override
    def _before_closure(self) -> None:
        if self._moves_before_closure is None:
            self._moves_before_closure = not all(torch.equal(p.weights, old) for p, old in self._before.items())
        if not self._moves_before_closure:
            self._before = {}

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        """All that depends on the gradients is read here, as an optimizer may change or free them."""
        self._stand_in.end(self._engine.groups)
        if not (self._moves_before_closure and self._before):
            self._before = {}  # before the new copy is made
            self._before, self._moves_before_closure = self._copy_of_weights(), bool(self._moves_before_closure)
        ops, finite = self._ops_for(self._before), self._are_finite(params, overflowed)
        # Only the host can hide gradients from the optimizer. A GPU gives it zeros instead, and the step is not sent.
        are_zeroed = not overflowed and ops.zero_unless([param.tensor.grad for param in self._before], finite)
        self.was_finite = finite if are_zeroed else bool(finite)
        may_step = are_zeroed or bool(self.was_finite)
        stepped = [param for param in self._before if may_step and param.tensor.grad is not None]
        self._with_gradient = {param.index for param in stepped}
        self._sketch = sketch_gradients(list(self._before), self._engine.steps) if stepped else None
        ops.take_in_squares([self._squaring(param) for param in self._before])
        return may_step

    @override
    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        before, self._before, self.copies_differ = self._before, {}, True
        with self.moving_weight_copies():
            try:
                self._steps_taken = self._undo_steps(before)
                self.masters.read_model()
                yield
            finally:
                self._steps_taken = {}
                self.masters.write_model()

    def _copy_of_weights(self) -> dict[Param, Tensor]:
        params = ParamSet(self._engine.groups, keep_empty=False).trainable
        return dict(zip(params, self._ops_for(params).copies(), strict=True))

    def _undo_steps(self, before: dict[Param, Tensor]) -> dict[int, Tensor]:
        """Returns the steps without their weight decay, in the memory of ``before``, which is emptied."""
        self._their_steps.follow(self._adams_counts(), self._with_gradient)
        decays = [self.rates(number)[1] for number in range(len(self._engine.groups))]

        def undoing(param: Param) -> Undoing | None:
            if param.index not in self._with_gradient:
                return None
            divisor = self._divisor(param)
            rescaling = divisor.rescaling(self._their_steps.latest.get(param.index, 0)) if divisor else None
            return Undoing(decays[param.group_index], self.traits[param.group_index].rounds, rescaling)

        self._ops_for(before).undo_steps(list(before.values()), list(map(undoing, before)))
        steps = {param.index: step for param, step in before.items() if param.index in self._with_gradient}
        before.clear()
        return steps

    def _adams_counts(self) -> dict[int, Tensor | int]:
        state, traits, params = self._engine.optimizer.state, self.traits, ParamSet(self._engine.groups).all
        return {p.index: state.get(p.tensor, {}).get("step", 0) for p in params if traits[p.group_index].is_adam}

    def _squaring(self, param: Param) -> Squaring | None:
        divisor = self._divisor(param) if param.index in self._with_gradient else None
        moment = divisor and divisor.count_gradient()
        return Squaring(param, moment, divisor.beta) if divisor and moment else None

    def _ops_for(self, params: Iterable[Param]) -> ParameterOps:
        return choose_ops([param.weights for param in params], self._engine.rule.options.fused)

    def _divisor(self, param: Param) -> Divisor | None:
        engine, traits = self._engine, self.traits[param.group_index]
        if traits.is_linear or not param.weights.numel():
            return None
        theirs = engine.optimizer.state.get(param.tensor, {})
        return Divisor(param, engine.groups[param.group_index], traits, engine.state[param.tensor], theirs)
