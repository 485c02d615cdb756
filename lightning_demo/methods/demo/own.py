"""DeMo on the steps that the script's own optimizer takes. tests/helpers/reference_own.py is its plain twin.

The optimizer writes each step into the weights. That is read off and undone, so the weights stay those that all workers
have agreed on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.inputs import Conditioning, GradInput
from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo.divisors import Divisor
from lightning_demo.methods.demo.inputs import DeMoHolder
from lightning_demo.methods.demo.masters import MASTER, MasterWeights
from lightning_demo.methods.demo.plan import Plan, weights_in_model
from lightning_demo.methods.demo.stand_in import StandIn
from lightning_demo.methods.demo.statistics import sketch_gradients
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
        self.masters, self._stand_in = MasterWeights(), stand_in
        self.copies_differ = False  # the optimizer's copies of the weights, between workers
        self._before: dict[Param, Tensor] = {}  # the weights, during the optimizer's step
        self._moves_before_closure: bool | None = None
        self._steps_taken: dict[int, Tensor] = {}
        self._with_gradient: set[int] = set()
        self._sketch: Tensor | None = None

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
                count = int(engine.optimizer.state[param.tensor].get("step", 0))
                scale = adam.gain_for(gain, beta2, count, engine.steps + 1)
                how = Conditioning(scale=scale, lead=rule.lead(beta1 / (1 - beta1)))
            inputs[param.index] = GradInput(self._steps_taken[param.index], how)
        return inputs

    def sketch(self, plan: Plan) -> Tensor | None:
        return self._sketch

    def second_moment_marginals(self, plan: Plan) -> dict[Param, Tensor | None]:
        divisors = {param: self._divisor(param) for param in plan.params.trainable}
        return {param: divisor.marginals() for param, divisor in divisors.items() if divisor is not None}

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
        is_finite = super()._check_gradients(params, overflowed)
        stepped = [param for param in self._before if is_finite and param.tensor.grad is not None]
        self._with_gradient = {param.index for param in stepped}
        self._sketch = sketch_gradients(list(self._before), self._engine.steps) if stepped else None
        for divisor in filter(None, map(self._divisor, stepped)):
            divisor.take_in_gradient()
        return is_finite

    @override
    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        before, self._before, self.copies_differ = self._before, {}, True
        with self.moving_weight_copies():
            try:
                while before:
                    param, weights = before.popitem()
                    if param.index in self._with_gradient:
                        self._steps_taken[param.index] = self._undo_step_(param, weights)
                    else:
                        param.weights.copy_(weights)
                self.masters.read_model()
                yield
            finally:
                self._steps_taken = {}
                self.masters.write_model()

    def _copy_of_weights(self) -> dict[Param, Tensor]:
        return {param: param.weights.clone() for param in ParamSet(self._engine.groups, keep_empty=False).trainable}

    def _undo_step_(self, param: Param, before: Tensor) -> Tensor:
        """Returns the step without its weight decay, in the memory of ``before``."""
        weights, decay = param.weights, self.rates(param.group_index)[1]
        # The decay is rounded as the optimizer's was, so that a weight with no gradient is left with no step.
        decayed = before if self.traits[param.group_index].rounds else before.to(param.working_dtype)
        step = (decayed * (1 - decay) if decay else decayed).to(param.working_dtype) - weights
        weights.copy_(before)
        divisor = self._divisor(param)
        return before.copy_(step if divisor is None else divisor.as_if_shared(step))

    def _divisor(self, param: Param) -> Divisor | None:
        engine, traits = self._engine, self.traits[param.group_index]
        if traits.is_linear or not param.weights.numel():
            return None
        theirs = engine.optimizer.state.get(param.tensor, {})
        return Divisor(param, engine.groups[param.group_index], traits, engine.state[param.tensor], theirs)
