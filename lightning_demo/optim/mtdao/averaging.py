"""One averaging: what each worker sends, and what it does with the sum."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import torch
from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.optim.engine import OptimizerState
from lightning_demo.optim.mtdao.buckets import Piece, fill_buckets
from lightning_demo.optim.mtdao.diagnostics import Diagnostics
from lightning_demo.optim.mtdao.route import Route
from lightning_demo.optim.mtdao.rules import SECOND_MOMENT, WEIGHTS, Rule
from lightning_demo.optim.mtdao.state import ANCHOR, ERROR, OUTER_MOMENTUM, SENT, Entry, Slot, working_dtype
from lightning_demo.optim.mtdao.wires import CompressedWire, DenseWire, Sum, Sums

# Of what the compressor left out. A worker that is set back partly makes the same change again.
ERROR_DECAY = 1.0

Users = Mapping[tuple[str, Slot], int]  # for a quantity of a parameter, the workers that changed it


def choose_wire(rule: Rule, topology: Topology, traffic: Traffic, name: str, slot: Slot) -> DenseWire | CompressedWire:
    wire, dtype = rule.options.wire, slot.weights.dtype
    if wire == "compressed" and name == WEIGHTS:
        return CompressedWire(rule.options.topk, topology.worker, traffic)
    if wire in ("fp32", "bf16"):
        return DenseWire(torch.float32 if wire == "fp32" else torch.bfloat16)
    return DenseWire(torch.bfloat16 if dtype == torch.float16 else dtype)  # a second moment needs the range


def bytes_a_step(rule: Rule, topology: Topology, slots: Sequence[Slot]) -> float:
    """What a worker sends on average, if all these parameters have gradients. Headers are left out."""
    total = 0.0
    for slot in slots:
        for name in (*rule.moments(slot.group), WEIGHTS):
            if (period := rule.periods[name]) != "never" and slot.param.numel():
                wire = choose_wire(rule, topology, Traffic(), name, slot)
                total += wire.bytes_sent(slot.param.shape, topology.workers) / period
    return total


class Averaging:
    """Either :meth:`run` it, or :meth:`start` it and :meth:`complete` it some steps later. All are collectives.

    Weights travel as changes since the anchor, so rounding on the wire is relative to the change. They are averaged
    over all workers, as DDP averages gradients. A moment is averaged over the workers that changed it: the zeros
    of one that never uses a parameter would shrink the others' second moment, and so lengthen their steps.
    """

    def __init__(
        self, rule: Rule, topology: Topology, traffic: Traffic, users: Users, diagnostics: Diagnostics | None
    ) -> None:
        self._rule, self._topology, self._traffic, self._users = rule, topology, traffic, users
        self.diagnostics = diagnostics
        self._under_way: list[tuple[list[Piece], Sums]] = []
        self._is_late = False

    def run(self, state: OptimizerState) -> None:
        """A bucket at a time."""
        self._mark_as_sent(state)
        for pieces, sums in self._send(state):
            self._receive(pieces, sums, state)
            del sums  # before the next bucket is made
        self._close(state)

    def start(self, state: OptimizerState, again: bool = False) -> None:
        """``again``: it was started before a checkpoint, whose state has what was sent."""
        self._is_late = True
        if not again:
            self._mark_as_sent(state)
        for name, slot in self._users:
            entry = slot.entry(state)
            if SENT + name not in entry:
                entry[SENT + name] = slot.buffer(entry, name).clone()
        self._under_way = list(self._send(state))

    def wait(self) -> None:
        """For the network alone. Local."""
        for _, sums in self._under_way:
            sums.wait()

    def complete(self, slots: Sequence[Slot], state: OptimizerState) -> None:
        current = {slot.index: slot for slot in slots}
        for _, slot in self._users:  # the model may have been moved, and the groups replaced
            slot.weights, slot.group = current[slot.index].weights, current[slot.index].group
        while self._under_way:
            self._receive(*self._under_way.pop(0), state)
        self._close(state)

    def _mark_as_sent(self, state: OptimizerState) -> None:
        for name, slot in self._users:
            entry = slot.entry(state)
            entry["sent_step"] = entry["step"]
            if name in entry["unshared"]:
                entry["sending"] = (*entry.get("sending", ()), name)
                entry["unshared"] = tuple(other for other in entry["unshared"] if other != name)

    def _close(self, state: OptimizerState) -> None:
        for name, slot in self._users:
            for key in (SENT + name, "sending", "sent_step"):
                state[slot.param].pop(key, None)

    def _send(self, state: OptimizerState) -> Iterator[tuple[list[Piece], Sums]]:
        def kind_of(name: str, slot: Slot) -> tuple[DenseWire | CompressedWire, bool]:
            return choose_wire(self._rule, self._topology, self._traffic, name, slot), slot.is_sharded

        for (wire, is_sharded), pieces in fill_buckets(self._users, kind_of):
            like = [piece.of(piece.slot.weights) for piece in pieces]
            terms = (self._term(piece, piece.slot.entry(state)) for piece in pieces)
            yield pieces, wire.start(Route(self._topology, self._traffic, is_sharded), like, terms)

    def _as_sent(self, piece: Piece, entry: Entry) -> Tensor:
        return piece.of(piece.slot.buffer(entry, SENT + piece.name if self._is_late else piece.name))

    def _change(self, piece: Piece, entry: Entry) -> Tensor:
        return self._as_sent(piece, entry).to(working_dtype(piece.slot.weights)) - piece.of(entry[ANCHOR])

    def _term(self, piece: Piece, entry: Entry) -> Tensor:
        if piece.name != WEIGHTS:
            moment = self._as_sent(piece, entry)
            return moment if piece.name in entry.get("sending", ()) else moment.new_zeros(()).expand_as(moment)
        change = self._change(piece, entry)
        if self._rule.options.wire == "compressed":
            change.add_(piece.of(piece.slot.buffer(entry, ERROR)), alpha=ERROR_DECAY)
        return change

    def _receive(self, pieces: list[Piece], sums: Sums, state: OptimizerState) -> None:
        for piece, result in zip(pieces, sums.results(), strict=True):
            entry, weights = piece.slot.entry(state), piece.slot.weights
            total = result.total.to(weights.device, working_dtype(weights))
            if piece.name == WEIGHTS:
                self._receive_change(piece, entry, Sum(total.div_(self._topology.workers), result.own))
            else:
                self._receive_moment(piece, entry, total.div_(self._users[piece.name, piece.slot]))

    def _receive_moment(self, piece: Piece, entry: Entry, mean: Tensor) -> None:
        moment = piece.of(piece.slot.buffer(entry, piece.name))
        if not self._is_late:
            moment.copy_(mean)
            return
        # The mean replaces what is left of the value that was sent.
        count: int = entry["step"]
        numbers = range(entry.get("sent_step", count) + 1, count + 1)
        survival = prod(self._rule.decay(piece.name, piece.slot.group, number) for number in numbers)
        moment.add_(mean.sub_(self._as_sent(piece, entry)), alpha=survival)
        if piece.name == SECOND_MOMENT:
            moment.clamp_(min=0)  # against rounding

    def _receive_change(self, piece: Piece, entry: Entry, result: Sum) -> None:
        options, slot, change = self._rule.options, piece.slot, result.total
        if self.diagnostics is not None:
            self.diagnostics.observe_change(piece, entry, self._change(piece, entry), change)
        if result.own is not None:
            piece.of(slot.buffer(entry, ERROR)).copy_(self._term(piece, entry) - result.own.to(change.device))
        if options.outer == "nesterov":
            momentum = piece.of(slot.buffer(entry, OUTER_MOMENTUM)).mul_(options.outer_momentum).add_(change)
            change.add_(momentum, alpha=options.outer_momentum)
        weights, anchor = piece.of(slot.weights), piece.of(entry[ANCHOR])
        anchor.add_(change, alpha=self._rule.outer_lr)
        if self._is_late:
            weights.sub_(self._as_sent(piece, entry)).add_(anchor)
        else:
            weights.copy_(anchor)
