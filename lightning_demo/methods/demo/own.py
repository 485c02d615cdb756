"""DeMo on the steps that the script's own optimizer takes.

The optimizer writes each step into the weights. That is read off and undone, so the weights stay those that all workers
have agreed on.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.inputs import Conditioning, GradInput
from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo.divisors import Divisor
from lightning_demo.methods.demo.engine import DeMoEngine
from lightning_demo.methods.demo.plan import weights_in_model
from lightning_demo.methods.demo.state import MASTER
from lightning_demo.methods.demo.statistics import Statistics, sketch_gradients
from lightning_demo.ops.shards import local
from lightning_demo.sync import wires
from lightning_demo.sync.own import OwnEngine
from lightning_demo.sync.params import Entry, Group, Param, ParamSet, State, tensors_of
from lightning_demo.sync.traits import Traits

# A step that grows with its gradient has no bound, and the largest elements go out at once. A lead on those would only
# make a sharp direction oscillate.
_LEAD_LIMIT_IF_LINEAR = 2.0


class OwnDeMoEngine(OwnEngine, DeMoEngine):
    def __init__(self, *args: Any) -> None:
        self._masters: dict[Tensor, Tensor] = {}
        self._before: dict[Param, Tensor] = {}  # the weights, during the optimizer's step
        self._moves_before_closure: bool | None = None
        self._steps_taken: dict[int, Tensor] = {}
        self._with_gradient: set[int] = set()
        self._copies_differ = False
        self._sketch: Tensor | None = None
        super().__init__(*args)

    @override
    def _begin_step(self) -> None:
        """The copy waits until after the closure, in which the script may write, unless the optimizer writes first."""
        if self._moves_before_closure:
            self._end_stand_in()
        self._before = {} if self._moves_before_closure is False else self._copy_of_weights()

    @override
    def _before_closure(self) -> None:
        if self._moves_before_closure is None:
            self._moves_before_closure = not all(torch.equal(p.weights, old) for p, old in self._before.items())
        if not self._moves_before_closure:
            self._before = {}

    def _copy_of_weights(self) -> dict[Param, Tensor]:
        return {param: param.weights.clone() for param in ParamSet(self.groups, keep_empty=False).trainable}

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        """All that depends on the gradients is read here, as an optimizer may change or free them."""
        self._end_stand_in()
        if not (self._moves_before_closure and self._before):
            self._before = {}  # before the new copy is made
            self._before, self._moves_before_closure = self._copy_of_weights(), bool(self._moves_before_closure)
        is_finite = super()._check_gradients(params, overflowed)
        stepped = [param for param in self._before if is_finite and param.tensor.grad is not None]
        self._with_gradient = {param.index for param in stepped}
        self._sketch = sketch_gradients(list(self._before), self.steps) if stepped else None
        for param in stepped:
            if (divisor := self._divisor(param)) is not None:
                divisor.take_in_gradient()
        return is_finite

    @override
    def _exchange(self, overflowed: bool, scaled: bool) -> None:
        """The rest of a step, after the optimizer's. tests/helpers/reference_own.py is its plain twin."""
        before, self._before, self._copies_differ = self._before, {}, True
        try:
            while before:
                param, weights = before.popitem()
                if param.index in self._with_gradient:
                    self._steps_taken[param.index] = self._undo_step_(param, weights)
                else:
                    param.weights.copy_(weights)
            self._follow_weights()
            super()._exchange(overflowed, scaled)
        finally:
            self._steps_taken = {}
            self._write_weights()

    def _undo_step_(self, param: Param, before: Tensor) -> Tensor:
        """Returns the step without its weight decay, in the memory of ``before``."""
        weights, decay = param.weights, self._rates(param.group_index)[1]
        # The decay is rounded as the optimizer's was, so that a weight with no gradient is left with no step.
        decayed = before if self.traits[param.group_index].rounds else before.to(param.working_dtype)
        step = (decayed * (1 - decay) if decay else decayed).to(param.working_dtype) - weights
        weights.copy_(before)
        if (divisor := self._divisor(param)) is not None:
            step = divisor.as_if_shared(step)
        return before.copy_(step)

    def _divisor(self, param: Param) -> Divisor | None:
        if (traits := self.traits[param.group_index]).is_linear or not param.weights.numel():
            return None
        theirs = self.optimizer.state.get(param.tensor, {})
        return Divisor(param, self.groups[param.group_index], traits, self.state[param.tensor], theirs)

    @override
    def _take_inputs(self, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        inputs = {}
        for param, entry in zip(self._plan.params.trainable, entries, strict=True):
            if param.index not in self._steps_taken:
                continue
            entry["step"] += 1
            traits, group = self.traits[param.group_index], self.groups[param.group_index]
            how = Conditioning(scale=gain, lead=self.rule.lead(traits.memory))
            if traits.is_linear:
                how = how._replace(scale=self.rule.options.gain or 1.0, lead_limit=_LEAD_LIMIT_IF_LINEAR)
            elif traits.is_adam:
                beta1, beta2 = map(float, group["betas"])
                count = int(self.optimizer.state[param.tensor].get("step", 0))
                scale = adam.gain_for(gain, beta2, count, self.steps + 1)
                how = Conditioning(scale=scale, lead=self.rule.lead(beta1 / (1 - beta1)))
            inputs[param.index] = GradInput(self._steps_taken[param.index], how)
        return inputs

    @override
    def _stand_in_divisor(self, known: Statistics) -> float:
        return (self.rule.options.gain or 1.0) if any(each.is_linear for each in self.traits) else self._gain(known)

    @override
    def _sketch_gradients(self) -> Tensor | None:
        return self._sketch

    @override
    def _second_moment_marginals(self) -> dict[Param, Tensor | None]:
        divisors = {param: self._divisor(param) for param in self._plan.params.trainable}
        return {param: divisor.marginals() for param, divisor in divisors.items() if divisor is not None}

    @property
    @override
    def _is_always_rich(self) -> bool:
        """Only Adam's steps have been found to do well on the lean topk."""
        return self.topology.workers > 1 and not all(traits.is_adam for traits in self.traits)

    @override
    def _rates(self, group_index: int) -> tuple[float, float]:
        group, traits = self.groups[group_index], self.traits[group_index]
        lr = 1.0 if group.get("lr") is None else float(group["lr"])
        decay = traits.decay and traits.decay * lr * float(group["weight_decay"] or 0)
        # A decay that the optimizer loses in rounding must not act on the master weights either.
        is_lost = traits.rounds and decay < traits.resolution / 2
        return lr, 0.0 if is_lost else decay

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        return {}

    @override
    def _weights_of(self, param: Param) -> Tensor:
        """16-bit weights get a master copy, as one worker's part of a step would be lost in their rounding."""
        weights, master = weights_in_model(param), self._masters.get(param.tensor)
        needs_master = weights.dtype != param.working_dtype and self.topology.workers > 1
        if not (needs_master and (master is not None or param.tensor.requires_grad or param.tensor.grad is not None)):
            return weights
        if master is None or master.shape != weights.shape:
            master = weights.detach().to(param.working_dtype)
        self._masters[param.tensor] = master = master.to(weights.device)
        return master

    def _with_masters(self) -> list[tuple[Tensor, Tensor]]:
        pairs = ((local(tensor).detach(), master) for tensor, master in self._masters.items())
        return [(weights, master) for weights, master in pairs if weights.dtype != master.dtype]

    def _follow_weights(self) -> None:
        """Take whatever the script has written to the weights into their masters."""
        for weights, master in self._with_masters():
            weights = weights.to(master.device)
            torch.where(master.to(weights.dtype) == weights, master, weights, out=master)

    def _write_weights(self) -> None:
        for weights, master in self._with_masters():
            weights.copy_(master)

    @override
    def connect(self, broadcast: bool = True) -> None:
        if self.rule.chooses_topk and self._is_always_rich and not (self.steps or self.rule.is_rich):
            self.rule = replace(self.rule, is_rich=True)
        super().connect(broadcast=False)  # a front end has made the weights equal

    @property
    @override
    def weights_may_differ(self) -> bool:
        return super().weights_may_differ or (self.topology.workers > 1 and self._evaluates_at_other_weights)

    @property
    @override
    def is_synchronized(self) -> bool:
        return super().is_synchronized and not (self._copies_differ and self._evaluates_at_other_weights)

    @override
    def swap_in_average(self) -> None:
        """A schedule-free optimizer's ``eval()`` works from this worker's state, and may have been called already."""
        super().swap_in_average()
        if not self.is_synchronized:
            with torch.inference_mode(False), torch.no_grad():
                self._average_weight_copies()
                wires.average_(ParamSet(self.groups).trainable, self)
            self._copies_differ = False

    @override
    def finish(self) -> None:
        if self._sent is None and self._loaded_packets is None:
            return
        self._end_stand_in()
        with torch.no_grad(), self._moving_weight_copies():
            self._follow_weights()
            super().finish()
            self._write_weights()

    @override
    def start_up_note(self) -> str:
        buffer = sum(4 * each.tiles * each.codec.size for layout, _ in self._plan.sent for each in layout.buckets)
        nbytes = buffer + sum(master.nbytes for master in self._masters.values())
        note = f"It keeps its own step and state, and DeMo's buffer adds {nbytes / 1e6:,.1f} MB on this rank."
        return note if self.rule.is_rich else f"{note} {super().start_up_note()}".rstrip()

    @override
    def save(self) -> dict[str, Any]:
        saved, params = super().save(), tensors_of(self.groups)
        for index, entry in saved["workers"][self.topology.worker].items():
            for rest in entry["shards"].values() if params[index] in self._masters else ():
                rest[MASTER] = self._masters[params[index]]
        return saved

    @override
    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        """The model may be loaded before or after the optimizer. A master counts where it rounds to the weights."""
        for param in ParamSet(self.groups).all:
            master = state.get(param.tensor, {}).pop(MASTER, None)
            if master is not None and self._weights_of(param) is self._masters.get(param.tensor):
                self._masters[param.tensor].copy_(master)
        super().install(state, saved)
        self._copies_differ = self.topology.workers > 1
