"""DeMo on the changes that the script's own optimizer makes.

A rank has two buffers beside the optimizer's state. The momentum M holds what its worker has yet to send. The master
weights, in fp32 or wider, hold X - keep M, where X is what all workers have agreed on. With keep = 0 every worker has
the same weights. An optimizer with a momentum of its own must see some of its past steps, or it overshoots.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.compression.compressor import GradInput
from lightning_demo.compression.tiling import Tiling
from lightning_demo.methods.demo import checkpoint, shortfalls
from lightning_demo.methods.demo.engine import DeMoEngine
from lightning_demo.methods.demo.plan import Bodies, Plan
from lightning_demo.ops import shards
from lightning_demo.ops.damping import damp_top_direction_
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.transfers import upload
from lightning_demo.sync import stash
from lightning_demo.sync.own import OwnEngine
from lightning_demo.sync.params import Entry, Group, Param, ParamSet, State, tensors_of
from lightning_demo.sync.traits import Traits

_KEEP_WITH_MOMENTUM, _KEEP_WITH_OVERLAP = 0.6, 0.15
MASTER = "master_weights"


class OwnDeMoEngine(OwnEngine, DeMoEngine):
    def __init__(self, *args: Any) -> None:
        self._masters: dict[Tensor, Tensor] = {}
        self._changes: dict[int, Tensor] = {}
        self._stash: stash.Stash = {}
        self._has_drifted = self._holds_average = False
        super().__init__(*args)

    @override
    def _exchange(self, overflowed: bool, scaled: bool) -> None:
        """The rest of a step, after the optimizer's. tests/helpers/reference_own.py is its plain twin."""
        params, gain = ParamSet(self.groups, self.state, keep_empty=False).trainable, self._gain()
        try:
            # G = gain * damp(what the optimizer took off the weights, apart from their decay)
            stepped = [param for param in params if param.tensor.grad is not None and not overflowed]
            self._changes = {param.index: self._change_(param, gain) for param in stepped}

            # M <- M + G, and then DeMo's step: Q = topk(M);  M <- M - Q;  X <- (1 - decay) X - mean(Q)
            self._has_drifted |= self.weights_may_differ
            super()._exchange(overflowed, scaled)
        finally:
            # The weights become X - keep M.
            self._changes = {}
            self._write_weights(params)

    def _change_(self, param: Param, gain: float) -> Tensor:
        """It is written over the weights, to save memory."""
        traits, weights = self.traits[param.group_index], param.weights
        before = self._weights_of(param).to(weights.dtype)
        change = (before - weights).to(param.working_dtype)
        if decay := self._rates(param.group_index)[1]:
            # Rounded as the optimizer's own decay was, so that a weight with no gradient is left with no change.
            change.sub_(before - before * (1 - decay))
        is_damped = self.rule.is_lossy and change.numel()
        if is_damped and not (view := Tiling.of(change.shape, self.rule.options.chunk)).is_vector:
            matrix = change.reshape(1, view.rows, view.cols)
            change = damp_top_direction_(matrix, torch.empty_like(matrix)).reshape(change.shape)
        return weights.copy_(change.mul_(self.rule.options.gain or (1.0 if traits.is_linear else gain)))

    @override
    def _take_gradients(self, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        changes = {}
        for param, entry in zip(self._plan.params.trainable, entries, strict=True):
            if param.index in self._changes and self._rates(param.group_index)[0]:
                entry["step"] += 1
                changes[param.index] = GradInput(self._changes[param.index])
                if keep := self._keep(param.group_index):
                    self._weights_of(param).sub_(self._changes[param.index], alpha=keep)
        return changes

    @override
    def _update(self, plan: Plan, bodies: Bodies, sent: Bodies, rates: Tensor, step: int) -> None:
        super()._update(plan, bodies, sent, rates, step)
        if self.weights_may_differ:  # what this worker sent has left its M
            factors = [(-self._keep(param.group_index), 0.0) for param in plan.params.trainable]
            super()._update(plan, sent, sent, rates * upload(factors, torch.float32, plan.device).view(-1, 2), step)

    def _keep(self, group_index: int) -> float:
        traits = self.traits[group_index]
        if traits.is_linear:
            return 1.0
        if traits.has_momentum and not traits.is_adam:
            return _KEEP_WITH_MOMENTUM
        return _KEEP_WITH_OVERLAP if self.rule.options.overlap else 0.0

    @override
    def _rates(self, group_index: int) -> tuple[float, float]:
        group = self.groups[group_index]
        lr, share = 1.0 if group.get("lr") is None else float(group["lr"]), self.traits[group_index].decay
        return lr, share and share * lr * float(group["weight_decay"] or 0)

    @override
    def _settings_during_step(self, group: Group, traits: Traits) -> Mapping[str, Any]:
        # What waits in M is a momentum already, and a second one makes the loss worse.
        if traits.is_adam and self.rule.is_lossy:
            return {"betas": (0 * group["betas"][0], group["betas"][1])}
        return {}

    @override
    def _begin_step(self) -> None:
        self.restore_local()
        self._follow_weights()

    @override
    def _check_gradients(self, params: ParamSet, overflowed: bool) -> bool:
        for param in params.trainable:  # a closure may have unfrozen one since the step began
            self._weights_of(param)
        return super()._check_gradients(params, overflowed)

    @torch.no_grad()
    def _follow_weights(self) -> None:
        """Take in whatever the script has written to the weights."""
        for param in ParamSet(self.groups, self.state).trainable if self.topology.workers > 1 else ():
            master, weights = self._weights_of(param), param.weights
            if param.index in self._stash and self._stash[param.index].is_replaced_by(weights):
                continue
            if master.dtype == weights.dtype:
                master.copy_(weights)
            else:
                torch.where(master.to(weights.dtype) == weights, master, weights, out=master)

    @torch.no_grad()
    def _write_weights(self, params: Sequence[Param]) -> None:
        for param in params if self.topology.workers > 1 else ():
            param.weights.copy_(self._weights_of(param))

    @override
    def _weights_of(self, param: Param) -> Tensor:
        weights, master = shards.local(param.tensor).detach(), self._masters.get(param.tensor)
        if self.topology.workers == 1 or (master is None and not _trains(param.tensor)):
            return weights
        if master is None or master.shape != weights.shape:
            master = weights.to(param.working_dtype, copy=True)
        self._masters[param.tensor] = master = master.to(weights.device, param.working_dtype)
        return master

    @override
    def _is_checksummed(self, param: Param) -> bool:
        return not self._keep(param.group_index) or not (_trains(param.tensor) or self.state.get(param.tensor))

    @override
    def connect(self, broadcast: bool = True) -> None:
        super().connect(broadcast=False)  # a front end has made the weights equal, and they may differ on purpose

    @override
    def finish(self) -> None:
        if self._sent is None and self._loaded_packets is None:
            return
        self.restore_local()
        with torch.no_grad(), self._moving_weight_copies():
            # Weights that the script has loaded since the last step, such as its best ones, stay as they are.
            params = ParamSet(self.groups, self.state, keep_empty=False).trainable
            kept = [p for p in params if torch.equal(self._weights_of(p).to(p.weights.dtype), p.weights)]
            super().finish()
            self._write_weights(kept)

    @override
    def known_shortfall(self) -> str:
        return shortfalls.for_own(self.groups, self.traits, self.topology.workers)

    @override
    def start_up_note(self) -> str:
        params = ParamSet(self.groups).trainable
        masters = sum(param.weights.numel() * param.working_dtype.itemsize for param in params)
        momentum = sum(4 * each.tiles * each.codec.size for layout, _ in self._plan.sent for each in layout.buckets)
        note = f"It keeps its own step and state, and DeMo adds two buffers of {(masters + momentum) / 1e6:,.1f} MB"
        note += " in all on this rank."
        if any(map(self._settings_during_step, self.groups, self.traits)):
            note += " During a step its betas[0] is 0, because DeMo's buffer is a momentum too."
        return note

    @property
    @override
    def weights_may_differ(self) -> bool:
        return self.topology.workers > 1 and any(map(self._keep, range(len(self.groups))))

    @property
    @override
    def is_synchronized(self) -> bool:
        return self._holds_average or not self._has_drifted or self.topology.workers == 1

    @override
    def swap_in_average(self) -> None:
        if self.is_synchronized:
            return
        # Validation may call this in inference mode, whose tensors could not be updated afterwards.
        with torch.inference_mode(False), torch.no_grad():
            self._begin_step()
            params = [p for p in ParamSet(self.groups, self.state).trainable if not self._is_checksummed(p)]
            self._stash, self._holds_average = stash.swap_in_average(params, self), True
            if self._evaluates_at_other_weights:
                self._average_for_good(params)

    def _average_for_good(self, params: Sequence[Param]) -> None:
        """The mean holds a share of every worker's momentum, so the momentum starts again."""
        self._average_weight_copies()
        self._stash = {}
        for entry in (self.state.get(param.tensor, {}) for param in params):
            if "momentum" in entry:
                entry["momentum"].zero_()

    @override
    def restore_local(self) -> None:
        if self._stash:
            stash.restore_local(self._stash, ParamSet(self.groups).all)
        self._stash, self._holds_average = {}, False

    @override
    def save(self) -> dict[str, Any]:
        self._follow_weights()
        saved = super().save()
        for param in ParamSet(self.groups).all:
            entry, master = saved["workers"][self.topology.worker].get(param.index), self._masters.get(param.tensor)
            is_needed = master is not None and (self._keep(param.group_index) or master.dtype != param.tensor.dtype)
            if entry is not None and is_needed and not self._evaluates_at_other_weights:
                run = {"weights": master, "checksum": int(checksum(param.weights))}
                entry[MASTER] = {shards.first_row(param.tensor): run} if param.weights.numel() else {}
        return {**saved, "has_drifted": self._has_drifted}

    @override
    def _load_state(self, saved: Mapping[str, Any], sources: Sequence[Mapping[int, Any]]) -> State:
        """An entry holds the master weights too, until :meth:`install`."""
        state, params = super()._load_state(saved, sources), tensors_of(self.groups)
        errors = checkpoint.orphaned_errors(saved, self.rule, self.topology.workers)
        keeps = {param.index: self._keep(param.group_index) for param in ParamSet(self.groups).all if errors}
        for index in saved["shapes"]:
            row = shards.first_row(params[index])
            runs = [run for each in sources if (run := each.get(index, {}).get(MASTER, {}).get(row))]
            if runs and shards.local(params[index]).numel():
                mean = cast(Tensor, sum(run["weights"].cpu() for run in runs)) / len(runs)
                if index in errors:  # they have joined M
                    chunk, node = self.rule.options.chunk, self.topology.intra_node
                    tiles, tiling = (
                        checkpoint.held_tiles(params[index], None, chunk, node),
                        Tiling.of(mean.shape, chunk),
                    )
                    spread = checkpoint.spread_errors(errors[index], saved["num_workers"], tiles, tiling)
                    joined = tiling.join(spread, tiling.rows, spread.new_empty(spread.numel()))
                    mean -= keeps[index] * joined.reshape(mean.shape)
                state[params[index]][MASTER] = mean, frozenset(run["checksum"] for run in runs)
        return state

    @override
    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        """The model may be loaded before or after the optimizer, or not at all. The weights' checksums tell."""
        for param in ParamSet(self.groups).all:
            if MASTER in state.get(param.tensor, ()):
                master, stand_ins = state[param.tensor].pop(MASTER)
                self._weights_of(param).copy_(master)
                self._stash[param.index] = stash.Stashed(master.to(param.tensor.dtype), stand_ins)
        super().install(state, saved)
        self._has_drifted |= bool(saved and saved.get("has_drifted"))


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad or tensor.grad is not None
