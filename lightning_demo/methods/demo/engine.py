"""One rank's side of DeMo."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.compression.compressor import GradInput
from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo import checkpoint, shortfalls
from lightning_demo.methods.demo.gain import gain_of, sample_signs, smoothed
from lightning_demo.methods.demo.headers import ReceivedHeaders
from lightning_demo.methods.demo.moments import absorb_aliases, add_aliases
from lightning_demo.methods.demo.plan import Bodies, Plan, weights_in_model
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.demo.state import FlatState, adopt
from lightning_demo.methods.demo.two_hops import PacketTwoHops
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.shards import local
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync.checkpoint import choose_sources, merge, warn_of_partial
from lightning_demo.sync.engine import ENCLOSED_SHARE, Engine
from lightning_demo.sync.header import CHECKSUM, FINITE, Header, fingerprint
from lightning_demo.sync.params import Entry, Param, ParamSet, State, describe, refuse_muon_on_shards, tensors_of
from lightning_demo.sync.reducers import AllGather, AllReduce, PendingExchange

# On these devices a step's headers are read at the start of the next, so that the host can run ahead.
READS_LATE = ("cuda",)
_DIAGNOSTICS_EVERY = 10  # steps; they read all of the momentum, and wait for the device


class _Sent(NamedTuple):
    exchange: PendingExchange
    step: int
    scaled: bool  # on this rank


class DeMoEngine(Engine):
    rule: DeMoRule
    rule_class = DeMoRule

    def __init__(self, optimizer: Optimizer, rule: DeMoRule, topology: Topology) -> None:
        self._connected_sizes = (1, 1)  # the workers, and the ranks in each
        super().__init__(optimizer, rule, topology)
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

    @override
    def _step(self, overflowed: bool, scaled: bool) -> None:
        """One step of DeMo. ``TileCompressor`` computes it, and tests/helpers/reference_demo.py is its plain twin."""
        gain = self._gain()
        self._catch_up()
        plan, flat, step = self._plan, self._flat_state(), self.steps

        with self.traffic.timing("compress_seconds", plan.device):
            # G is this worker's gradient. If any part of it is not finite, the whole worker sits the step out.
            gradients = {} if overflowed else self._take_gradients(flat.entries, gain)
            inputs, packet = plan.inputs(gradients), self._new_packet(gradients, scaled)
            finite = self._true_across_node(plan.all_finite(inputs) & (not overflowed))

            # Under "adam", G <- lr * gain * damp(G / sqrt(V)). "local_muon" orthogonalises most tiles instead.
            # M <- beta M + G;  Q = topk(T M);  M <- M - alpha T^-1 Q
            for compressor, body in plan.bodies_in(packet):
                compressor.compress(body, flat.buffers, inputs[compressor.layout], finite, step)
            self._complete_header(packet, finite, gradients, flat)

        # Every worker gets every Q, or in two hops their mean, compressed once more.
        with self._putting_back_on_failure(packet, step):
            self._sent = _Sent(self._send(packet), step, scaled)
        self.traffic.add(
            ddp_bytes=self.expected_bytes()[1], packet_bytes=plan.worker_bytes, bf16_bytes=2 * plan.elements
        )

        # X <- (1 - decay) X - step size * phi(T^-1 mean(Q)), now or at the start of the next step.
        if not self.rule.options.overlap:
            self._wait_and_apply()

    def _wait_and_apply(self, check: bool = True) -> None:
        if (sent := self._sent) is None:
            return
        plan, self._sent = self._plan, None
        with self._putting_back_on_failure(sent.exchange.payload, sent.step):
            headers, bodies, own = self._receive(sent.exchange)
        self._headers.add(headers, plan.format, self.topology.workers, sent.step, sent.scaled)
        self._update(plan, bodies, own, plan.rates_to_apply(headers), sent.step)
        if check and plan.device.type not in READS_LATE:
            self._check_headers()

    @property
    def packet_bytes(self) -> int:
        """A worker's: the sum over its ranks."""
        return self._plan.worker_bytes

    @override
    def expected_bytes(self) -> tuple[float, float]:
        plan, workers = self._plan, self.topology.workers
        ours = self.reducer.cost(plan.worker_bytes, workers, plan.header_bytes)
        return ours.sent_bytes, AllReduce.cost(plan.gradient_bytes, workers).sent_bytes

    @property
    @override
    def takes_two_hops(self) -> bool:
        return self.rule.takes_two_hops(self.topology.workers)

    @property
    @override
    def receives_late(self) -> bool:
        return self.rule.options.overlap

    @override
    def known_shortfall(self) -> str:
        has_adams_rate = self.rule.sends_steps and self.rule.family != "muon"
        return shortfalls.for_adam(self.groups) if has_adams_rate else ""

    @override
    def room_to_enclose(self) -> int:
        to_each_worker = self.expected_bytes()[0] / max(self.topology.workers - 1, 1) or self._plan.worker_bytes
        return int(ENCLOSED_SHARE * to_each_worker / self.topology.intra_node.size)

    @override
    def connect(self, broadcast: bool = True) -> None:
        """Follow any change in the parameters, and check that all ranks made the same one."""
        topology = self.topology
        is_new = (sizes := (topology.workers, topology.intra_node.size)) != self._connected_sizes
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
            for param in params.all if broadcast else ():
                topology.replicas_of(param.is_sharded).broadcast([local(param.tensor)])
        else:
            self._wait_and_apply()
            self._check_headers()
            if description != self._description and topology.world.size > 1:
                self._announce(description)
        self._description, self._fingerprint = description, fingerprint(description)
        self._connected_sizes, self._checksummed = sizes, list(filter(self._is_checksummed, params.trainable + frozen))
        self._plan, self._flat = self._new_plan(params, self.rule), None
        self._replace_reducer({} if is_new else self.reducer.state_dict())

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
        if not self.takes_two_hops:
            self.reducer = AllGather(topology, self.traffic)
            return
        self.reducer = PacketTwoHops(topology, self.traffic, self._plan)
        if kept and self.steps:
            on_host = {index: {at: run.cpu() for at, run in runs.items()} for index, runs in kept["errors"].items()}
            self.reducer.load_state_dict({"errors": merge(topology.intra_node.all_gather_object(on_host))})

    @override
    def finish(self) -> None:
        self._wait_and_apply(check=False)
        if self._loaded_packets is not None:
            self.connect()
            self._apply_loaded_packets()

    @property
    @override
    def overflowed_elsewhere(self) -> bool:
        return self._headers.should_back_off(self.topology.world.rank)

    @property
    @override
    def step_was_skipped(self) -> bool:
        return self._headers.all_overflowed()

    @override
    def release_buffers(self) -> None:
        self._flat = None

    @override
    def fields_to_copy(self) -> dict[str, Any]:
        return {**super().fields_to_copy(), "_loaded_packets": self._save_pending()}

    @override
    def save(self) -> dict[str, Any]:
        self._settle_counts()
        absorb_aliases(self.state, self.rule, self.topology.intra_node)
        saved = checkpoint.save(self.rule, self.topology, tensors_of(self.groups), self.state)
        saved["agreement"] = list(self._headers.agreement())
        return saved if (packets := self._save_pending()) is None else {**saved, "in_flight": packets}

    @override
    def load(self, saved: Mapping[str, Any]) -> State:
        checkpoint.check_compatible(saved, checkpoint.rule_to_resume(saved, self.rule), tensors_of(self.groups))
        return self._load_state(saved, choose_sources(saved, self) if saved["shapes"] else [])

    def _load_state(self, saved: Mapping[str, Any], sources: Sequence[Mapping[int, Any]]) -> State:
        rule = checkpoint.rule_to_resume(saved, self.rule)
        state, is_whole = checkpoint.load(saved, sources, rule, self.topology, tensors_of(self.groups))
        if not is_whole:
            warn_of_partial(self)
        return state

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> State:
        return adopt(foreign, self.rule, ParamSet(self.groups, keep_empty=False).all)

    @override
    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        if self._sent is not None:
            self._sent.exchange.received()
        super().install(state, saved)
        if saved is not None and (rule := checkpoint.rule_to_resume(saved, self.rule)) is not self.rule:
            self.rule = rule
            warnings.warn(
                "The DeMo checkpoint was trained with update='muon', so the run goes on with that rule. To use"
                " update='local_muon', which is the default for Muon, load the weights alone.",
                stacklevel=2,
            )
        self._forget_past_steps()
        add_aliases(self.state, self.rule, self.topology.intra_node)
        if saved is None:
            return
        if saved["version"] == 1:
            saved = checkpoint.upgrade_format_1(saved, self.rule, self.groups, self.state)
        self._headers = ReceivedHeaders(self.rule.options.overlap, agreement=tuple(saved["agreement"]))
        if "in_flight" in saved:
            params, chunk = tensors_of(self.groups), self.rule.options.chunk
            self._loaded_packets = checkpoint.load_packets(saved, params, self.state, chunk, self.topology)

    def _gain(self) -> float:
        """From the headers that arrived before this step, so that it is the same on every device and after a load."""
        return self.rule.options.gain or gain_of(self._headers.agreement(), self.topology.workers)

    def _weights_of(self, param: Param) -> Tensor:
        return weights_in_model(param)

    def _is_checksummed(self, param: Param) -> bool:
        return True

    def _rates(self, group_index: int) -> tuple[float, float]:
        return self.rule.rates(self.groups[group_index])

    def _catch_up(self) -> None:
        """Deal with what the last step or a load has left, and with any change in the parameters."""
        self._check_headers()
        self._wait_and_apply()
        self.connect()
        self._apply_loaded_packets()
        self._settle_counts()

    def _new_plan(self, params: ParamSet, rule: DeMoRule) -> Plan:
        return Plan(params, rule, self.topology, self._weights_of)

    def _flat_state(self) -> FlatState:
        absorb_aliases(self.state, self.rule, self.topology.intra_node)
        if self._flat is None or not self._flat.backs(self.state):
            self._flat = FlatState(self._plan, self.state, self.topology.intra_node)
        return self._flat

    def _take_gradients(self, entries: list[Entry], gain: float) -> dict[int, GradInput]:
        conditioning, gradients = [self.rule.conditioning(group, gain) for group in self.groups], {}
        for param, entry in zip(self._plan.params.trainable, entries, strict=True):
            # At a learning rate of zero, what waits in the momentum must not move the weights either.
            if (gradient := param.dense_gradient()) is not None and (how := conditioning[param.group_index]).scale:
                entry["step"] += 1
                if param.index in self._plan.orthogonalized:
                    how = self.rule.conditioning_to_orthogonalize(param, how)
                gradients[param.index] = GradInput(gradient, how, entry["step"])
        return gradients

    def _new_packet(self, gradients: Mapping[int, GradInput], scaled: bool) -> Tensor:
        rates = [rate for number in range(len(self.groups)) for rate in self._rates(number)]
        has_gradient = [index in gradients for index in self._plan.by_index]
        return self._plan.new_packet(Header(self._fingerprint, self.steps, rates, has_gradient, scaled=scaled))

    def _complete_header(
        self, packet: Tensor, finite: Tensor, gradients: Mapping[int, GradInput], flat: FlatState
    ) -> None:
        """Write the fields of the header that only the device knows, and note what was counted."""
        plan = self._plan
        packet[FINITE] = finite
        if self.topology.world.size > 1 and self._checksummed:
            packet[CHECKSUM] = checksum(self._weights_of(self._checksummed_at(self.steps))).view(1).view(torch.uint8)
        if self.topology.workers > 1 and len(sample := packet[plan.format.spare]) and gradients:
            sample.copy_(sample_signs(plan.params.trainable, self.steps) * finite)
        if self.rule.options.diagnostics and self.steps % _DIAGNOSTICS_EVERY == 0:
            self.diagnostics = {"demo/sent_share": plan.sent_share(packet, flat.buffers)}
        self._counted = HostCopy(finite), list(compress(flat.entries, (i in gradients for i in plan.by_index)))
        if plan.device.type not in READS_LATE:
            self._settle_counts()

    def _settle_counts(self) -> None:
        """Take back the last gradients from the counts, if the device found them not finite."""
        if self._counted is not None:
            (finite, entries), self._counted = self._counted, None
            for entry in () if finite.wait() else entries:
                entry["step"] -= 1

    def _true_across_node(self, flag: Tensor) -> Tensor:
        if (node := self.topology.intra_node).size == 1:
            return flag
        self.traffic.add(node_bytes=AllReduce.cost(4, node.size).sent_bytes)
        return node.sum_(flag.to(torch.int32).view(1))[0] == node.size

    @contextmanager
    def _putting_back_on_failure(self, packet: Tensor, step: int) -> Iterator[None]:
        """What does not arrive stays in the momentum, for a checkpoint or for a later exchange."""
        try:
            yield
        except RuntimeError:
            for compressor, body in self._plan.bodies_in(packet):
                compressor.put_back(body, self._flat_state().buffers, step)
            raise

    def _send(self, packet: Tensor) -> PendingExchange:
        plan = self._plan
        if self.enclose is None:
            return self.reducer.start(packet, plan.worker_bytes, shared=plan.own_at)
        size = len(enclosure := self.enclose().to(plan.device))
        nbytes = plan.worker_bytes + size * self.topology.intra_node.size
        exchange = self.reducer.start(torch.cat([packet, enclosure]), nbytes, shared=plan.own_at)
        self.enclosed = lambda: exchange.received()[0, -size:]
        return exchange

    def _receive(self, exchange: PendingExchange) -> tuple[Tensor, Bodies, Bodies]:
        """Every rank's header, in rank order, the bodies that this rank applies, and those that its worker sent."""
        plan, reducer = self._plan, self.reducer
        own, shares, _, headers = reducer.wait(exchange)
        rows = Bodies(plan.shares.join(shares[..., plan.format.size :]), own[:, plan.own_at : plan.packet_bytes])
        sent = rows.rows(slice(reducer.sent_row, reducer.sent_row + 1))
        return headers[..., : plan.format.size].transpose(0, 1).flatten(0, 1), rows.rows(reducer.terms), sent

    @torch.no_grad()
    def _update(self, plan: Plan, bodies: Bodies, sent: Bodies, rates: Tensor, step: int) -> None:
        with self.traffic.timing("compress_seconds", plan.device):
            plan.update(bodies, rates, self.groups, step)
        self._broadcast_matrices(plan)

    def _broadcast_matrices(self, plan: Plan) -> None:
        node = self.topology.intra_node
        for place, slots in enumerate(plan.matrices):
            with self.traffic.timing("wait_seconds", plan.device):
                node.broadcast([slot.tensor for slot in slots], source=place)
            if place == node.rank:
                self.traffic.add(node_bytes=(node.size - 1) * sum(slot.tensor.nbytes for slot in slots))

    def _save_pending(self) -> checkpoint.SavedPackets | None:
        if (sent := self._sent) is None:
            return self._loaded_packets
        return checkpoint.save_packets(sent.exchange, self.reducer, sent.step, self._plan, self.topology)

    def _apply_loaded_packets(self) -> None:
        if (saved := self._loaded_packets) is None:
            return
        rule, self._loaded_packets = checkpoint.rule_for_packets(saved, self.rule), None
        plan = self._plan if rule is self.rule else self._new_plan(self._plan.params, rule)
        self._update(plan, *checkpoint.unpack_packets(saved, plan, self.topology), saved["step"])
        latest = torch.tensor(saved["agreement"], dtype=torch.float64, device=plan.device)
        self.topology.intra_node.broadcast([latest])
        agreement = smoothed(self._headers.agreement(), (latest[0].item(), latest[1].item()))
        self._headers = ReceivedHeaders(self.rule.options.overlap, saved["skipped"], agreement)

    def _announce(self, description: dict[str, Any]) -> None:
        """Tell of new parameters in a packet of the old size, which a rank that has none can pair with."""
        plan = self._plan

        def send() -> PendingExchange:
            self._true_across_node(torch.zeros((), dtype=torch.bool, device=plan.device))
            return self._send(plan.new_packet(Header(fingerprint(description))))

        if len({header.fingerprint for header in plan.format.read(self._receive(send())[0])}) > 1:
            # Go through what the others do before they read these headers.
            self._broadcast_matrices(plan)
            if self.rule.options.overlap and plan.device.type in READS_LATE:
                send().received()
            self._lock_step.require_same(description)

    def _check_headers(self) -> None:
        """If they show that the ranks were out of step, no weight has changed."""
        if (unchecked := self._headers.take()) is None:
            return
        (step, headers), topology = unchecked, self.topology
        self._lock_step.require_in_step(headers, self._description)
        dropped = [worker for worker, header in enumerate(headers[:: topology.intra_node.size]) if not header.finite]
        self._lock_step.note_dropped(dropped, step, any(header.scaled for header in headers))
        used = "the mean learning rate and rank 0's decay" if self.rule.sends_steps else "rank 0's"
        self._lock_step.rates_differ(headers, "learning rates or weight decays", used)
        if self._checksummed and self._lock_step.weights_differ(headers, param := self._checksummed_at(step), step):
            with self.traffic.timing("wait_seconds", self._plan.device):
                topology.replicas_of(param.is_sharded).broadcast([self._weights_of(param)])
            held = param.tensor if topology.intra_node.size > 1 else local(param.tensor)
            moved = held.numel() * held.element_size() * (topology.workers > 1)
            self.traffic.add(sent_bytes=moved, received_bytes=moved)

    def _checksummed_at(self, step: int) -> Param:
        return self._checksummed[step % len(self._checksummed)]
