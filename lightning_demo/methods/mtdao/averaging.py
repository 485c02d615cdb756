"""One averaging: what each worker sends, and what it does with the sum."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import ANCHOR, APPLIED, ERROR, OUTER_MOMENTUM, SENT, buffer_of, entry_of
from lightning_demo.ops import batches
from lightning_demo.sync.own import Holder
from lightning_demo.sync.params import Entry, Param
from lightning_demo.sync.wires import CompressedWire, Segment, Sum, Transfer, Wire, fill_buckets
from lightning_demo.torch_patches import foreach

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
        engine: Holder,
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
        entries = ((name, param, entry_of(param, self._engine.state)) for name, param in self.users)
        unsent = [(name, param, entry) for name, param, entry in entries if SENT + name not in entry]
        copies = batches.clones([buffer_of(param, entry, name) for name, param, entry in unsent])
        for (name, _, entry), copy in zip(unsent, copies, strict=True):
            entry[SENT + name] = copy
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
            yield wire.start(self._engine, segments, self._terms)

    def _terms(self, segments: Sequence[Segment]) -> Sequence[Tensor | None]:
        """What this worker sends: a moment, or x - anchor plus what the compressor has left out so far."""
        name, param, _ = segments[0]
        if name != WEIGHTS:
            moments = zip(segments, self._as_sent(segments), strict=True)
            return [moment if name in self._entry(each).get("sending", ()) else None for each, moment in moments]
        changes = self._changes(segments)
        if isinstance(self._wire(WEIGHTS, param), CompressedWire):
            foreach.add_(changes, self._buffers(segments, ERROR))
        return changes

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
                for sums in buckets.pop(0):
                    if sums[0].segment.name != WEIGHTS:
                        self._apply_to_moments(sums)
                        continue
                    kept = [each for each in sums if each.segment.param.index not in overwritten]
                    if kept:
                        self._apply_to_weights(kept)
        finally:
            for name, param in self.users:
                for key in (SENT + name, "sending", "sent_step"):
                    state[param.tensor].pop(key, None)

    def _apply_to_moments(self, sums: Sequence[Sum]) -> None:
        """u <- mean(u), and so for v."""
        segments, name = [each.segment for each in sums], sums[0].segment.name
        values, means = self._buffers(segments, name), _widened([each.total for each in sums], segments)
        foreach.div_(means, [self.users[name, segment.param] for segment in segments])
        if not self._is_late:
            foreach.copy_(values, means)
            return
        # The mean replaces what is left of the value that was sent.
        foreach.sub_(means, self._as_sent(segments))
        survivals = list(map(self._survival, segments))
        for alike in batches.grouped(range(len(segments)), survivals.__getitem__):
            foreach.add_([values[at] for at in alike], [means[at] for at in alike], alpha=survivals[alike[0]])
        if name == SECOND_MOMENT:
            foreach.clamp_min_(values, 0)  # against rounding

    def _survival(self, segment: Segment) -> float:
        entry = self._entry(segment)
        count: int = entry["step"]
        return self._rule.survival(segment.name, segment.param.group, entry.get("sent_step", count), count)

    def _apply_to_weights(self, sums: Sequence[Sum]) -> None:
        segments = [each.segment for each in sums]
        # d = mean(x - anchor)
        changes = _widened([each.total for each in sums], segments)
        foreach.div_(changes, sums[0].workers)
        if self._diagnostics is not None:
            for segment, own, mean in zip(segments, self._changes(segments), changes, strict=True):
                self._diagnostics.observe_change(segment, self._entry(segment), own, mean)
        self._keep_errors(sums)
        if self._rule.has_outer_step and self._is_extra:
            foreach.add_(self._buffers(segments, APPLIED), changes)
        elif self._rule.has_outer_step:
            self._outer_step_(segments, changes)
        # anchor <- anchor + d;  x <- anchor, plus the steps that were taken while d was under way
        anchors, weights = self._buffers(segments, ANCHOR), [segment.weights for segment in segments]
        wide_anchors = _widened(anchors, segments)
        foreach.add_(wide_anchors, changes)
        if wide_anchors is not anchors:
            foreach.copy_(anchors, wide_anchors)
        if self._is_late:
            foreach.sub_(weights, self._as_sent(segments))
            foreach.add_(weights, anchors)
        else:
            foreach.copy_(weights, anchors)

    def _keep_errors(self, sums: Sequence[Sum]) -> None:
        """What the compressor has left out goes with the next averaging."""
        sent = [each.own for each in sums if each.own is not None]
        if sent:
            segments = [each.segment for each in sums]
            errors = self._buffers(segments, ERROR)
            foreach.add_(errors, self._changes(segments))
            foreach.sub_(errors, _widened(sent, segments))

    def _outer_step_(self, segments: Sequence[Segment], changes: Sequence[Tensor]) -> None:
        """It acts on the whole period's change, of which extra averagings may have applied a part."""
        options = self._rule.options
        in_part = [at for at, segment in enumerate(segments) if APPLIED in self._entry(segment)]
        applied, their_changes = (
            self._buffers([segments[at] for at in in_part], APPLIED),
            [changes[at] for at in in_part],
        )
        if applied:
            foreach.add_(their_changes, applied)
        if options.outer == "nesterov":  # m <- mu m + d;  d <- d + mu m
            momenta = self._buffers(segments, OUTER_MOMENTUM)
            foreach.mul_(momenta, options.outer_momentum)
            foreach.add_(momenta, changes)
            foreach.add_(changes, momenta, alpha=options.outer_momentum)
        foreach.mul_(changes, self._rule.outer_lr)
        if applied:
            foreach.sub_(their_changes, applied)
            foreach.zero_(applied)

    def _entry(self, segment: Segment) -> Entry:
        return entry_of(segment.param, self._engine.state)

    def _buffers(self, segments: Sequence[Segment], name: str) -> list[Tensor]:
        return [segment.of(buffer_of(segment.param, self._entry(segment), name)) for segment in segments]

    def _as_sent(self, segments: Sequence[Segment]) -> list[Tensor]:
        return self._buffers(segments, SENT + segments[0].name if self._is_late else segments[0].name)

    def _changes(self, segments: Sequence[Segment]) -> Sequence[Tensor]:
        weights, anchors = self._as_sent(segments), self._buffers(segments, ANCHOR)
        return foreach.sub(_widened(weights, segments), _widened(anchors, segments))

    def _mark_as_sent(self) -> None:
        for name, param in self.users:
            entry = entry_of(param, self._engine.state)
            entry["sent_step"] = entry["step"]
            if name in entry["unshared"]:
                entry["sending"] = (*entry.get("sending", ()), name)
                entry["unshared"] = tuple(other for other in entry["unshared"] if other != name)


def _widened(tensors: Sequence[Tensor], segments: Sequence[Segment]) -> Sequence[Tensor]:
    """In the working dtype, and where the weights are now."""
    param = segments[0].param
    return batches.converted(tensors, param.working_dtype, param.weights.device)
