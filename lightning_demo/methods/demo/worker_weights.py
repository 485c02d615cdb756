"""The two cases in which DeMo's workers do not hold the same weights while they train."""

import weakref
from weakref import proxy

import torch
from torch import Tensor

from lightning_demo import torch_patches
from lightning_demo.compression.compressor import Changes
from lightning_demo.methods.demo.inputs import DeMoHolder
from lightning_demo.methods.demo.own import OwnSteps
from lightning_demo.methods.demo.plan import Bodies, Plan
from lightning_demo.methods.demo.stand_in import StandIn
from lightning_demo.sync import wires
from lightning_demo.sync.params import ParamSet


class WorkerWeights:
    """Under overlap each has its stand-in, and a schedule-free optimizer derives them from each worker's own state."""

    def __init__(self, engine: DeMoHolder, stand_in: StandIn, own: OwnSteps | None) -> None:
        self._engine: DeMoHolder = proxy(engine)
        self._stand_in, self._own = stand_in, own

    @property
    def has_stand_in(self) -> bool:
        rule = self._engine.rule
        return rule.options.overlap and rule.sends_steps and rule.transform == "identity"

    @property
    def may_differ(self) -> bool:
        own = self._own
        has_copies = own is not None and self._engine.topology.workers > 1 and own.evaluates_at_other_weights
        return self.has_stand_in or has_copies

    @property
    def are_synchronized(self) -> bool:
        copies_differ = self._own is not None and self._own.copies_differ and self._own.evaluates_at_other_weights
        return not (self._stand_in.is_in or copies_differ)

    def changes_in(self, packet: Tensor, plan: Plan, gain: float) -> Changes:
        """One worker's packet is mostly its own noise, lengthened by the gain. Collective within the worker."""
        shared, own = packet[plan.format.size : plan.own_at], packet[plan.own_at :]
        if plan.shared.slots:
            shared = plan.shares.join(self._engine.topology.intra_node.all_gather(shared))
        if self._own is not None and any(each.is_linear for each in self._own.traits):
            gain = self._engine.rule.options.gain or 1.0
        return plan.changes(Bodies(shared, own), 1 / gain)

    def offer_stand_in(self, changes: Changes, is_told_of_passes: bool) -> None:
        self._stand_in.changes = changes
        if not is_told_of_passes:
            torch_patches.call_before_next_training_pass(weakref.WeakMethod(self.restore_local))

    def restore_local(self) -> None:
        if self._engine.optimizer is not None:
            self._stand_in.put_in(self._engine.groups)

    def swap_in_average(self) -> None:
        engine, own = self._engine, self._own
        self._stand_in.take_out(engine.groups)
        # A schedule-free optimizer's eval() works from this worker's state, and may have been called already.
        if own is not None and not self.are_synchronized:
            with torch.inference_mode(False), torch.no_grad():
                wires.average_(own.weight_copies(), engine)
                wires.average_(ParamSet(engine.groups).trainable, engine)
            own.copies_differ = False
