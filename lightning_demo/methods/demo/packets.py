"""A packet's way, from its header through the exchange to the update of the weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from lightning_demo.compression.inputs import GradInput
from lightning_demo.methods.demo import checkpoint, statistics
from lightning_demo.methods.demo.headers import ReceivedHeaders
from lightning_demo.methods.demo.inputs import DeMoHolder, Inputs
from lightning_demo.methods.demo.plan import Bodies, Plan
from lightning_demo.methods.demo.state import FlatState
from lightning_demo.methods.demo.statistics import Statistics
from lightning_demo.methods.demo.two_hops import PacketTwoHops
from lightning_demo.methods.demo.workspace import Workspace
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.shards import local
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync.enclosure import CurrentStep
from lightning_demo.sync.header import (
    CHECKSUM,
    FINGERPRINT_AND_STEP,
    FINITE,
    Header,
    LockStep,
    fingerprint,
)
from lightning_demo.sync.params import Entry, Param
from lightning_demo.sync.reducers import AllReduce, PendingExchange

# On these devices a step's headers are read at the start of the next, so that the host can run ahead.
READS_LATE = ("cuda",)
_DIAGNOSTICS_EVERY = 10  # steps; they read all of the momentum, and wait for the device


class Sent(NamedTuple):
    exchange: PendingExchange
    step: int
    scaled: bool  # on this rank


class Packets:
    """At most one step's packets are pending: they are in flight, or were when a checkpoint was saved."""

    def __init__(
        self, engine: DeMoHolder, space: Workspace, inputs: Inputs, lock_step: LockStep, current: CurrentStep
    ) -> None:
        self._engine: DeMoHolder = proxy(engine)
        self._space, self._inputs, self._lock_step, self._current = space, inputs, lock_step, current
        self.agree_on({}, [])
        self._sent: Sent | None = None
        self.record: Callable[[Mapping[str, Any]], None] | None = None
        self.start_again()

    def agree_on(self, description: dict[str, Any], checksummed: list[Param]) -> None:
        """The ``checksummed`` parameters take turns to be compared between ranks."""
        self.description, self._fingerprint, self._checksummed = description, fingerprint(description), checksummed

    def start_again(self, known: Statistics | None = None, loaded: checkpoint.SavedPackets | None = None) -> None:
        """Forget the past steps."""
        if self._sent is not None:
            self._sent.exchange.received()
        self._sent, self.loaded = None, loaded
        self._counted: tuple[HostCopy, list[Entry]] | None = None  # the finite flag, and whose gradients it is about
        self.headers = ReceivedHeaders(late=self._engine.rule.options.overlap, statistics=known)

    @property
    def are_in_flight(self) -> bool:
        return self._sent is not None

    def all_overflowed(self) -> bool:
        return self.headers.all_overflowed()

    def should_back_off(self) -> bool:
        return self.headers.should_back_off(self._engine.topology.world.rank)

    def new_packet(self, gradients: Mapping[int, GradInput], rates: list[tuple[float, float]], scaled: bool) -> Tensor:
        has_gradient = [index in gradients for index in self._space.plan.by_index]
        header = Header(self._fingerprint, self._engine.steps, list(chain(*rates)), has_gradient, scaled=scaled)
        return self._space.plan.new_packet(header)

    def across_node(self, finite: Tensor, flat: FlatState | None) -> tuple[Tensor, Tensor]:
        """Whether the worker's whole gradient is finite, and at some steps its buffer's norm over its weights'."""
        sums, node = finite.new_zeros(3, dtype=torch.float32), self._engine.topology.intra_node
        measures = self._engine.rule.chooses_topk and self._engine.steps % statistics.MEASURES_UNSENT_EVERY == 1
        if flat is not None and measures:
            sums[1:] = self._space.plan.squared_norms(flat.buffers)
        elif node.size == 1:
            return finite, sums[1]
        sums[0] = ~finite
        if node.size > 1:
            self._engine.traffic.add(node_bytes=AllReduce.cost(sums.nbytes, node.size).sent_bytes)
            node.sum_(sums)
        return sums[0] == 0, (sums[1] / sums[2]).sqrt()

    def complete_header(
        self, packet: Tensor, finite: Tensor, unsent: Tensor, gradients: Mapping[int, GradInput], flat: FlatState
    ) -> None:
        """Write the fields of the header that only the device knows, and note what was counted."""
        plan = self._space.plan
        packet[FINITE] = finite
        if self._engine.topology.world.size > 1 and self._checksummed:
            weights = self._inputs.weights_of(self._checksummed_at(self._engine.steps))
            packet[CHECKSUM] = checksum(weights).view(1).view(torch.uint8)
        sample = packet[plan.format.spare]
        if len(sample) and gradients:
            sketch = self._inputs.sketch(plan) if self._engine.topology.workers > 1 else None
            sample.copy_(statistics.sample(sketch, unsent, finite))
        if self._engine.rule.options.diagnostics and self._engine.steps % _DIAGNOSTICS_EVERY == 0:
            self._engine.diagnostics["demo/sent_share"] = plan.sent_share(packet, flat.buffers)
        counted = [entry for index, entry in zip(plan.by_index, flat.entries, strict=True) if index in gradients]
        self._counted = HostCopy(finite), counted
        if plan.device.type not in READS_LATE:
            self.settle_counts()

    def settle_counts(self) -> None:
        """Take back the last gradients from the counts, if the device found them not finite."""
        if self._counted is not None:
            (finite, entries), self._counted = self._counted, None
            for entry in () if finite.wait() else entries:
                entry["step"] -= 1

    def send(self, packet: Tensor, scaled: bool) -> Sent:
        step = self._engine.steps
        with self._putting_back_on_failure(packet, step):
            self._sent = Sent(self._start_exchange(packet), step, scaled)
        return self._sent

    def are_in_step(self, sent: Sent) -> bool:
        """Whether all workers sent theirs at the same step, with the same settings. It waits for the network."""
        self._wait_for_network(sent)
        headers = sent.exchange.headers()[:, FINGERPRINT_AND_STEP]
        return bool((headers == headers[0]).all())

    def wait_and_apply(self, check: bool = True, overwritten: Tensor | None = None) -> None:
        sent = self._sent
        if sent is None:
            return
        plan, self._sent = self._space.plan, None
        with self._putting_back_on_failure(sent.exchange.payload, sent.step):
            headers, bodies = self._receive(sent.exchange)
        self.check_headers()  # of the step before, if its packets were late and these are not
        self.headers.add(headers, plan.format, self._engine.topology.workers, sent.step, sent.scaled)
        self._update(plan, bodies, plan.rates_to_apply(headers), sent.step, overwritten)
        if check and plan.device.type not in READS_LATE:
            self.check_headers()

    def check_headers(self) -> None:
        """If they show that the ranks were out of step, no weight has changed."""
        unchecked = self.headers.take()
        if unchecked is None:
            return
        (step, headers), topology = unchecked, self._engine.topology
        self._lock_step.require_in_step(headers, self.description)
        dropped = [worker for worker, header in enumerate(headers[:: topology.intra_node.size]) if not header.finite]
        self._lock_step.note_dropped(dropped, step, any(header.scaled for header in headers))
        used = "the mean learning rate and rank 0's decay" if self._engine.rule.sends_steps else "rank 0's"
        self._lock_step.rates_differ(headers, "learning rates or weight decays", used)
        param = self._checksummed_at(step) if self._checksummed else None
        if param is not None and self._lock_step.weights_differ(headers, param, step):
            with self._engine.traffic.timing("wait_seconds", self._space.plan.device):
                topology.replicas_of(param.is_sharded).broadcast([self._inputs.weights_of(param)])
            self._space.note_weights()
            held = param.tensor if topology.intra_node.size > 1 else local(param.tensor)
            moved = held.numel() * held.element_size() * (topology.workers > 1)
            self._engine.traffic.add(sent_bytes=moved, received_bytes=moved)

    @torch.no_grad()
    def drop_overwritten(self) -> Tensor | None:
        """Returns the parameters that packets in flight must leave alone. Collective within the worker."""
        self._space.follow_overwrites()
        if self._space.overwrites is None:
            return None
        with self._engine.traffic.timing("compress_seconds", self._space.plan.device):
            is_dropped, first_writes = self._space.overwrites.drop(self._space.flat_state().buffers, self._engine.steps)
        if isinstance(self._space.reducer, PacketTwoHops):
            if self._sent is not None:
                self._wait_for_network(self._sent)
            self._space.reducer.drop(is_dropped)
        if self._sent is None and self.loaded is None:
            return None
        return self._engine.topology.intra_node.sum_(first_writes) > 0

    def save_pending(self) -> checkpoint.SavedPackets | None:
        sent = self._sent
        if sent is None:
            return self.loaded
        space = self._space
        return checkpoint.save_packets(sent.exchange, space.reducer, sent.step, space.plan, self._engine.topology)

    def apply_loaded(self, overwritten: Tensor | None) -> None:
        saved = self.loaded
        if saved is None:
            return
        rule, self.loaded = checkpoint.rule_for_packets(saved, self._engine.rule), None
        plan = self._space.plan if rule is self._engine.rule else self._space.new_plan(self._space.plan.params, rule)
        self._update(plan, *checkpoint.unpack_packets(saved, plan, self._engine.topology), saved["step"], overwritten)
        samples = saved["samples"].clone()
        self._engine.topology.intra_node.broadcast([samples])
        known = self.headers.statistics().after(samples, saved["step"])
        self.headers = ReceivedHeaders(self._engine.rule.options.overlap, saved["skipped"], known)

    def replay(self, update: Mapping[str, Any]) -> None:
        """Unless the other rank's parameters have changed since this one loaded its state."""
        plan = self._space.plan
        if update["fingerprint"] == self._fingerprint:
            bodies = Bodies(*(each.to(plan.device) for each in update["bodies"]))
            plan.update(bodies, update["rates"].to(plan.device), self._engine.groups, update["step"])

    def announce(self, description: dict[str, Any]) -> None:
        """Tell of new parameters in a packet of the old size, which a rank that has none can pair with."""
        plan = self._space.plan

        def send() -> PendingExchange:
            self.across_node(torch.zeros((), dtype=torch.bool, device=plan.device), None)
            return self._start_exchange(plan.new_packet(Header(fingerprint(description))))

        if len({header.fingerprint for header in plan.format.read(self._receive(send())[0])}) > 1:
            # Go through what the others do before they read these headers.
            self._broadcast_matrices(plan)
            if self._engine.rule.options.overlap and plan.device.type in READS_LATE:
                send().received()
            self._lock_step.require_same(description)

    def _start_exchange(self, packet: Tensor) -> PendingExchange:
        engine, plan, reducer = self._engine, self._space.plan, self._space.reducer
        enclosure = self._current.enclosure
        if enclosure is None:
            return reducer.start(packet, plan.worker_bytes, shared=plan.own_at)
        enclosed = enclosure.read(engine.steps).to(plan.device)
        size = len(enclosed)
        nbytes = plan.worker_bytes + size * engine.topology.intra_node.size
        exchange = reducer.start(torch.cat([packet, enclosed]), nbytes, shared=plan.own_at)
        enclosure.deliver(lambda: exchange.received()[0, -size:], is_late=engine.rule.options.overlap)
        return exchange

    @contextmanager
    def _putting_back_on_failure(self, packet: Tensor, step: int) -> Iterator[None]:
        """What does not arrive stays in the buffer, for a checkpoint or for a later exchange."""
        try:
            yield
        except RuntimeError:
            for compressor, body in self._space.plan.bodies_in(packet):
                compressor.put_back(body, self._space.flat_state().buffers, step)
            raise

    def _wait_for_network(self, sent: Sent) -> None:
        pending, self._sent = self._sent, None  # so that a packet is put back only once
        with self._putting_back_on_failure(sent.exchange.payload, sent.step):
            sent.exchange.received()
        self._sent = pending

    def _receive(self, exchange: PendingExchange) -> tuple[Tensor, Bodies]:
        """Every rank's header, in rank order, and the bodies that this rank applies."""
        plan, reducer = self._space.plan, self._space.reducer
        own, shares, _, headers = reducer.wait(exchange)
        rows = Bodies(plan.shares.join(shares[..., plan.format.size :]), own[:, plan.own_at : plan.packet_bytes])
        return headers[..., : plan.format.size].transpose(0, 1).flatten(0, 1), rows.rows(reducer.terms)

    @torch.no_grad()
    def _update(self, plan: Plan, bodies: Bodies, rates: Tensor, step: int, overwritten: Tensor | None) -> None:
        with self._engine.traffic.timing("compress_seconds", plan.device):
            rates = rates if overwritten is None else rates * ~overwritten.unsqueeze(1)
            self._space.note_weights(plan.update(bodies, rates, self._engine.groups, step))
        self._broadcast_matrices(plan)
        if self.record is not None and plan is self._space.plan:
            meaning = {"fingerprint": self._fingerprint, "level": plan.rule.level}
            self.record({**meaning, "bodies": bodies, "rates": rates, "step": step})

    def _broadcast_matrices(self, plan: Plan) -> None:
        node = self._engine.topology.intra_node
        for place, slots in enumerate(plan.matrices):
            with self._engine.traffic.timing("wait_seconds", plan.device):
                node.broadcast([slot.tensor for slot in slots], source=place)
            if place == node.rank:
                self._engine.traffic.add(node_bytes=(node.size - 1) * sum(slot.tensor.nbytes for slot in slots))

    def _checksummed_at(self, step: int) -> Param:
        return self._checksummed[step % len(self._checksummed)]
