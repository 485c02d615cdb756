"""One rank's side of DeMo."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo import adam, checkpoint, second_moments
from lightning_demo.methods.demo.inputs import Gradients, Inputs
from lightning_demo.methods.demo.masters import MASTER
from lightning_demo.methods.demo.moments import absorb_aliases, add_aliases
from lightning_demo.methods.demo.own import OwnSteps
from lightning_demo.methods.demo.packets import Packets, Sent
from lightning_demo.methods.demo.rules import TOPKS, DeMoRule
from lightning_demo.methods.demo.stand_in import StandIn
from lightning_demo.methods.demo.statistics import Statistics
from lightning_demo.methods.demo.two_hops import PacketTwoHops
from lightning_demo.methods.demo.worker_weights import WorkerWeights
from lightning_demo.methods.demo.workspace import Workspace
from lightning_demo.ops.shards import local
from lightning_demo.sync.checkpoint import choose_sources, warn_of_partial
from lightning_demo.sync.engine import Engine, Foreign, Outcome, Profile
from lightning_demo.sync.header import (
    description_of,
)
from lightning_demo.sync.params import ParamSet, State, describe, refuse_muon_on_shards, tensors_of
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.units import show_bytes


class DeMoEngine(Engine):
    rule: DeMoRule
    own: OwnSteps | None

    def __init__(self, optimizer: Optimizer, rule: DeMoRule, topology: Topology) -> None:
        self._connected_sizes = (1, 1)  # the workers, and the ranks in each
        super().__init__(optimizer, rule, topology)
        self._stand_in = StandIn(rule.options.fused)
        self.own = OwnSteps(self, self._stand_in) if rule.is_own else None
        self._inputs: Inputs = self.own or Gradients(self)
        self._space = Workspace(self, self._inputs)
        self._packets = Packets(self, self._space, self._inputs, self._lock_step, self._current)
        self._weights = WorkerWeights(self, self._stand_in, self.own)

    @override
    def _step(self, overflowed: bool, scaled: bool) -> Outcome:
        """One step of DeMo. ``TileCompressor`` computes it, and tests/helpers/reference_demo.py is its plain twin."""
        known = self._packets.headers.statistics()  # before the catching up, so that it is the same on every device
        self._catch_up()
        self._choose_topk(known)
        packets, plan, flat, step = self._packets, self._space.plan, self._space.flat_state(), self.steps

        with self.traffic.timing("compress_seconds", plan.device):
            # If any part of this worker's gradient is not finite, the whole worker sits the step out.
            # At a learning rate of zero, what waits in the buffer must not move the weights either.
            taken = {} if overflowed else self._inputs.take(plan, flat.entries, self._gain(known))
            rates = [self._inputs.rates(number) for number in range(len(self.groups))]
            moving = {index: each for index, each in taken.items() if rates[plan.by_index[index].group_index][0]}
            inputs, packet = plan.inputs(moving), packets.new_packet(moving, rates, scaled)
            idle = {index: each for index, each in taken.items() if index not in moving}
            own_finite = plan.all_finite(plan.inputs(taken) if idle else inputs) & self._is_usable(overflowed)
            finite, unsent = packets.across_node(own_finite, flat)

            # U is the gain times the optimizer's step or, under the paper's rules, the gradient.
            # E <- beta E + U;  Q = topk(T (E + lead U));  E <- E - alpha T^-1 Q
            for compressor, body in plan.bodies_in(packet):
                compressor.compress(body, flat.buffers, inputs[compressor.layout], finite, step)
            if self.rule.compression.normalizes:
                plan.take_in(moving, idle, finite)
            packets.complete_header(packet, finite, unsent, taken, flat)

        # Every worker gets every Q, or in two hops their mean, compressed once more.
        sent = packets.send(packet, scaled)
        self.traffic.add(ddp_bytes=self._ddp_bytes(), packet_bytes=plan.worker_bytes, bf16_bytes=2 * plan.elements)

        # X <- (1 - decay) X - step size * phi(T^-1 mean(Q)), now or at the start of the next step.
        if not self._can_wait_a_step(known):
            packets.wait_and_apply()
        elif self._weights.has_stand_in:
            self._weights.offer_stand_in(self._weights.changes_in(packet, plan, self._gain(known)), self._is_managed)
        if self.topology.workers > 1 and self.rule.sends_steps and second_moments.is_due(step + 1, self.rule.level):
            self._share_second_moments(sent, self._gain(known))
        return Outcome(was_skipped=packets.all_overflowed, overflowed_elsewhere=packets.should_back_off)

    def _catch_up(self) -> None:
        """Deal with what the last step or a load has left, and with any change in the parameters."""
        self._stand_in.end(self.groups)
        is_planned = self._space.overwrites is not None and self._space.plan.is_current(self.groups, self.state)
        overwritten = self._packets.drop_overwritten() if is_planned else None
        self._packets.check_headers()
        self._packets.wait_and_apply(overwritten=overwritten)
        self._connect(broadcast=True)
        if self._space.overwrites is None:
            overwritten = self._packets.drop_overwritten()
        self._packets.apply_loaded(overwritten)
        self._packets.settle_counts()

    def _choose_topk(self, known: Statistics) -> None:
        if not self.rule.chooses_topk:
            return
        wanted = known.next_level(self.rule.level, self.topology.workers, self.steps)
        level, was_strained = max(wanted, self._least_level), wanted > self.rule.level
        if level != self.rule.level:
            self.rule = replace(self.rule, level=level)
            self._space.plan_again(self._space.plan.params, keep_errors=not was_strained)
            self._space.follow_overwrites()
        if was_strained:  # larger packets would let the whole backlog out at once, and the loss would spike
            for buffer in self._space.flat_state().buffers.values():
                buffer.zero_()
        self.diagnostics["demo/topk"] = self.rule.topk

    @property
    def _least_level(self) -> int:
        """Only Adam's steps have been found to do well on the least topk. Among signs, top-k finds little to skip."""
        if self.own is None or self.topology.workers == 1:
            return 0
        if any(traits.is_sign for traits in self.own.traits):
            return 2
        return 0 if all(traits.is_adam for traits in self.own.traits) else 1

    def _gain(self, known: Statistics) -> float:
        return self.rule.options.gain or known.gain(self.topology.workers)

    def _is_usable(self, overflowed: bool) -> Tensor | bool:
        """The gradient, as far as the inputs do not show it."""
        return not overflowed and (self.own is None or self.own.was_finite)

    def _can_wait_a_step(self, known: Statistics) -> bool:
        """A run that needs more than the least topk does not bear the delay of an overlap either."""
        is_strained = self.rule.chooses_topk and known.is_strained(0, self.rule.level, self.topology.workers)
        return self.rule.options.overlap and not is_strained

    def _share_second_moments(self, sent: Sent, gain: float) -> None:
        self._packets.settle_counts()
        seconds, options = self._inputs.second_moments(self._space.plan), self.rule.options
        # Ranks that are out of step would not all come. The check of the headers will say so.
        if seconds and self._packets.are_in_step(sent):
            # A given gain stays whole.
            firsts = self._inputs.first_moments(seconds, gain) if options.gain is None else {}
            second_moments.share(self, seconds, firsts, options.fused)

    @override
    def finish(self) -> None:
        packets = self._packets
        if not packets.are_in_flight and packets.loaded is None:
            return
        self._stand_in.end(self.groups)
        with self.own.updating_outside_a_step() if self.own else nullcontext():
            if packets.are_in_flight:
                packets.wait_and_apply(check=False, overwritten=packets.drop_overwritten())
            if packets.loaded is not None:
                self._connect(broadcast=True)
                packets.apply_loaded(packets.drop_overwritten())

    @override
    def _settle(self, workers: int) -> None:
        self.finish()
        self._packets.check_headers()
        if isinstance(self._space.reducer, PacketTwoHops):
            self._space.flat_state()
            self._space.reducer.hand_back(self.state, workers)

    @override
    def _follow_workers(self) -> None:
        super()._follow_workers()
        self._connected_sizes = self.topology.workers, self.topology.intra_node.size
        self._space.plan_again(self._space.plan.params, keep_errors=False)

    @override
    def record_updates(self, record: Callable[[Mapping[str, Any]], None] | None) -> bool:
        self._packets.record = record
        return not self._space.plan.matrices  # or a worker's ranks would have to replay together

    @override
    def replay(self, update: Mapping[str, Any]) -> None:
        if update["level"] != self.rule.level:
            self.rule = replace(self.rule, level=update["level"])
            self._space.plan_again(self._space.plan.params, keep_errors=False)
        with self.own.updating_outside_a_step() if self.own else nullcontext():
            self._packets.replay(update)

    @property
    @override
    def is_synchronized(self) -> bool:
        return self._weights.are_synchronized

    @override
    def swap_in_average(self) -> None:
        self._weights.swap_in_average()

    @override
    def restore_local(self) -> None:
        self._weights.restore_local()

    @override
    def profile(self) -> Profile:
        plan, topology = self._space.plan, self.topology
        sent = self._space.reducer.cost(plan.worker_bytes, topology.workers, plan.header_bytes).sent_bytes
        message = (sent / max(topology.workers - 1, 1) or plan.worker_bytes) / topology.intra_node.size
        return Profile(
            sent, self._ddp_bytes(), message, self._weights.may_differ, self._start_up_note(), ("momentum",), (MASTER,)
        )

    def _ddp_bytes(self) -> float:
        return AllReduce.cost(self._space.plan.gradient_bytes, self.topology.workers).sent_bytes

    def _start_up_note(self) -> str:
        notes = []
        if self.own is not None:
            buckets = (each for layout, _ in self._space.plan.sent for each in layout.buckets)
            buffer = sum(4 * each.tiles * each.codec.size for each in buckets)
            nbytes = buffer + sum(master.nbytes for master in self.own.masters.by_param.values())
            notes.append(f"It keeps its own step and state, and DeMo's buffer adds {show_bytes(nbytes)} on this rank.")
        if self.rule.takes_two_hops(self.topology.workers):
            notes.append("The workers exchange in two hops.")
        if self.rule.chooses_topk:
            notes.append(f"It raises topk as far as {TOPKS[-1]} while the run needs that.")
        return " ".join(notes)

    @override
    def _connect(self, broadcast: bool) -> None:
        """Follow any change in the parameters, and check that all ranks made the same one."""
        if self.rule.chooses_topk and not self.steps and self.rule.level < self._least_level:
            self.rule = replace(self.rule, level=self._least_level)
        topology = self.topology
        sizes = topology.workers, topology.intra_node.size
        is_new = sizes != self._connected_sizes
        may_stay = not is_new and self._space.plan.rule is self.rule
        if may_stay and self._space.plan.is_current(self.groups, self.state):
            return
        params = ParamSet(self.groups, self.state, keep_empty=False)
        if may_stay and params.signature() == self._space.plan.signature:
            return
        params.check_supported("DeMo", topology)
        if self.rule.update == "muon":
            matrices = (param for param in params.trainable if not Tiling.of(param.tensor.shape, 2).is_vector)
            refuse_muon_on_shards(matrices, "DeMo", "update")
        frozen = [p for p in params.frozen if params.trainable and p.is_plain and p.tensor.device == params.device]
        named = describe(params.trainable, topology, "trainable parameter")
        description = description_of(self.rule, self.groups, named | describe(frozen, topology, "frozen parameter"))
        description["topk"] = self.rule.options.topk  # as the rule's may change while the run goes
        if is_new:
            self._lock_step.require_same(description)
            for param in params.all if broadcast and self.own is None else ():  # or a front end has
                topology.replicas_of(param.is_sharded).broadcast([local(param.tensor)])
        else:
            if self._packets.are_in_flight:
                self._stand_in.end(self.groups)
            self._packets.wait_and_apply()
            self._packets.check_headers()
            if description != self._packets.description and topology.world.size > 1:
                self._packets.announce(description)
        self._packets.agree_on(description, params.trainable + frozen)
        self._connected_sizes = sizes
        self._space.plan_again(params, keep_errors=not is_new)

    @override
    def _set_topology(self, topology: Topology) -> None:
        super()._set_topology(topology)
        if topology.workers > 1 and (topology.workers, topology.intra_node.size) == self._connected_sizes:
            self._space.replace_reducer(keep_errors=True)

    @override
    def release_buffers(self) -> None:
        self._space.release_flat_state()

    @override
    def _save(self) -> dict[str, Any]:
        self._packets.settle_counts()
        absorb_aliases(self.state, self.rule, self.topology.intra_node)
        masters = self.own.masters.by_param if self.own else {}
        saved = checkpoint.save(self.rule, self.topology, tensors_of(self.groups), self.state, masters)
        saved |= {"level": self.rule.level, "statistics": list(self._packets.headers.statistics())}
        saved["overwrites"] = {self.topology.intra_node.rank: self._space.save_overwrites()}  # as in every worker
        saved["stand_ins"] = {self.topology.world.rank: self._stand_in.changes}
        # In this order, as the first waits for the exchange on which the second depends.
        if_any = {"in_flight": self._packets.save_pending(), "reducer": self._space.reducer.state_dict()}
        return saved | {key: value for key, value in if_any.items() if value}

    @override
    def _load(self, saved: Mapping[str, Any]) -> State:
        params = tensors_of(self.groups)
        checkpoint.check_compatible(saved, self.rule, params)
        sources = choose_sources(saved, self) if saved["shapes"] else []
        state, is_whole = checkpoint.load(saved, sources, self.rule, self.topology, params)
        if not is_whole and self.topology.worker in saved["workers"]:  # the others have been warned
            warn_of_partial(self)
        return state

    @override
    def _adopt(self, foreign: Foreign) -> State:
        params = ParamSet(self.groups, keep_empty=False).all
        state = adam.adopt(foreign, params) if self.rule.compression.normalizes else {}
        if not state and any(foreign.values()):
            warnings.warn("This optimizer state was not saved by DeMo, whose momentum starts from zero.", stacklevel=2)
        return state

    @override
    def _install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        topology = self.topology
        self._packets.start_again()
        self._stand_in.end(self.groups)
        if self.own is not None:
            self.own.install(state)
        super()._install(state, saved)
        has_same_workers = saved is not None and saved["num_workers"] == topology.workers
        self._space.reducer.load_state_dict(saved.get("reducer", {}) if saved and has_same_workers else {})
        self._space.load_overwrites(saved["overwrites"].get(topology.intra_node.rank) if saved else None)
        add_aliases(self.state, self.rule, topology.intra_node)
        if saved is None:
            return
        if self.rule.chooses_topk and saved["level"] != self.rule.level:
            self.rule = replace(self.rule, level=saved["level"])
        if self.rule.update == "local_muon":
            self.rule = replace(self.rule, saved_hidden=adam.have_first_moment_only(ParamSet(self.groups).all, state))
        changes = saved["stand_ins"].get(topology.world.rank)
        if changes and has_same_workers and saved["num_ranks"] == topology.world.size:
            self._weights.offer_stand_in(changes, self._is_managed)
        params, chunk = tensors_of(self.groups), self.rule.options.chunk
        loaded = checkpoint.load_packets(saved, params, self.state, chunk, topology) if "in_flight" in saved else None
        self._packets.start_again(Statistics(*saved["statistics"]), loaded)

    @override
    def _fields_to_copy(self) -> dict[str, Any]:
        packets = self._packets.headers.statistics(), self._packets.save_pending()
        return {**super()._fields_to_copy(), "packets": packets, "overwrites": self._space.save_overwrites()}

    @override
    def _take_copied(self, fields: Mapping[str, Any]) -> None:
        super()._take_copied(fields)
        self._packets.start_again(*fields["packets"])
        self._space.load_overwrites(fields["overwrites"])
