"""One averaging: what each worker sends, and what it does with the sum."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import ANCHOR, APPLIED, ERROR, OUTER_MOMENTUM, SENT, buffer_of, entry_of
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Entry, Param
from lightning_demo.sync.wires import CompressedWire, Segment, Sum, Transfer, Wire, fill_buckets

Users = Mapping[tuple[str, Param], int]  # for a quantity of a parameter: how many workers changed it


class Averaging:
    """Either :meth:`run` it, or :meth:`start` it and :meth:`complete` it some steps later. All are collective.

    Weights travel as changes since the anchor, so rounding on the wire is relative to the change. They are averaged
    over all workers, as DDP averages gradients. A moment is averaged over the workers that changed it: the zeros
    of one that never uses a parameter would shrink the others' second moment, and so lengthen their steps.

    An *extra* averaging is one that the script has caused in mid-period. It takes no outer step, and compresses
    nothing. Neither are the weights of the parameters in ``exact`` compressed.
    """

    def __init__(
        self,
        engine: Engine,
        rule: MTDAORule,
        users: Users,
        diagnostics: Diagnostics | None = None,
        exact: Collection[int] = (),
        is_extra: bool = False,
    ) -> None:
        self._engine, self._rule, self.users, self._diagnostics = engine, rule, users, diagnostics
        self._exact, self._is_extra = exact, is_extra
        self._transfers: list[Transfer] = []
        self._is_late = False

    def run(self, params: Sequence[Param]) -> None:
        self._mark_as_sent()
        self._receive_and_apply(self._send(), params)

    def start(self, again: bool = False) -> None:
        """``again``: it was started before a checkpoint, whose state has what was sent."""
        self._is_late = True
        if not again:
            self._mark_as_sent()
        for name, param in self.users:
            entry = entry_of(param, self._engine.state)
            if SENT + name not in entry:
                entry[SENT + name] = buffer_of(param, entry, name).clone()
        self._transfers = list(self._send())

    def wait(self) -> None:
        """For the network alone. Local."""
        for transfer in self._transfers:
            transfer.exchange.received()

    def complete(self, params: Sequence[Param], overwritten: Collection[int]) -> None:
        """The weights of the ``overwritten`` parameters stay as the script has left them."""
        current = {param.index: param for param in params}
        for _, param in self.users:  # the model may have been moved, and the groups replaced
            param.weights, param.group = current[param.index].weights, current[param.index].group
        transfers, self._transfers = self._transfers, []
        self._receive_and_apply(transfers, params, overwritten)

    def _wire(self, name: str, param: Param) -> Wire:
        is_exact = name == WEIGHTS and (self._is_extra or param.index in self._exact)
        return self._rule.exact_wire(param) if is_exact else self._rule.wire(name, param)

    def _send(self) -> Iterator[Transfer]:
        for wire, segments in fill_buckets(self.users, self._wire):
            yield wire.start(self._engine, segments, map(self._term, segments))

    def _term(self, segment: Segment) -> Tensor:
        """What this worker sends: a moment, or x - anchor plus what the compressor has left out so far."""
        entry = entry_of(segment.param, self._engine.state)
        if segment.name != WEIGHTS:
            moment = self._as_sent(segment, entry)
            return moment if segment.name in entry.get("sending", ()) else moment.new_zeros(()).expand_as(moment)
        change = self._change(segment, entry)
        if isinstance(self._wire(WEIGHTS, segment.param), CompressedWire):
            change += segment.of(buffer_of(segment.param, entry, ERROR))
        return change

    def _receive_and_apply(
        self, transfers: Iterable[Transfer], params: Sequence[Param], overwritten: Collection[int] = ()
    ) -> None:
        """Nothing is applied before all has arrived. After a failure, what was sent goes with the next averaging."""
        state = self._engine.state
        try:
            buckets = [transfer.sums() for transfer in transfers]
        except BaseException:
            for entry in (state[param.tensor] for _, param in self.users):
                entry["unshared"] = tuple(dict.fromkeys((*entry["unshared"], *entry.get("sending", ()))))
            raise
        else:
            if self._diagnostics is not None:
                self._diagnostics.observe_momenta(params, state)
            while buckets:
                for each in buckets.pop(0):
                    if each.segment.name != WEIGHTS:
                        self._apply_to_moment(each)
                    elif each.segment.param.index not in overwritten:
                        self._apply_to_weights(each)
        finally:
            for name, param in self.users:
                for key in (SENT + name, "sending", "sent_step"):
                    state[param.tensor].pop(key, None)

    def _apply_to_moment(self, received: Sum) -> None:
        """u <- mean(u), and so for v."""
        segment, (name, param, _) = received.segment, received.segment
        entry = entry_of(param, self._engine.state)
        value = segment.of(buffer_of(param, entry, name))
        mean = received.total.to(value.device, param.working_dtype).div_(self.users[name, param])
        if not self._is_late:
            value.copy_(mean)
            return
        # The mean replaces what is left of the value that was sent.
        count: int = entry["step"]
        survival = self._rule.survival(name, param.group, entry.get("sent_step", count), count)
        value.add_(mean.sub_(self._as_sent(segment, entry)), alpha=survival)
        if name == SECOND_MOMENT:
            value.clamp_(min=0)  # against rounding

    def _apply_to_weights(self, received: Sum) -> None:
        segment, param = received.segment, received.segment.param
        entry, weights = entry_of(param, self._engine.state), segment.weights
        # d = mean(x - anchor)
        change = received.total.to(weights.device, param.working_dtype).div_(received.workers)
        if self._diagnostics is not None:
            self._diagnostics.observe_change(segment, entry, self._change(segment, entry), change)
        if received.own is not None:
            segment.of(buffer_of(param, entry, ERROR)).copy_(self._term(segment) - received.own.to(change.device))
        if self._rule.has_outer_step and self._is_extra:
            segment.of(buffer_of(param, entry, APPLIED)).add_(change)
        elif self._rule.has_outer_step:
            change = self._outer_step(segment, entry, change)
        # anchor <- anchor + d;  x <- anchor, plus the steps that were taken while d was under way
        anchor = segment.of(entry[ANCHOR]).add_(change)
        if self._is_late:
            weights.sub_(self._as_sent(segment, entry)).add_(anchor)
        else:
            weights.copy_(anchor)

    def _outer_step(self, segment: Segment, entry: Entry, change: Tensor) -> Tensor:
        """It acts on the whole period's change, of which extra averagings may have applied a part."""
        options = self._rule.options
        applied = segment.of(entry[APPLIED]) if APPLIED in entry else change.new_zeros(())
        change.add_(applied)
        if options.outer == "nesterov":  # m <- mu m + d;  d <- d + mu m
            momentum = segment.of(buffer_of(segment.param, entry, OUTER_MOMENTUM))
            change.add_(momentum.mul_(options.outer_momentum).add_(change), alpha=options.outer_momentum)
        change.mul_(self._rule.outer_lr).sub_(applied)
        applied.zero_()
        return change

    def _as_sent(self, segment: Segment, entry: Entry) -> Tensor:
        return segment.of(buffer_of(segment.param, entry, SENT + segment.name if self._is_late else segment.name))

    def _change(self, segment: Segment, entry: Entry) -> Tensor:
        return self._as_sent(segment, entry).to(segment.param.working_dtype) - segment.of(entry[ANCHOR])

    def _mark_as_sent(self) -> None:
        for name, param in self.users:
            entry = entry_of(param, self._engine.state)
            entry["sent_step"] = entry["step"]
            if name in entry["unshared"]:
                entry["sending"] = (*entry.get("sending", ()), name)
                entry["unshared"] = tuple(other for other in entry["unshared"] if other != name)
