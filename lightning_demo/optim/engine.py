"""One worker's side of a DeMo step: compress, exchange, check, update."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_demo import __version__
from lightning_demo.comm.link import Link, checksum
from lightning_demo.comm.traffic import Traffic, ring_all_reduce_bytes
from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.differences import describe_differences
from lightning_demo.optim.compress import Compressor, Recipe
from lightning_demo.optim.header import Header
from lightning_demo.optim.layout import Bucket, Layout, Slot, members
from lightning_demo.optim.rules import Rule
from lightning_demo.optim.state import Buffers, OptimizerState
from lightning_demo.optim.update import Updater

Groups = Sequence[Mapping[str, Any]]


class Engine:
    """All that an optimizer changes as it runs.

    It is an object of its own because the frameworks wrap optimizers in proxies, which keep any attribute that
    is set through them.
    """

    def __init__(self, rule: Rule, link: Link, steps: int = 0) -> None:
        self.rule, self.link, self.steps = rule, link, steps
        self.traffic = Traffic()
        self.overflows = 0  # workers whose loss scaler withheld their gradients in the last step
        self.gathered: dict[int, Any] = {}  # the workers' state, from consolidation until it is saved or stale
        self.framework_handles_scaler = False
        self.layout = Layout([], rule.options)
        self._buffers: Buffers | None = None
        self._description: dict[str, Any] = {}
        self._fingerprint = 0
        self._group_count = 0
        self._connected_workers = 1
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.rule, Link(), self.steps)  # a process group cannot be pickled

    @property
    def packet_bytes(self) -> int:
        return Header.size(self._group_count, len(self.layout.slots)) + self.layout.body_bytes

    def release_buffers(self) -> None:
        """Leave ``optimizer.state`` as the only owner of the state, before it is moved or replaced."""
        self._buffers = None

    def connect(self, groups: Groups, state: OptimizerState, broadcast: bool = True) -> None:
        """Follow any change in the parameters, and check that all workers made the same one."""
        current = members(groups, state)
        is_new_group = self.link.workers != self._connected_workers
        if not is_new_group and len(groups) == self._group_count and self.layout.describes(current):
            return
        layout = Layout(current, self.rule.options)
        description = _describe(layout, self.rule, len(groups))
        if is_new_group:
            self._raise_if_different(description)
            if broadcast:
                self.link.broadcast(param for group in groups for param in group["params"])
        elif description != self._description:
            self._announce(description)
        self.layout, self._group_count, self._buffers = layout, len(groups), None
        self._description, self._fingerprint = description, _fingerprint(description)
        self._connected_workers = self.link.workers

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, groups: Groups, state: OptimizerState, overflowed: bool = False) -> None:
        self.connect(groups, state)
        layout, rule = self.layout, self.rule
        if self._buffers is None or not self._buffers.back(state):
            self._buffers = Buffers(layout, rule, state)

        @cache
        def basis(bucket: Bucket) -> Basis:
            return Basis.of(rule.options.transform, bucket.height, bucket.width, self.steps, layout.device)

        body = slice(self.packet_bytes - layout.body_bytes, None)
        with exact_matmul(layout.device):
            with self.traffic.timing("compress_seconds", layout.device):
                recipes = [None] * len(layout.slots) if overflowed else self._take_recipes(groups, state)
                rates = [rule.rates(group) for group in groups]
                has_gradient = [recipe is not None for recipe in recipes]
                packet = self._new_packet(Header(self._fingerprint, self.steps, overflowed, rates, has_gradient))
                finite = Compressor(layout, rule, self._buffers, basis).fill(packet[body], recipes)
                if self.link.workers > 1 and layout.slots:
                    Header.stamp_checksum(packet, checksum(self._slot_to_check.param))
                Header.stamp_finite(packet, finite)

            packets, headers = self._exchange(packet)
            self._check(headers)

            with self.traffic.timing("compress_seconds", layout.device):
                by_slot = zip(layout.slots, *(header.has_gradient for header in headers), strict=True)
                used = {slot for slot, *has_gradient in by_slot if any(has_gradient)}
                Updater(layout, rule, groups, headers[0].rates, basis).apply(packets[:, body], used)

        self.steps += 1
        self.gathered = {}
        self.overflows = sum(header.overflowed for header in headers)
        self.traffic.add(
            steps=1,
            ddp_bytes=ring_all_reduce_bytes(layout.gradient_bytes, self.link.workers),
            packet_bytes=self.packet_bytes,
            bf16_bytes=2 * layout.elements,
        )

    def _take_recipes(self, groups: Groups, state: OptimizerState) -> list[Recipe | None]:
        conditioning = [self.rule.conditioning(group) for group in groups]
        recipes: list[Recipe | None] = []
        for slot in self.layout.slots:
            if slot.param.grad is None:
                recipes.append(None)
            else:
                state[slot.param]["step"] += 1
                recipes.append((conditioning[slot.group], state[slot.param]["step"]))
        return recipes

    def _new_packet(self, header: Header) -> Tensor:
        packet = torch.zeros(self.packet_bytes, dtype=torch.uint8, device=self.layout.device)
        header.write(packet)
        return packet

    def _exchange(self, packet: Tensor) -> tuple[Tensor, list[Header]]:
        with self.traffic.timing("wait_seconds", packet.device):
            packets = self.link.all_gather(packet)
        # In a ring all-gather each worker passes on every packet but the last one to reach it.
        moved = (len(packets) - 1) * len(packet)
        self.traffic.add(sent_bytes=moved, received_bytes=moved)
        return packets, Header.read_all(packets, self._group_count, len(self.layout.slots))

    def _announce(self, description: dict[str, Any]) -> None:
        """Tell of a new layout in a packet of the old size, which a worker that kept its layout can pair with."""
        if self.link.workers > 1:
            rates, absent = [(0.0, 0.0)] * self._group_count, [False] * len(self.layout.slots)
            _, headers = self._exchange(self._new_packet(Header(_fingerprint(description), 0, False, rates, absent)))
            if len({header.fingerprint for header in headers}) > 1:
                self._raise_if_different(description)

    def _raise_if_different(self, description: dict[str, Any]) -> None:
        if differences := describe_differences(self.link.all_gather_object(description)):
            raise RuntimeError(
                f"DeMo's ranks disagree: {differences}. Every rank needs the same version and options, and must"
                " add, freeze and unfreeze the same parameters at the same step."
            )

    def _check(self, headers: list[Header]) -> None:
        """Every worker reads the same headers, so all take the same branch, before any weight has changed."""
        if len({header.fingerprint for header in headers}) > 1:
            self._raise_if_different(self._description)
        if differences := describe_differences([{"the step": header.step} for header in headers]):
            raise RuntimeError(
                f"DeMo's ranks are out of step: {differences}. Every rank must load the same checkpoint, and call"
                " optimizer.step() equally often."
            )
        if broken := [rank for rank, header in enumerate(headers) if not header.finite]:
            assert self._buffers is not None
            self._buffers.clear_non_finite()
            raise FloatingPointError(
                f"The gradients on rank {', '.join(map(str, broken))} hold inf or NaN at step {self.steps}. The"
                " weights are unchanged. Check the loss and the batch there; with fp16, use a loss scaler."
            )
        if any(header.rates != headers[0].rates for header in headers):
            self._warn_once(
                "rates",
                "The ranks' learning rates or weight decays differ, so DeMo uses rank 0's on all of them. If a"
                " scheduler follows a metric, reduce that metric across ranks (sync_dist=True).",
            )
        if len({header.checksum for header in headers}) > 1:
            self._repair(self._slot_to_check)

    @property
    def _slot_to_check(self) -> Slot:
        return self.layout.slots[self.steps % len(self.layout.slots)]

    def _repair(self, slot: Slot) -> None:
        self._warn_once(
            "weights",
            f"Parameter {slot.index} differs between ranks at step {self.steps}. DeMo copies rank 0's whenever it"
            " finds this, which costs bandwidth. Something other than the optimizer writes to the weights, or the"
            " ranks run on different hardware or builds of torch.",
        )
        with self.traffic.timing("wait_seconds", self.layout.device):
            self.link.broadcast([slot.param])
        nbytes = slot.param.numel() * slot.param.element_size()
        self.traffic.add(sent_bytes=nbytes, received_bytes=nbytes)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


def _describe(layout: Layout, rule: Rule, groups: int) -> dict[str, Any]:
    return {
        "the lightning-demo version": __version__,
        **rule.settings(),
        "the optimizer family": rule.family,
        "the number of parameter groups": groups,
        **{
            f"trainable parameter {slot.index}": f"{list(slot.param.shape)} {slot.param.dtype} in group {slot.group}"
            for slot in layout.slots
        },
    }


def _fingerprint(description: dict[str, Any]) -> int:
    return zlib.crc32(repr(description).encode())
