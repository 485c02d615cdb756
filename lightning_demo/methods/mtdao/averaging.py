"""One averaging: what each worker sends, and what it does with the sum."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import ANCHOR, ERROR, OUTER_MOMENTUM, SENT, buffer_of, entry_of
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Entry, Param
from lightning_demo.sync.wires import Segment, Transfer, fill_buckets

Users = Mapping[tuple[str, Param], int]  # for a quantity of a parameter: how many workers changed it


class Averaging:
    """Either :meth:`run` it, or :meth:`start` it and :meth:`complete` it some steps later. All are collective.

    Weights travel as changes since the anchor, so rounding on the wire is relative to the change. They are averaged
    over all workers, as DDP averages gradients. A moment is averaged over the workers that changed it: the zeros
    of one that never uses a parameter would shrink the others' second moment, and so lengthen their steps.
    """

    def __init__(self, engine: Engine, rule: MTDAORule, users: Users, diagnostics: Diagnostics | None) -> None:
        self._engine, self._rule, self._users, self._diagnostics = engine, rule, users, diagnostics
        self._transfers: list[Transfer] = []
        self._is_late = False

    def run(self, params: Sequence[Param]) -> None:
        self._mark_as_sent()
        with self._applying(params):
            for transfer in self._send():
                self._apply(transfer)
                del transfer  # before the next bucket is made

    def start(self, again: bool = False) -> None:
        """``again``: it was started before a checkpoint, whose state has what was sent."""
        self._is_late = True
        if not again:
            self._mark_as_sent()
        for name, param in self._users:
            if SENT + name not in (entry := entry_of(param, self._engine.state)):
                entry[SENT + name] = buffer_of(param, entry, name).clone()
        self._transfers = list(self._send())

    def wait(self) -> None:
        """For the network alone. Local."""
        for transfer in self._transfers:
            transfer.exchange.received()

    def complete(self, params: Sequence[Param]) -> None:
        current = {param.index: param for param in params}
        for _, param in self._users:  # the model may have been moved, and the groups replaced
            param.weights, param.group = current[param.index].weights, current[param.index].group
        with self._applying(params):
            while self._transfers:
                self._apply(self._transfers.pop(0))

    def _send(self) -> Iterator[Transfer]:
        for wire, segments in fill_buckets(self._users, self._rule.wire):
            yield wire.start(self._engine, segments, map(self._term, segments))

    def _term(self, segment: Segment) -> Tensor:
        """What this worker sends: a moment, or x - anchor plus what the compressor has left out so far."""
        entry = entry_of(segment.param, self._engine.state)
        if segment.name != WEIGHTS:
            moment = self._as_sent(segment, entry)
            return moment if segment.name in entry.get("sending", ()) else moment.new_zeros(()).expand_as(moment)
        change = self._change(segment, entry)
        if self._rule.options.wire == "compressed":
            change += segment.of(buffer_of(segment.param, entry, ERROR))
        return change

    def _apply(self, transfer: Transfer) -> None:
        rule, options = self._rule, self._rule.options
        for segment, total, own, workers in transfer.sums():
            (name, param, _), entry = segment, entry_of(segment.param, self._engine.state)
            value, total = segment.of(buffer_of(param, entry, name)), total.to(param.tensor.device, param.working_dtype)

            if name != WEIGHTS:  # u <- mean(u), and so for v
                mean = total.div_(self._users[name, param])
                if not self._is_late:
                    value.copy_(mean)
                    continue
                # The mean replaces what is left of the value that was sent.
                count: int = entry["step"]
                survival = rule.survival(name, param.group, entry.get("sent_step", count), count)
                value.add_(mean.sub_(self._as_sent(segment, entry)), alpha=survival)
                if name == SECOND_MOMENT:
                    value.clamp_(min=0)  # against rounding
                continue

            # d = mean(x - anchor)
            change = total.div_(workers)
            if self._diagnostics is not None:
                self._diagnostics.observe_change(segment, entry, self._change(segment, entry), change)
            if own is not None:
                segment.of(entry[ERROR]).copy_(self._term(segment) - own.to(change.device))
            if options.outer == "nesterov":  # m <- mu m + d;  d <- d + mu m
                momentum = segment.of(buffer_of(param, entry, OUTER_MOMENTUM)).mul_(options.outer_momentum).add_(change)
                change.add_(momentum, alpha=options.outer_momentum)
            # anchor <- anchor + outer_lr d;  x <- anchor, plus the steps that were taken while d was under way
            anchor = segment.of(entry[ANCHOR]).add_(change, alpha=rule.outer_lr)
            if self._is_late:
                value.sub_(self._as_sent(segment, entry)).add_(anchor)
            else:
                value.copy_(anchor)

    def _as_sent(self, segment: Segment, entry: Entry) -> Tensor:
        return segment.of(buffer_of(segment.param, entry, SENT + segment.name if self._is_late else segment.name))

    def _change(self, segment: Segment, entry: Entry) -> Tensor:
        return self._as_sent(segment, entry).to(segment.param.working_dtype) - segment.of(entry[ANCHOR])

    def _mark_as_sent(self) -> None:
        for name, param in self._users:
            entry = entry_of(param, self._engine.state)
            entry["sent_step"] = entry["step"]
            if name in entry["unshared"]:
                entry["sending"] = (*entry.get("sending", ()), name)
                entry["unshared"] = tuple(other for other in entry["unshared"] if other != name)

    @contextmanager
    def _applying(self, params: Sequence[Param]) -> Iterator[None]:
        """If the exchange fails, what was being sent counts as unshared again, and goes with the next averaging."""
        engine, has_failed = self._engine, True
        if self._diagnostics is not None:
            self._diagnostics.observe_momenta(params, engine.state)
        try:
            yield
            has_failed = False
        finally:
            for name, param in self._users:
                entry = engine.state[param.tensor]
                if has_failed:
                    entry["unshared"] = tuple(dict.fromkeys((*entry["unshared"], *entry.get("sending", ()))))
                for key in (SENT + name, "sending", "sent_step"):
                    entry.pop(key, None)
        if self._diagnostics is not None:
            engine.diagnostics = self._diagnostics.report(params, engine.state, engine.topology)
