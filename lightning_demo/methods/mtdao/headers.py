"""The exchange of headers that opens each averaging, by which the ranks learn what the others have to send."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_demo.methods.mtdao.averaging import Users
from lightning_demo.sync.enclosure import Enclosure
from lightning_demo.sync.header import Header, HeaderFormat, LockStep, fingerprint
from lightning_demo.sync.own import Holder
from lightning_demo.sync.params import Param
from lightning_demo.sync.reducers import AllGather

Description = Mapping[str, Any]  # what must be the same on every rank


class Report(NamedTuple):
    """What one rank's header says."""

    changed: Mapping[Param, Collection[str]]  # for every parameter: the quantities that this worker has to send
    written: Collection[int]  # the parameters that the script has written to
    checksum: int
    readings: Tensor | None


class Heard(NamedTuple):
    """What the ranks' headers said."""

    headers: list[Header]
    users: Users
    written: list[Param]
    readings: Tensor  # a row for each rank


class Agreement(NamedTuple):
    """The description that the ranks last agreed on, and the format that follows from it."""

    fingerprint: int = 0
    quantities: Sequence[str] = ()
    format: HeaderFormat = HeaderFormat(0, "d", 0)

    @classmethod
    def on(cls, description: Description, groups: int, quantities: Sequence[str], params: int) -> "Agreement":
        """A header has each group's learning rate, and for each parameter a flag for each quantity and for a write."""
        return cls(fingerprint(description), quantities, HeaderFormat(groups, "d", (len(quantities) + 1) * params))


class HeaderExchange:
    """It raises on every rank if they are out of step, or differ in their ``description``. Collective."""

    def __init__(
        self, engine: Holder, description: Description, lock_step: LockStep, enclosure: Enclosure | None, number: int
    ) -> None:
        """``number`` counts the exchanges before this one."""
        self._engine, self._description, self._lock_step, self._enclosure = engine, description, lock_step, enclosure
        self.fingerprint, self._number = fingerprint(description), number

    def tell_of_change(self, old: Agreement) -> None:
        """In a header of the old size, which a rank that has made no change can pair with."""
        self._gather(old.format, Header(self.fingerprint, self._engine.steps), None)

    def run(self, agreement: Agreement, report: Report) -> Heard:
        engine, params, names = self._engine, list(report.changed), agreement.quantities
        flags = [name in changed for name in names for changed in report.changed.values()]
        flags += [param.index in report.written for param in params]
        rates = [float(group.get("lr") or 0) for group in engine.groups]  # an optimizer may set its own rate
        own = Header(self.fingerprint, engine.steps, rates, flags, report.checksum)
        headers, readings = self._gather(agreement.format, own, report.readings)

        shape = (engine.topology.workers, engine.topology.intra_node.size, len(names) + 1, len(params))
        counts = np.stack([header.flags for header in headers]).reshape(shape).any(axis=1).sum(axis=0)
        users = {(names[row], params[at]): int(counts[row, at]) for row, at in np.argwhere(counts[:-1])}
        return Heard(headers, users, [params[at] for at in np.flatnonzero(counts[-1])], readings)

    def _gather(self, form: HeaderFormat, own: Header, readings: Tensor | None) -> tuple[list[Header], Tensor]:
        topology, traffic = self._engine.topology, self._engine.traffic
        measured = torch.zeros(0, dtype=torch.uint8, device="cpu") if readings is None else readings.view(torch.uint8)
        enclosed = [self._enclosure.read(self._number).cpu()] if self._enclosure else []
        payload = torch.cat([form.pack(own), measured, *enclosed])
        with traffic.timing("wait_seconds", torch.device("cpu")):
            received = topology.world.all_gather(payload)
            headers = form.read(received)
        start, stop = form.size, form.size + len(measured)
        if self._enclosure:
            self._enclosure.deliver(received[0, stop:].clone)
        moved = AllGather.cost(len(payload), len(headers)).sent_bytes * (topology.workers > 1)
        traffic.add(sent_bytes=moved, received_bytes=moved, packet_bytes=stop)
        self._lock_step.require_in_step(headers, self._description)
        return headers, torch.from_numpy(received[:, start:stop].numpy().copy().view(np.float32))
