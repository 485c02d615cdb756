"""One rank's side of a DeMo step: compress, exchange, check, update."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.communicator import HostCopy, checksum
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import ring_all_reduce_bytes
from lightning_demo.optim.checkpoint import choose_sources, warn_of_partial
from lightning_demo.optim.demo import adoption, checkpoint, diagnostics, in_flight
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.exchange import Exchange, copy_from_first
from lightning_demo.optim.demo.header import Header
from lightning_demo.optim.demo.in_flight import Flight
from lightning_demo.optim.demo.members import Member, Roster
from lightning_demo.optim.demo.overflow import Overflow
from lightning_demo.optim.demo.plan import Bodies, Plan
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.state import Buffers, redistribute
from lightning_demo.optim.engine import Engine, Groups, OptimizerState, fingerprint
from lightning_demo.optim.shards import is_dtensor, local

# On these devices a step's headers are read at the start of the next, so that the host can run ahead.
READS_LATE = ("cuda",)


class _Unread(NamedTuple):
    headers: HostCopy
    step: int
    scaled: bool  # on this rank


class DeMoEngine(Engine):
    def __init__(self, rule: Rule, topology: Topology, steps: int = 0) -> None:
        super().__init__(rule.options, topology, steps)
        self.rule = rule
        self._plan = Plan(Roster([], {}), rule, topology)
        self._connected_sizes = (1, 1)  # workers and ranks in each, when last connected
        self._description: dict[str, Any] = {}
        self._fingerprint = 0
        self._buffers: Buffers | None = None
        self._entries: list[dict[str, Any]] = []  # the members' state, for as long as the buffers are
        self._forget_past_steps()

    def _forget_past_steps(self) -> None:
        self._flight: Flight | None = None
        self._loaded_flight: in_flight.Saved | None = None
        self._counted: tuple[HostCopy, list[dict[str, Any]]] | None = None  # the finite flag, and whose gradients
        self._unread: _Unread | None = None
        self._unchecked: tuple[int, list[Header]] | None = None
        self._overflow = Overflow()

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be pickled.
        return DeMoEngine, (self.rule, Topology.of_group(), self.steps), {"_loaded_flight": self._save_flight()}

    @property
    def _exchange(self) -> Exchange:
        return Exchange(self._plan, self.topology, self.traffic)

    @property
    def packet_bytes(self) -> int:
        """A worker's: the sum over its ranks."""
        return self._plan.worker_bytes

    @override
    def settings(self) -> dict[str, Any]:
        return self.rule.settings()

    @override
    def expected_bytes(self) -> tuple[float, float]:
        workers = self.topology.workers
        return (workers - 1) * self.packet_bytes, ring_all_reduce_bytes(self._plan.gradient_bytes, workers)

    @override
    def release_buffers(self) -> None:
        self._buffers, self._entries = None, []

    @override
    def connect(self, groups: Groups, state: OptimizerState, broadcast: bool = True) -> None:
        """Follow any change in the parameters, and check that all ranks made the same one."""
        topology = self.topology
        is_new_topology = (topology.workers, topology.intra_node.size) != self._connected_sizes
        if not is_new_topology and self._plan.roster.is_current(groups, state):
            return
        roster = Roster(groups, state)
        if not is_new_topology and roster.signature == self._plan.roster.signature:
            return
        roster.check_supported(self.rule, topology)
        description = self._describe({"the optimizer family": self.rule.family, **roster.describe(topology)})
        if is_new_topology:
            self._raise_if_different(description)
            for _, _, param in roster.members + roster.frozen if broadcast else ():
                copy_from_first(param, topology)
        else:
            self._land(groups)
            self._act_on_headers()
            if description != self._description and topology.world.size > 1:
                self._announce(description)
        self._description, self._fingerprint = description, fingerprint(description)
        self._connected_sizes, self._buffers = (topology.workers, topology.intra_node.size), None
        self._plan = Plan(roster, self.rule, topology)

    @override
    def _step(self, groups: Groups, state: OptimizerState, overflowed: bool, scaled: bool) -> None:
        self._act_on_headers()
        self._land(groups)
        self.connect(groups, state)
        self._land_loaded(groups)
        plan = self._plan
        packet = self._compress(groups, state, overflowed, scaled)
        self._flight = Flight(self._exchange.send(packet, self.rule.options.overlap), self.steps, scaled)
        if not self.rule.options.overlap:
            self._land(groups)
        self.traffic.add(
            ddp_bytes=self.expected_bytes()[1], packet_bytes=plan.worker_bytes, bf16_bytes=2 * plan.elements
        )

    @override
    def finish(self, groups: Groups, state: OptimizerState) -> None:
        """Apply the packets in flight. Nothing crosses the slow link, but a worker's ranks must all call it."""
        self._land(groups, check=False)
        if self._loaded_flight is not None:
            self.connect(groups, state)
            self._land_loaded(groups)

    @property
    @override
    def overflowed_elsewhere(self) -> bool:
        self._read_headers()
        return self.topology.world.rank in self._overflow.backing_off

    @property
    @override
    def step_was_skipped(self) -> bool:
        if self._unread is not None and not self._unread.scaled:
            return False  # known without waiting for the device
        self._read_headers()
        return self._overflow.everywhere

    @override
    def save(self, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
        self._settle_counts()
        saved, flight = checkpoint.save(self.rule, self.topology, params, state), self._save_flight()
        return saved if flight is None else {**saved, "in_flight": flight}

    @override
    def load(self, saved: Mapping[str, Any], params: Sequence[Tensor]) -> dict[Tensor, Any]:
        checkpoint.check_compatible(saved, self.rule, params)
        sources = choose_sources(saved, self) if saved["shapes"] else []
        state, is_whole = checkpoint.load(saved, sources, self.rule, self.topology.intra_node, params)
        if not is_whole:
            warn_of_partial(self)
        return state

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> dict[Tensor, Any]:
        return adoption.adopt(foreign, self.rule)

    @override
    def loaded(self, saved: Mapping[str, Any] | None, groups: Groups, state: OptimizerState) -> None:
        super().loaded(saved, groups, state)
        if self._flight is not None:
            self._flight.packets()
        self._forget_past_steps()
        if saved and "in_flight" in saved:
            params, chunk = [param for group in groups for param in group["params"]], self.rule.options.chunk
            self._loaded_flight = in_flight.load(saved["in_flight"], params, state, chunk, self.topology.intra_node)

    def _save_flight(self) -> in_flight.Saved | None:
        if self._flight is None:
            return self._loaded_flight
        return in_flight.save(self._flight, self._plan, self.topology.intra_node)

    def _compress(self, groups: Groups, state: OptimizerState, overflowed: bool, scaled: bool) -> Tensor:
        plan, members = self._plan, self._plan.roster.members
        self._settle_counts()
        if self._buffers is None or not self._buffers.back(state):
            redistribute(members, plan.shares.cuts, self.rule, state, self.topology.intra_node)
            self._buffers = Buffers(plan.own, self.rule, state)
            self._buffers.add(plan.share, self.rule, state)
            self._entries = [state[param] for _, _, param in members]

        with self.traffic.timing("compress_seconds", plan.device):
            plan.follow_storage()
            by_index = {} if overflowed else self._take_recipes(groups)
            recipes, rates = plan.recipes(by_index), [self.rule.rates(group) for group in groups]
            has_gradient = [index in by_index for index, _, _ in members]
            packet = self._new_packet(Header(self._fingerprint, self.steps, scaled, rates, has_gradient))
            # Each rank sees its own part of the gradient, and a worker sits a step out as a whole.
            finite = self._exchange.true_across_node(plan.all_finite(recipes) & (not overflowed))
            plan.compress(packet, self._buffers, recipes, finite, self.steps)
            plan.format.stamp_finite(packet, finite)
            if self.topology.world.size > 1 and plan.watched:
                plan.format.stamp_checksum(packet, checksum(local(self._watched_at(self.steps)[2])))
        if self.rule.options.diagnostics and self.steps % diagnostics.EVERY_STEPS == 0:
            self.diagnostics = {"demo/sent_share": diagnostics.sent_share(plan, packet, self._buffers)}
        self._counted = HostCopy(finite), list(compress(self._entries, has_gradient))
        if plan.device.type not in READS_LATE:
            self._settle_counts()
        return packet

    def _take_recipes(self, groups: Groups) -> dict[int, Recipe]:
        conditioning = [self.rule.conditioning(group) for group in groups]
        recipes = {}
        for (index, group, param), entry in zip(self._plan.roster.members, self._entries, strict=True):
            if (gradient := param.grad) is not None:
                entry["step"] += 1
                if type(gradient) is not Tensor or gradient.is_sparse:
                    gradient = _plain_gradient(gradient, param, index)
                recipes[index] = Recipe(gradient, conditioning[group], entry["step"])
        return recipes

    def _settle_counts(self) -> None:
        """Take back the last gradients from the counts, if the device found them not finite."""
        if self._counted is not None:
            (finite, entries), self._counted = self._counted, None
            for entry in () if finite.wait() else entries:
                entry["step"] -= 1

    def _new_packet(self, header: Header) -> Tensor:
        packet = torch.zeros(self._plan.packet_bytes, dtype=torch.uint8, device=self._plan.device)
        self._plan.format.write(header, packet)
        return packet

    def _land(self, groups: Groups, check: bool = True) -> None:
        if (flight := self._flight) is None:
            return
        plan, self._flight = self._plan, None
        headers, bodies = self._exchange.relay(flight.packets())
        self._unread = _Unread(HostCopy(headers), flight.step, flight.scaled)
        self._update(plan, bodies, plan.format.rates_to_apply(headers, headers[0]), groups, flight.step)
        if check and plan.device.type not in READS_LATE:
            self._act_on_headers()

    def _land_loaded(self, groups: Groups) -> None:
        if (saved := self._loaded_flight) is None:
            return
        rule, self._loaded_flight = in_flight.rule_for(saved, self.rule), None
        plan = self._plan if rule is self.rule else Plan(self._plan.roster, rule, self.topology)
        self._update(plan, *in_flight.unpack(saved, plan, self.topology.intra_node), groups, saved["step"])
        self._overflow = Overflow(everywhere=saved["skipped"])

    @torch.no_grad()
    def _update(self, plan: Plan, bodies: Bodies, rates: Tensor, groups: Groups, step: int) -> None:
        with self.traffic.timing("compress_seconds", plan.device):
            plan.follow_storage()
            plan.update(bodies, rates, groups, step)
        Exchange(plan, self.topology, self.traffic).hand_out_matrices()

    def _announce(self, description: dict[str, Any]) -> None:
        """Tell of a new roster in a packet of the old size, which a rank that kept its roster can pair with."""
        plan, exchange = self._plan, self._exchange
        rates, absent = [(0.0, 0.0)] * plan.roster.groups, [False] * len(plan.roster.members)

        def send() -> Tensor:
            exchange.true_across_node(torch.zeros((), dtype=torch.bool, device=plan.device))
            return exchange.send(self._new_packet(Header(fingerprint(description), 0, False, rates, absent)))()

        headers, _ = exchange.relay(send())
        if len({header.fingerprint for header in plan.format.read(headers)}) > 1:
            # Go through what the others do before they read these headers.
            exchange.hand_out_matrices()
            if self.rule.options.overlap and plan.device.type in READS_LATE:
                send()
            self._raise_if_different(description)

    def _read_headers(self) -> None:
        if (unread := self._unread) is not None:
            headers, self._unread = self._plan.format.read(unread.headers.wait()), None
            self._unchecked = unread.step, headers
            self._overflow = self._overflow.after(headers, late=self.rule.options.overlap)

    def _act_on_headers(self) -> None:
        """Every rank reads the same headers, so all take the same branch. Out of step, no weight has changed."""
        self._read_headers()
        if self._unchecked is None:
            return
        (step, headers), self._unchecked, ranks = self._unchecked, None, self.topology.intra_node.size
        if len({header.fingerprint for header in headers}) > 1:
            self._raise_if_different(self._description)
        if len({header.step for header in headers}) > 1:
            differences = describe_differences([{"the step": header.step} for header in headers])
            raise RuntimeError(
                f"DeMo's ranks are out of step: {differences}. Every rank must load the same checkpoint, and call"
                " optimizer.step() equally often."
            )
        dropped = [worker for worker, header in enumerate(headers[::ranks]) if not header.finite]
        self._note_dropped(dropped, step, any(header.scaled for header in headers))
        if any(header.rates != headers[0].rates for header in headers):
            self._warn_once(
                "rates",
                "The ranks' learning rates or weight decays differ, so DeMo uses rank 0's on all of them. If a"
                " scheduler follows a metric, reduce that metric across ranks (sync_dist=True).",
            )
        if self._plan.watched:
            self._repair_if_different(self._watched_at(step), step, [header.checksum for header in headers])

    def _watched_at(self, step: int) -> Member:
        return self._plan.watched[step % len(self._plan.watched)]

    def _repair_if_different(self, member: Member, step: int, checksums: list[int]) -> None:
        index, _, param = member
        parts = self.topology.intra_node.size if is_dtensor(param) else 1  # a shard is only like those of its lane
        if differing := [rank for rank, value in enumerate(checksums) if value != checksums[rank % parts]]:
            self._warn_once(
                "weights",
                f"Parameter {index} differs between ranks {differing[0] % parts} and {differing[0]} at step {step}."
                " DeMo copies the first one's whenever it finds this, which costs bandwidth. Something other than the"
                " optimizer writes to the weights, or the ranks run on different hardware or builds of torch.",
            )
            self._exchange.copy_from_first(param)


def _plain_gradient(gradient: Tensor, param: Tensor, index: int) -> Tensor:
    dense = gradient.to_dense() if gradient.is_sparse else local(gradient)
    if dense.shape != local(param).shape:
        raise ValueError(
            f"The gradient of DeMo's parameter {index} is not sharded like the parameter. Shard the model with"
            " fully_shard, or redistribute the gradient to Shard(0) before the step."
        )
    return dense
