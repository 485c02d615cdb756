"""Keeps the ranks' buffers close to rank 0's while they train, as a codebook or a running statistic needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import Engine

_WORD = 8  # bytes. A window never cuts an element in two, and its first word says whether it is valid
_LEAST_WINDOW = 64
_SHARE = 1 / 32  # by which a window may lengthen an exchange
_SURVEYS = frozenset(64 * 8**power for power in range(8))  # in exchanges


class BufferStream:
    """Each exchange between the workers carries the next *window* of rank 0's buffers, so this adds no round trip.

    A *survey* finds the buffers that differ between ranks, and copies them whole. There is one after the first step,
    and then ever more rarely. ``buffers`` returns them all, and ``buffer`` one by name. The stream is the
    steps' ``Enclosure``.
    """

    def __init__(
        self, topology: Topology, buffers: Callable[[], Mapping[str, Tensor]], buffer: Callable[[str], Tensor | None]
    ) -> None:
        self._topology, self._buffers, self._buffer = topology, buffers, buffer
        self._sizes: dict[str, int] | None = None  # the bytes of each buffer that is streamed
        self._window = self._start = 0
        self._has_begun = False
        self._in_flight: tuple[int, Pending] | None = None  # under overlap: a window's start, and its bytes
        self._delivered: tuple[Pending, bool] | None = None  # in this step

    @contextmanager
    def during_step(self, engine: Engine) -> Iterator[None]:
        """Collective."""
        if not self._has_begun:
            self._begin()
        driver, steps, self._delivered = driver_of(engine), engine.steps, None
        with driver.enclosing(self if self._sizes else None):
            yield
        arrived, self._in_flight = self._in_flight, None
        if self._delivered is not None:
            (received, is_late), self._delivered = self._delivered, None
            if is_late:
                self._in_flight = self._start, received
            else:
                arrived = self._start, received
        if arrived is not None:
            self._write(arrived[0], arrived[1]())
        if self._sizes is None or (engine.steps != steps and driver.outcome.exchanges in _SURVEYS):
            self._survey(engine)

    def _begin(self) -> None:
        self._has_begun, plan = True, (self._sizes, self._window, self._in_flight is None)
        if not self._buffers():
            self._sizes = {}
        elif any(other != plan for other in self._topology.world.all_gather_object(plan)):  # a partial checkpoint
            self._sizes = self._in_flight = None

    def state_dict(self) -> dict[str, Any]:
        in_flight = self._in_flight and [self._in_flight[0], self._in_flight[1]().to("cpu", copy=True)]
        return {"sizes": self._sizes, "window": self._window, "in_flight": in_flight}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._has_begun:  # in mid-run the ranks have agreed already, and may not all be loading
            self._sizes, self._window, in_flight = (state_dict[name] for name in ("sizes", "window", "in_flight"))
            self._in_flight = in_flight and (in_flight[0], lambda: in_flight[1])

    def _survey(self, engine: Engine) -> None:
        buffers = self._buffers()
        if not buffers:
            return
        world, known = self._topology.world, self._sizes or {}
        own = {name: (each.nbytes, int(checksum(each))) for name, each in buffers.items() if each.is_contiguous()}
        first, *others = world.all_gather_object(own)
        alike = [name for name, (size, _) in first.items() if all(o.get(name, (-1,))[0] == size for o in others)]
        names = [name for name in alike if name in known or any(other[name] != first[name] for other in others)]
        new = [buffers[name].data for name in names if name not in known]
        if new:  # in one message, as a model may have hundreds
            parts = [each.view(-1).view(torch.uint8) for each in new]
            flat = torch.cat([part.to(parts[0].device) for part in parts])
            world.broadcast([flat])
            for part, received in zip(parts, flat.split(list(map(len, parts))), strict=True):
                part.copy_(received)
            moved = len(flat) * (self._topology.workers > 1)
            engine.traffic.add(sent_bytes=moved, received_bytes=moved)
        sizes = {name: first[name][0] for name in names}
        room = max(int(_SHARE * engine.profile().message_bytes), _LEAST_WINDOW)
        window = min(sum(map(_padded, sizes.values())), _padded(room))
        if (sizes, window) != (self._sizes, self._window):
            self._sizes, self._window, self._in_flight = sizes, window, None

    def read(self, exchange: int) -> Tensor:
        windows = -(-sum(map(_padded, (self._sizes or {}).values())) // self._window)
        self._start = exchange % windows * self._window
        parts = list(self._parts(self._start))
        device = next((part.device for part, _ in parts if part is not None), "cpu")
        window = torch.zeros(_WORD + self._window, dtype=torch.uint8, device=device)
        window[:1].fill_(all(part is not None for part, _ in parts))
        for part, at in parts:
            if part is not None:
                window[at].copy_(part)
        return window

    def deliver(self, received: Pending, is_late: bool = False) -> None:
        self._delivered = received, is_late

    def _write(self, start: int, window: Tensor) -> None:
        window = window.clone()
        self._topology.intra_node.broadcast([window])
        for part, at in self._parts(start) if self._topology.world.rank else ():
            if part is not None:
                window = window.to(part.device)
                torch.where(window[:1].bool(), window[at], part, out=part)

    def _parts(self, start: int) -> Iterator[tuple[Tensor | None, slice]]:
        """The bytes of each buffer that lie in this window, or None if it has been resized, and their place."""
        offset = -start
        for name, size in (self._sizes or {}).items():
            first = max(offset, 0)
            stop = min(offset + size, self._window)
            if first < stop:
                buffer, part = self._buffer(name), None
                if buffer is not None and buffer.nbytes == size and buffer.is_contiguous():
                    part = buffer.data.view(-1).view(torch.uint8)[first - offset : stop - offset]
                yield part, slice(_WORD + first, _WORD + stop)
            offset += _padded(size)


def _padded(size: int) -> int:
    return -(-size // _WORD) * _WORD
