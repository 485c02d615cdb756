"""The header that opens each exchange, and the checks by which it keeps the ranks in lock step."""

import struct
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.params import Group, Param
from lightning_demo.sync.rule import Rule

# Where the fields lie, so that a device can write and read them without waiting for the host.
CHECKSUM, FINGERPRINT_AND_STEP, FINITE, RATES = slice(0, 8), slice(8, 16), 16, 20

# Steps in a row that a worker may sit out. A loss scaler halves its scale each time, and may start far too high.
_MOST_DROPPED, _MOST_DROPPED_WHEN_SCALED = 10, 100


class Header(NamedTuple):
    fingerprint: int  # of the settings and the parameters' shapes
    step: int = 0
    rates: Sequence[float] = ()  # of the parameter groups
    flags: Any = ()  # booleans: what this rank has to send
    checksum: int = 0  # of one parameter; they take turns
    finite: bool = False  # whether the gradient is
    scaled: bool = False  # a loss scaler is in use, so an overflow now and then is no surprise


class HeaderFormat:
    """Room for some rates of a ``struct`` type, and some flags. Those that a header lacks are written as zeros.

    The ``spare`` bytes at the end are for a device to fill.
    """

    def __init__(self, rates: int, rate_type: str, flags: int, spare: int = 0) -> None:
        self._rates, self._flags, flag_bytes = rates, flags, -(-flags // 8)
        self._struct = struct.Struct(f"<qII??xx{rates}{rate_type}{flag_bytes}s{spare}x")
        self.size = self._struct.size
        self.flags_at, self.spare = self.size - spare - flag_bytes, slice(self.size - spare, self.size)

    def pack(self, header: Header) -> Tensor:
        flags = np.packbits(np.array(header.flags, dtype=bool), bitorder="little").tobytes()
        fixed = (header.checksum, header.fingerprint, header.step % 2**32, header.finite, header.scaled)
        data = self._struct.pack(*fixed, *(header.rates or [0.0] * self._rates), flags)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def read(self, packets: Tensor) -> list[Header]:
        """The header at the start of each row."""
        rows = [row.tobytes() for row in packets[:, : self.spare.start].cpu().numpy()]
        parsed = {row: self._parse(row) for row in set(rows)}  # most ranks' are the same
        return [parsed[row] for row in rows]

    def _parse(self, row: bytes) -> Header:
        checksum, fingerprint, step, finite, scaled, *rates, flags = self._struct.unpack(row.ljust(self.size))
        bits = np.unpackbits(np.frombuffer(flags, np.uint8), count=self._flags, bitorder="little")
        return Header(fingerprint, step, rates, bits.view(bool), checksum, finite, scaled)


def description_of(rule: Rule, groups: Sequence[Group], params: Mapping[str, str]) -> dict[str, Any]:
    """What must be the same on every rank."""
    of_optimizer = {"the optimizer family": rule.family, "the number of parameter groups": len(groups)}
    return {**rule.options.describe(), **rule.settings(), **of_optimizer, **params}


def fingerprint(description: Mapping[str, Any]) -> int:
    return zlib.crc32(repr(description).encode())


class LockStep:
    """Every rank passes these checks the same headers, so all raise or repair together."""

    def __init__(self, title: str, topology: Topology) -> None:
        self._title, self._warned = title, set[str]()
        self.start_again(topology)

    def start_again(self, topology: Topology) -> None:
        self._topology, self._dropped_in_a_row = topology, dict[int, int]()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def require_same(self, description: Mapping[str, Any]) -> None:
        """Collective."""
        differences = self._topology.world.differences(description)
        if differences:
            raise RuntimeError(
                f"{self._title}'s ranks disagree: {differences}. Every rank needs the same version and options,"
                " and must add, freeze and unfreeze the same parameters at the same step."
            )

    def require_in_step(self, headers: Sequence[Header], description: Mapping[str, Any]) -> None:
        if len({header.fingerprint for header in headers}) > 1:
            self.require_same(description)
        if len({header.step for header in headers}) > 1:
            differences = describe_differences([{"the step": header.step} for header in headers])
            raise RuntimeError(
                f"{self._title}'s ranks are out of step: {differences}. Every rank must load the same checkpoint, and"
                " call optimizer.step() equally often."
            )

    def rates_differ(self, headers: Sequence[Header], what: str, used: str = "rank 0's") -> bool:
        differ = any(header.rates != headers[0].rates for header in headers)
        if differ:
            self.warn_once(
                "rates",
                f"The ranks' {what} differ, so {self._title} uses {used} on all of them. If a scheduler follows a"
                " metric, reduce that metric across ranks (sync_dist=True).",
            )
        return differ

    def weights_differ(self, headers: Sequence[Header], param: Param, step: int) -> bool:
        """``param`` is the one whose checksum the headers hold."""
        shards = self._topology.intra_node.size if param.is_sharded else 1
        ranks = [rank for rank, header in enumerate(headers) if header.checksum != headers[rank % shards].checksum]
        if ranks:
            self.warn_once(
                "weights",
                f"Parameter {param.index} differs between ranks {ranks[0] % shards} and {ranks[0]} at step {step}."
                f" {self._title} copies the first one's whenever it finds this, which costs bandwidth. Something other"
                " than the optimizer writes to the weights, or the ranks run on different hardware or builds of torch.",
            )
        return bool(ranks)

    def note_dropped(self, workers: Sequence[int], step: int, scaled: bool) -> None:
        """Call it for every step, with the workers that are known to have had a gradient that was not finite."""
        self._dropped_in_a_row = {worker: self._dropped_in_a_row.get(worker, 0) + 1 for worker in workers}
        for worker, count in self._dropped_in_a_row.items():
            name = self._topology.name(worker)
            if count >= (_MOST_DROPPED_WHEN_SCALED if scaled else _MOST_DROPPED):
                raise FloatingPointError(
                    f"The gradient on {name} has not been finite for {count} steps in a row, up to step {step}. None"
                    " of them reached the weights or the momentum. Check the data there, or lower the learning rate."
                )
            if count == 1 and not scaled:
                warnings.warn(f"The gradient on {name} is not finite at step {step}, and is left out.", stacklevel=2)
