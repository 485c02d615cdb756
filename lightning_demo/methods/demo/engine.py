"""One rank's side of DeMo."""

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo import torch_patches
from lightning_demo.compression.compressor import Changes
from lightning_demo.compression.inputs import GradInput
from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo import adam, checkpoint, second_moments, statistics
from lightning_demo.methods.demo.headers import ReceivedHeaders
from lightning_demo.methods.demo.inputs import Gradients, Inputs
from lightning_demo.methods.demo.moments import absorb_aliases, add_aliases
from lightning_demo.methods.demo.overwrites import Overwrites
from lightning_demo.methods.demo.own import OwnSteps
from lightning_demo.methods.demo.plan import Bodies, Plan
from lightning_demo.methods.demo.rules import TOPKS, DeMoRule
from lightning_demo.methods.demo.stand_in import StandIn
from lightning_demo.methods.demo.state import FlatState
from lightning_demo.methods.demo.statistics import Statistics
from lightning_demo.methods.demo.two_hops import PacketTwoHops
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.shards import local
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync import wires
from lightning_demo.sync.checkpoint import choose_sources, merge, warn_of_partial
from lightning_demo.sync.engine import ENCLOSED_SHARE, Engine
from lightning_demo.sync.header import CHECKSUM, FINGERPRINT_AND_STEP, FINITE, Header, fingerprint
from lightning_demo.sync.params import Entry, Param, ParamSet, State, describe, refuse_muon_on_shards, tensors_of
from lightning_demo.sync.reducers import AllGather, AllReduce, PendingExchange
from lightning_demo.units import show_bytes

# On these devices a step's headers are read at the start of the next, so that the host can run ahead.
READS_LATE = ("cuda",)
_DIAGNOSTICS_EVERY = 10  # steps; they read all of the momentum, and wait for the device


class _Sent(NamedTuple):
    exchange: PendingExchange
    step: int
    scaled: bool  # on this rank


class DeMoEngine(Engine):
    rule: DeMoRule
    own: OwnSteps | None
    rule_class = DeMoRule

    def __init__(self, optimizer: Optimizer, rule: DeMoRule, topology: Topology) -> None:
        self._connected_sizes = (1, 1)  # the workers, and the ranks in each
        super().__init__(optimizer, rule, topology)
        self._stand_in = StandIn(rule.options.fused)
        self.own = OwnSteps(self, self._stand_in) if rule.is_own else None
        self._inputs: Inputs = self.own or Gradients(self)
        self._plan = self._new_plan(ParamSet([]), self.rule)
        self._description: dict[str, Any] = {}
        self._fingerprint = 0
        self._checksummed: list[Param] = []  # they take turns to be compared between ranks
        self._flat: FlatState | None = None
        self._forget_past_steps()

    def _forget_past_steps(self) -> None:
        self._sent: _Sent | None = None
        self._loaded_packets: checkpoint.SavedPackets | None = None
        self._counted: tuple[HostCopy, list[Entry]] | None = None  # the finite flag, and whose gradients it is about
        self._headers = ReceivedHeaders(late=self.rule.options.overlap)
        self._overwrites: Overwrites | None = None
        self._saved_overwrites: Any = None  # from a checkpoint or an earlier plan, until the next step

    @override
    def step(self, overflowed: bool, scaled: bool) -> None:
        """One step of DeMo. ``TileCompressor`` computes it, and tests/helpers/reference_demo.py is its plain twin."""
        known = self._headers.statistics()  # before the catching up, so that it is the same on every device
        self._catch_up()
        self._choose_topk(known)
        plan, flat, step = self._plan, self._flat_state(), self.steps

        with self.traffic.timing("compress_seconds", plan.device):
            # If any part of this worker's gradient is not finite, the whole worker sits the step out.
            # At a learning rate of zero, what waits in the buffer must not move the weights either.
            taken = {} if overflowed else self._inputs.take(plan, flat.entries, self._gain(known))
            rates = [self._inputs.rates(number) for number in range(len(self.groups))]
            moving = {index: each for index, each in taken.items() if rates[plan.by_index[index].group_index][0]}
            inputs, packet = plan.inputs(moving), self._new_packet(moving, rates, scaled)
            idle = {index: each for index, each in taken.items() if index not in moving}
            own_finite = plan.all_finite(plan.inputs(taken) if idle else inputs) & self._is_usable(overflowed)
            finite, unsent = self._across_node(own_finite, flat)

            # U is the gain times the optimizer's step or, under the paper's rules, the gradient.
            # E <- beta E + U;  Q = topk(T (E + lead U));  E <- E - alpha T^-1 Q
            for compressor, body in plan.bodies_in(packet):
                compressor.compress(body, flat.buffers, inputs[compressor.layout], finite, step)
            if self.rule.compression.normalizes:
                plan.take_in(moving, idle, finite)
            self._complete_header(packet, finite, unsent, taken, flat)

        # Every worker gets every Q, or in two hops their mean, compressed once more.
        with self._putting_back_on_failure(packet, step):
            self._sent = sent = _Sent(self._send(packet), step, scaled)
        self.traffic.add(
            ddp_bytes=self.expected_bytes()[1], packet_bytes=plan.worker_bytes, bf16_bytes=2 * plan.elements
        )

        # X <- (1 - decay) X - step size * phi(T^-1 mean(Q)), now or at the start of the next step.
        if self._can_wait_a_step(known):
            self._prepare_stand_in(packet, known)
        else:
            self._wait_and_apply()
        if self.topology.workers > 1 and self.rule.sends_steps and second_moments.is_due(step + 1, self.rule.level):
            self._share_second_moments(sent)

    def _wait_and_apply(self, check: bool = True, overwritten: Tensor | None = None) -> None:
        sent = self._sent
        if sent is None:
            return
        plan, self._sent = self._plan, None
        with self._putting_back_on_failure(sent.exchange.payload, sent.step):
            headers, bodies = self._receive(sent.exchange)
        self._check_headers()  # of the step before, if its packets were late and these are not
        self._headers.add(headers, plan.format, self.topology.workers, sent.step, sent.scaled)
        self._update(plan, bodies, plan.rates_to_apply(headers), sent.step, overwritten)
        if check and plan.device.type not in READS_LATE:
            self._check_headers()

    def _can_wait_a_step(self, known: Statistics) -> bool:
        """A run that needs more than the least topk does not bear the delay of an overlap either."""
        is_strained = self.rule.chooses_topk and known.is_strained(0, self.rule.level, self.topology.workers)
        return self.rule.options.overlap and not is_strained

    def _prepare_stand_in(self, packet: Tensor, known: Statistics) -> None:
        if not self._has_stand_in:
            return
        plan = self._plan
        shared, own = packet[plan.format.size : plan.own_at], packet[plan.own_at :]
        if plan.shared.slots:
            shared = plan.shares.join(self.topology.intra_node.all_gather(shared))
        self._offer_stand_in(plan.changes(Bodies(shared, own), 1 / self._stand_in_divisor(known)))

    def _offer_stand_in(self, changes: Changes) -> None:
        self._stand_in.changes = changes
        if not self.is_managed:  # so no front end says when a training pass begins
            torch_patches.call_before_next_training_pass(weakref.WeakMethod(self.restore_local))

    def _stand_in_divisor(self, known: Statistics) -> float:
        """One worker's packet is mostly its own noise, lengthened by the gain."""
        if self.own is not None and any(each.is_linear for each in self.own.traits):
            return self.rule.options.gain or 1.0
        return self._gain(known)

    @property
    @override
    def weights_may_differ(self) -> bool:
        has_copies = self.own is not None and self.topology.workers > 1 and self.own.evaluates_at_other_weights
        return self._has_stand_in or has_copies

    @property
    def _has_stand_in(self) -> bool:
        return self.rule.options.overlap and self.rule.sends_steps and self.rule.transform == "identity"

    @property
    @override
    def is_synchronized(self) -> bool:
        copies_differ = self.own is not None and self.own.copies_differ and self.own.evaluates_at_other_weights
        return not (self._stand_in.is_in or copies_differ)

    @override
    def restore_local(self) -> None:
        if self.optimizer is not None:
            self._stand_in.put_in(self.groups)

    @override
    def swap_in_average(self) -> None:
        self._stand_in.take_out(self.groups)
        # A schedule-free optimizer's eval() works from this worker's state, and may have been called already.
        if self.own is not None and not self.is_synchronized:
            with torch.inference_mode(False), torch.no_grad():
                wires.average_(self.own.weight_copies(), self)
                wires.average_(ParamSet(self.groups).trainable, self)
            self.own.copies_differ = False

    @property
    def packet_bytes(self) -> int:
        """A worker's: the sum over its ranks."""
        return self._plan.worker_bytes

    @override
    def expected_bytes(self) -> tuple[float, float]:
        plan, workers = self._plan, self.topology.workers
        ours = self.reducer.cost(plan.worker_bytes, workers, plan.header_bytes)
        return ours.sent_bytes, AllReduce.cost(plan.gradient_bytes, workers).sent_bytes

    @override
    def start_up_note(self) -> str:
        notes = []
        if self.own is not None:
            buffer = sum(4 * each.tiles * each.codec.size for layout, _ in self._plan.sent for each in layout.buckets)
            nbytes = buffer + sum(master.nbytes for master in self.own.masters.by_param.values())
            notes.append(f"It keeps its own step and state, and DeMo's buffer adds {show_bytes(nbytes)} on this rank.")
        if self.rule.takes_two_hops(self.topology.workers):
            notes.append("The workers exchange in two hops.")
        if self.rule.chooses_topk:
            notes.append(f"It raises topk as far as {TOPKS[-1]} while the run needs that.")
        return " ".join(notes)

    @override
    def room_to_enclose(self) -> int:
        to_each_worker = self.expected_bytes()[0] / max(self.topology.workers - 1, 1) or self._plan.worker_bytes
        return int(ENCLOSED_SHARE * to_each_worker / self.topology.intra_node.size)

    @override
    def connect(self, broadcast: bool = True) -> None:
        """Follow any change in the parameters, and check that all ranks made the same one."""
        if self.rule.chooses_topk and not self.steps and self.rule.level < self._least_level:
            self.rule = replace(self.rule, level=self._least_level)
        topology = self.topology
        sizes = topology.workers, topology.intra_node.size
        is_new = sizes != self._connected_sizes
        may_stay = not is_new and self._plan.rule is self.rule
        if may_stay and self._plan.is_current(self.groups, self.state):
            return
        params = ParamSet(self.groups, self.state, keep_empty=False)
        if may_stay and params.signature() == self._plan.signature:
            return
        params.check_supported("DeMo", topology)
        if self.rule.update == "muon":
            matrices = (param for param in params.trainable if not Tiling.of(param.tensor.shape, 2).is_vector)
            refuse_muon_on_shards(matrices, "DeMo", "update")
        frozen = [p for p in params.frozen if params.trainable and p.is_plain and p.tensor.device == params.device]
        description = self._describe(
            describe(params.trainable, topology, "trainable parameter") | describe(frozen, topology, "frozen parameter")
        )
        if is_new:
            self._lock_step.require_same(description)
            for param in params.all if broadcast and self.own is None else ():  # or a front end has
                topology.replicas_of(param.is_sharded).broadcast([local(param.tensor)])
        else:
            if self._sent is not None:
                self._stand_in.end(self.groups)
            self._wait_and_apply()
            self._check_headers()
            if description != self._description and topology.world.size > 1:
                self._announce(description)
        self._description, self._fingerprint = description, fingerprint(description)
        self._connected_sizes, self._checksummed = sizes, params.trainable + frozen
        self._plan_again(params, {} if is_new else self.reducer.state_dict())

    def _plan_again(self, params: ParamSet, owners_errors: Mapping[str, Any]) -> None:
        if self._overwrites is not None:
            self._saved_overwrites, self._overwrites = self._overwrites.state_dict(), None
        self._plan, self._flat = self._new_plan(params, self.rule), None
        self._replace_reducer(owners_errors)

    def _choose_topk(self, known: Statistics) -> None:
        if not self.rule.chooses_topk:
            return
        level = max(known.next_level(self.rule.level, self.topology.workers, self.steps), self._least_level)
        if level != self.rule.level:
            self.rule = replace(self.rule, level=level)
            self._plan_again(self._plan.params, self.reducer.state_dict())
            self._follow_overwrites()
        self.diagnostics["demo/topk"] = self.rule.topk

    @property
    def _least_level(self) -> int:
        """Only Adam's steps have been found to do well on the least topk."""
        if self.own is None or self.topology.workers == 1:
            return 0
        return 0 if all(traits.is_adam for traits in self.own.traits) else 1

    @override
    def _describe(self, params: Mapping[str, str]) -> dict[str, Any]:
        return super()._describe(params) | {"topk": self.rule.options.topk}  # which may change as the run goes

    @override
    def set_topology(self, topology: Topology) -> None:
        is_connected = topology.workers > 1 and (topology.workers, topology.intra_node.size) == self._connected_sizes
        kept = self.reducer.state_dict() if is_connected else {}
        super().set_topology(topology)
        if is_connected:
            self._replace_reducer(kept)

    def _replace_reducer(self, kept: Mapping[str, Any]) -> None:
        """Collective within the worker, whose ranks may now divide the tiles in another way."""
        topology = self.topology
        if not self.rule.takes_two_hops(topology.workers):
            self.reducer = AllGather(topology, self.traffic)
            return
        self.reducer = PacketTwoHops(topology, self.traffic, self._plan)
        if kept and self.steps:
            on_host = {index: {at: run.cpu() for at, run in runs.items()} for index, runs in kept["errors"].items()}
            self.reducer.load_state_dict({"errors": merge(topology.intra_node.all_gather_object(on_host))})

    @override
    def finish(self) -> None:
        if self._sent is None and self._loaded_packets is None:
            return
        self._stand_in.end(self.groups)
        with self.own.updating_outside_a_step() if self.own else nullcontext():
            if self._sent is not None:
                self._wait_and_apply(check=False, overwritten=self._drop_overwritten())
            if self._loaded_packets is not None:
                self.connect()
                self._apply_loaded_packets(self._drop_overwritten())

    @property
    @override
    def overflowed_elsewhere(self) -> bool:
        return self._headers.should_back_off(self.topology.world.rank)

    @property
    @override
    def step_was_skipped(self) -> bool:
        return super().step_was_skipped or self._headers.all_overflowed()

    @override
    def release_buffers(self) -> None:
        self._flat = None

    @override
    def fields_to_copy(self) -> dict[str, Any]:
        headers = ReceivedHeaders(self.rule.options.overlap, statistics=self._headers.statistics())
        return {
            **super().fields_to_copy(),
            "_loaded_packets": self._save_pending(),
            "_headers": headers,
            "_saved_overwrites": self._overwrites_to_save(),
        }

    @override
    def save(self) -> dict[str, Any]:
        self._settle_counts()
        absorb_aliases(self.state, self.rule, self.topology.intra_node)
        masters = self.own.masters.by_param if self.own else {}
        saved = checkpoint.save(self.rule, self.topology, tensors_of(self.groups), self.state, masters)
        saved |= {"level": self.rule.level, "statistics": list(self._headers.statistics())}
        saved["overwrites"] = {self.topology.intra_node.rank: self._overwrites_to_save()}  # as in every worker
        saved["stand_ins"] = {self.topology.world.rank: self._stand_in.changes}
        packets = self._save_pending()
        return saved if packets is None else {**saved, "in_flight": packets}

    @override
    def load(self, saved: Mapping[str, Any]) -> State:
        params = tensors_of(self.groups)
        checkpoint.check_compatible(saved, self.rule, params)
        sources = choose_sources(saved, self) if saved["shapes"] else []
        state, is_whole = checkpoint.load(saved, sources, self.rule, self.topology, params)
        if not is_whole and self.topology.worker in saved["workers"]:  # the others have been warned
            warn_of_partial(self)
        return state

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> State:
        params = ParamSet(self.groups, keep_empty=False).all
        state = adam.adopt(foreign, params) if self.rule.compression.normalizes else {}
        if not state and any(foreign.values()):
            warnings.warn("This optimizer state was not saved by DeMo, whose momentum starts from zero.", stacklevel=2)
        return state

    @override
    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        if self._sent is not None:
            self._sent.exchange.received()
        self._stand_in.end(self.groups)
        if self.own is not None:
            self.own.install(state)
        super().install(state, saved)
        self._forget_past_steps()
        add_aliases(self.state, self.rule, self.topology.intra_node)
        if saved is None:
            return
        if self.rule.chooses_topk and saved["level"] != self.rule.level:
            self.rule = replace(self.rule, level=saved["level"])
        if self.rule.update == "local_muon":
            self.rule = replace(self.rule, saved_hidden=adam.have_first_moment_only(ParamSet(self.groups).all, state))
        self._headers = ReceivedHeaders(self.rule.options.overlap, statistics=Statistics(*saved["statistics"]))
        self._saved_overwrites = saved["overwrites"].get(self.topology.intra_node.rank)
        changes = saved["stand_ins"].get(self.topology.world.rank)
        if changes and (saved["num_ranks"], saved["num_workers"]) == (self.topology.world.size, self.topology.workers):
            self._offer_stand_in(changes)
        if "in_flight" in saved:
            params, chunk = tensors_of(self.groups), self.rule.options.chunk
            self._loaded_packets = checkpoint.load_packets(saved, params, self.state, chunk, self.topology)

    def _gain(self, known: Statistics) -> float:
        return self.rule.options.gain or known.gain(self.topology.workers)

    def _catch_up(self) -> None:
        """Deal with what the last step or a load has left, and with any change in the parameters."""
        self._stand_in.end(self.groups)
        is_planned = self._overwrites is not None and self._plan.is_current(self.groups, self.state)
        overwritten = self._drop_overwritten() if is_planned else None
        self._check_headers()
        self._wait_and_apply(overwritten=overwritten)
        self.connect()
        if self._overwrites is None:
            overwritten = self._drop_overwritten()
        self._apply_loaded_packets(overwritten)
        self._settle_counts()

    def _follow_overwrites(self) -> None:
        if self._overwrites is None and self.rule.sends_steps:
            self._overwrites, self._saved_overwrites = Overwrites(self._plan, self._saved_overwrites), None

    def _overwrites_to_save(self) -> Any:
        return self._overwrites.state_dict() if self._overwrites else self._saved_overwrites or {}

    @torch.no_grad()
    def _drop_overwritten(self) -> Tensor | None:
        """Returns the parameters that packets in flight must leave alone. Collective within the worker."""
        self._follow_overwrites()
        if self._overwrites is None:
            return None
        with self.traffic.timing("compress_seconds", self._plan.device):
            is_dropped, first_writes = self._overwrites.drop(self._flat_state().buffers, self.steps)
        if isinstance(self.reducer, PacketTwoHops):
            if self._sent is not None:
                self._wait_for_network(self._sent)
            self.reducer.drop(is_dropped)
        if self._sent is None and self._loaded_packets is None:
            return None
        return self.topology.intra_node.sum_(first_writes) > 0

    def _share_second_moments(self, sent: _Sent) -> None:
        self._settle_counts()
        moments = self._inputs.second_moments(self._plan)
        if not moments:
            return
        self._wait_for_network(sent)
        # Ranks that are out of step would not all come. The check of the headers will say so.
        headers = sent.exchange.headers()[:, FINGERPRINT_AND_STEP]
        if (headers == headers[0]).all():
            second_moments.share(self, moments, self.rule.options.fused)

    def _new_plan(self, params: ParamSet, rule: DeMoRule) -> Plan:
        return Plan(params, rule, self.topology, self._inputs.weights_of)

    def _flat_state(self) -> FlatState:
        absorb_aliases(self.state, self.rule, self.topology.intra_node)
        if self._flat is None or not self._flat.backs(self.state):
            self._flat = FlatState(self._plan, self.state, self.topology.intra_node)
        return self._flat

    def _is_usable(self, overflowed: bool) -> Tensor | bool:
        """The gradient, as far as the inputs do not show it."""
        return not overflowed and (self.own is None or self.own.was_finite)

    def _new_packet(self, gradients: Mapping[int, GradInput], rates: list[tuple[float, float]], scaled: bool) -> Tensor:
        has_gradient = [index in gradients for index in self._plan.by_index]
        header = Header(self._fingerprint, self.steps, list(chain(*rates)), has_gradient, scaled=scaled)
        return self._plan.new_packet(header)

    def _complete_header(
        self, packet: Tensor, finite: Tensor, unsent: Tensor, gradients: Mapping[int, GradInput], flat: FlatState
    ) -> None:
        """Write the fields of the header that only the device knows, and note what was counted."""
        plan = self._plan
        packet[FINITE] = finite
        if self.topology.world.size > 1 and self._checksummed:
            weights = self._inputs.weights_of(self._checksummed_at(self.steps))
            packet[CHECKSUM] = checksum(weights).view(1).view(torch.uint8)
        sample = packet[plan.format.spare]
        if len(sample) and gradients:
            sketch = self._inputs.sketch(plan) if self.topology.workers > 1 else None
            sample.copy_(statistics.sample(sketch, unsent, finite))
        if self.rule.options.diagnostics and self.steps % _DIAGNOSTICS_EVERY == 0:
            self.diagnostics["demo/sent_share"] = plan.sent_share(packet, flat.buffers)
        counted = [entry for index, entry in zip(plan.by_index, flat.entries, strict=True) if index in gradients]
        self._counted = HostCopy(finite), counted
        if plan.device.type not in READS_LATE:
            self._settle_counts()

    def _settle_counts(self) -> None:
        """Take back the last gradients from the counts, if the device found them not finite."""
        if self._counted is not None:
            (finite, entries), self._counted = self._counted, None
            for entry in () if finite.wait() else entries:
                entry["step"] -= 1

    def _across_node(self, finite: Tensor, flat: FlatState | None) -> tuple[Tensor, Tensor]:
        """Whether the worker's whole gradient is finite, and at some steps its buffer's norm over its weights'."""
        sums, node = finite.new_zeros(3, dtype=torch.float32), self.topology.intra_node
        if flat is not None and self.rule.chooses_topk and self.steps % statistics.MEASURES_UNSENT_EVERY == 1:
            sums[1:] = self._plan.squared_norms(flat.buffers)
        elif node.size == 1:
            return finite, sums[1]
        sums[0] = ~finite
        if node.size > 1:
            self.traffic.add(node_bytes=AllReduce.cost(sums.nbytes, node.size).sent_bytes)
            node.sum_(sums)
        return sums[0] == 0, (sums[1] / sums[2]).sqrt()

    @contextmanager
    def _putting_back_on_failure(self, packet: Tensor, step: int) -> Iterator[None]:
        """What does not arrive stays in the buffer, for a checkpoint or for a later exchange."""
        try:
            yield
        except RuntimeError:
            for compressor, body in self._plan.bodies_in(packet):
                compressor.put_back(body, self._flat_state().buffers, step)
            raise

    def _wait_for_network(self, sent: _Sent) -> None:
        pending, self._sent = self._sent, None  # so that a packet is put back only once
        with self._putting_back_on_failure(sent.exchange.payload, sent.step):
            sent.exchange.received()
        self._sent = pending

    def _send(self, packet: Tensor) -> PendingExchange:
        plan = self._plan
        if self._enclosure is None:
            return self.reducer.start(packet, plan.worker_bytes, shared=plan.own_at)
        enclosed = self._enclosure.read().to(plan.device)
        size = len(enclosed)
        nbytes = plan.worker_bytes + size * self.topology.intra_node.size
        exchange = self.reducer.start(torch.cat([packet, enclosed]), nbytes, shared=plan.own_at)
        self._enclosure.received = lambda: exchange.received()[0, -size:]
        self._enclosure.is_late = self.rule.options.overlap
        return exchange

    def _receive(self, exchange: PendingExchange) -> tuple[Tensor, Bodies]:
        """Every rank's header, in rank order, and the bodies that this rank applies."""
        plan, reducer = self._plan, self.reducer
        own, shares, _, headers = reducer.wait(exchange)
        rows = Bodies(plan.shares.join(shares[..., plan.format.size :]), own[:, plan.own_at : plan.packet_bytes])
        return headers[..., : plan.format.size].transpose(0, 1).flatten(0, 1), rows.rows(reducer.terms)

    @torch.no_grad()
    def _update(self, plan: Plan, bodies: Bodies, rates: Tensor, step: int, overwritten: Tensor | None) -> None:
        with self.traffic.timing("compress_seconds", plan.device):
            plan.update(bodies, rates if overwritten is None else rates * ~overwritten.unsqueeze(1), self.groups, step)
            self._note_weights()
        self._broadcast_matrices(plan)

    def _note_weights(self) -> None:
        if self._overwrites is not None:
            self._overwrites.note_weights()

    def _broadcast_matrices(self, plan: Plan) -> None:
        node = self.topology.intra_node
        for place, slots in enumerate(plan.matrices):
            with self.traffic.timing("wait_seconds", plan.device):
                node.broadcast([slot.tensor for slot in slots], source=place)
            if place == node.rank:
                self.traffic.add(node_bytes=(node.size - 1) * sum(slot.tensor.nbytes for slot in slots))

    def _save_pending(self) -> checkpoint.SavedPackets | None:
        sent = self._sent
        if sent is None:
            return self._loaded_packets
        return checkpoint.save_packets(sent.exchange, self.reducer, sent.step, self._plan, self.topology)

    def _apply_loaded_packets(self, overwritten: Tensor | None) -> None:
        saved = self._loaded_packets
        if saved is None:
            return
        rule, self._loaded_packets = checkpoint.rule_for_packets(saved, self.rule), None
        plan = self._plan if rule is self.rule else self._new_plan(self._plan.params, rule)
        self._update(plan, *checkpoint.unpack_packets(saved, plan, self.topology), saved["step"], overwritten)
        samples = saved["samples"].clone()
        self.topology.intra_node.broadcast([samples])
        known = self._headers.statistics().after(samples, saved["step"])
        self._headers = ReceivedHeaders(self.rule.options.overlap, saved["skipped"], known)

    def _announce(self, description: dict[str, Any]) -> None:
        """Tell of new parameters in a packet of the old size, which a rank that has none can pair with."""
        plan = self._plan

        def send() -> PendingExchange:
            self._across_node(torch.zeros((), dtype=torch.bool, device=plan.device), None)
            return self._send(plan.new_packet(Header(fingerprint(description))))

        if len({header.fingerprint for header in plan.format.read(self._receive(send())[0])}) > 1:
            # Go through what the others do before they read these headers.
            self._broadcast_matrices(plan)
            if self.rule.options.overlap and plan.device.type in READS_LATE:
                send().received()
            self._lock_step.require_same(description)

    def _check_headers(self) -> None:
        """If they show that the ranks were out of step, no weight has changed."""
        unchecked = self._headers.take()
        if unchecked is None:
            return
        (step, headers), topology = unchecked, self.topology
        self._lock_step.require_in_step(headers, self._description)
        dropped = [worker for worker, header in enumerate(headers[:: topology.intra_node.size]) if not header.finite]
        self._lock_step.note_dropped(dropped, step, any(header.scaled for header in headers))
        used = "the mean learning rate and rank 0's decay" if self.rule.sends_steps else "rank 0's"
        self._lock_step.rates_differ(headers, "learning rates or weight decays", used)
        param = self._checksummed_at(step) if self._checksummed else None
        if param is not None and self._lock_step.weights_differ(headers, param, step):
            with self.traffic.timing("wait_seconds", self._plan.device):
                topology.replicas_of(param.is_sharded).broadcast([self._inputs.weights_of(param)])
            self._note_weights()
            held = param.tensor if topology.intra_node.size > 1 else local(param.tensor)
            moved = held.numel() * held.element_size() * (topology.workers > 1)
            self.traffic.add(sent_bytes=moved, received_bytes=moved)

    def _checksummed_at(self, step: int) -> Param:
        return self._checksummed[step % len(self._checksummed)]
