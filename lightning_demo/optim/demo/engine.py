"""One worker's side of a DeMo step: compress, exchange, check, update."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.comm.link import HostCopy, checksum
from lightning_demo.comm.team import Team
from lightning_demo.comm.traffic import ring_all_reduce_bytes
from lightning_demo.differences import describe_differences
from lightning_demo.optim.checkpoint import choose_sources
from lightning_demo.optim.demo import checkpoint
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.fused import choose_stages
from lightning_demo.optim.demo.header import Header, HeaderFormat
from lightning_demo.optim.demo.layout import Layout, Slot, members
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.optim.demo.state import Buffers
from lightning_demo.optim.engine import Engine, Groups, OptimizerState, fingerprint


class _Unread(NamedTuple):
    headers: HostCopy
    step: int
    counted: list[dict[str, Any]]  # the state of the parameters whose gradients were counted


class DeMoEngine(Engine):
    def __init__(self, rule: Rule, team: Team, steps: int = 0) -> None:
        super().__init__(rule.options, team, steps)
        self.rule = rule
        self.layout = Layout([], rule.options)
        self._stages = Stages(self.layout, rule)
        self._format = HeaderFormat(0, [], self.layout.device)
        self._buffers: Buffers | None = None
        self._unread: _Unread | None = None
        self._headers: list[Header] = []
        self._unchecked_step: int | None = None
        self._description: dict[str, Any] = {}
        self._fingerprint = 0
        self._group_count = 0
        self._connected_workers = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return DeMoEngine, (self.rule, Team.of_group(), self.steps)  # a process group cannot be pickled

    @property
    def packet_bytes(self) -> int:
        return self._format.size + self.layout.body_bytes

    @override
    def settings(self) -> dict[str, Any]:
        return self.rule.settings()

    @override
    def expected_bytes(self) -> tuple[float, float]:
        workers = self.team.workers
        return (workers - 1) * self.packet_bytes, ring_all_reduce_bytes(self.layout.gradient_bytes, workers)

    @override
    def release_buffers(self) -> None:
        self._buffers = None

    @override
    def connect(self, groups: Groups, state: OptimizerState, broadcast: bool = True) -> None:
        """Follow any change in the parameters, and check that all workers made the same one."""
        current = members(groups, state)
        is_new_group = self.team.workers != self._connected_workers
        if not is_new_group and len(groups) == self._group_count and self.layout.describes(current):
            return
        layout = Layout(current, self.rule.options)
        description = self._describe_layout(layout, len(groups))
        if is_new_group:
            self._raise_if_different(description)
            if broadcast:
                self.team.everyone.broadcast(param for group in groups for param in group["params"])
        elif description != self._description:
            self._announce(description)
        self.layout, self._group_count, self._buffers = layout, len(groups), None
        self._description, self._fingerprint = description, fingerprint(description)
        self._connected_workers = self.team.workers
        self._format = HeaderFormat(len(groups), [slot.group for slot in layout.slots], layout.device)
        self._stages = choose_stages(layout, self.rule, self.team.everyone.all_gather_object)

    @override
    def _step(self, groups: Groups, state: OptimizerState, overflowed: bool, scaled: bool) -> None:
        self._act_on_headers()
        self.connect(groups, state)
        layout, stages = self.layout, self._stages
        if self._buffers is None or not self._buffers.back(state):
            self._buffers = Buffers(layout, self.rule, state)

        body = slice(self._format.size, None)
        with self.traffic.timing("compress_seconds", layout.device):
            recipes = [None] * len(layout.slots) if overflowed else self._take_recipes(groups, state)
            rates = [self.rule.rates(group) for group in groups]
            has_gradient = [recipe is not None for recipe in recipes]
            packet = self._new_packet(Header(self._fingerprint, self.steps, scaled, rates, has_gradient))
            if not overflowed:
                finite = stages.all_finite(recipes)
                stages.compress(packet[body], self._buffers, recipes, finite, self.steps)
                self._format.stamp_finite(packet, finite)
            if self.team.workers > 1 and layout.slots:
                self._format.stamp_checksum(packet, checksum(self._slot_to_check(self.steps).param))

        packets = self._exchange(packet)
        counted = [state[slot.param] for slot, recipe in zip(layout.slots, recipes, strict=True) if recipe]
        self._unread = _Unread(HostCopy(packets[:, : self._format.size]), self.steps, counted)
        if layout.device.type != "cuda":
            self._act_on_headers()

        with self.traffic.timing("compress_seconds", layout.device):
            stages.update(packets[:, body], self._rates_to_apply(packets, groups), self.steps)

        self.traffic.add(
            ddp_bytes=self.expected_bytes()[1], packet_bytes=self.packet_bytes, bf16_bytes=2 * layout.elements
        )

    @property
    @override
    def overflowed_elsewhere(self) -> bool:
        self.settle()
        return not all(header.finite for header in self._headers)

    @property
    @override
    def step_was_skipped(self) -> bool:
        self.settle()
        return bool(self._headers) and not any(header.finite for header in self._headers)

    @override
    def save(self, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
        self.settle()
        return checkpoint.save(self.rule, self.team.worker, params, state)

    @override
    def load(self, saved: Mapping[str, Any], params: Sequence[Tensor]) -> dict[Tensor, Any]:
        checkpoint.check_settings(saved["settings"], self.rule)
        sources = choose_sources(saved, self) if saved["shapes"] else []
        return checkpoint.load(self.rule, list(saved["shapes"]), sources, params)

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> dict[Tensor, Any]:
        if any(foreign.values()):
            warnings.warn("This optimizer state was not saved by DeMo, whose momentum starts from zero.", stacklevel=2)
        return {}

    def settle(self) -> None:
        """Read the last step's headers. A GPU's are left until they are needed, so that its host can run ahead."""
        if (unread := self._unread) is not None:
            self._headers, self._unread = self._format.read(unread.headers.wait()), None
            self._unchecked_step = unread.step
            if not self._headers[self.team.worker].finite:
                for entry in unread.counted:
                    entry["step"] -= 1

    def _take_recipes(self, groups: Groups, state: OptimizerState) -> list[Recipe | None]:
        conditioning = [self.rule.conditioning(group) for group in groups]
        recipes: list[Recipe | None] = []
        for slot in self.layout.slots:
            if (gradient := slot.param.grad) is None:
                recipes.append(None)
            else:
                entry = state[slot.param]
                entry["step"] += 1
                dense = gradient.to_dense() if gradient.is_sparse else gradient
                recipes.append(Recipe(dense, conditioning[slot.group], entry["step"]))
        return recipes

    def _new_packet(self, header: Header) -> Tensor:
        packet = torch.zeros(self.packet_bytes, dtype=torch.uint8, device=self.layout.device)
        self._format.write(header, packet)
        return packet

    def _exchange(self, packet: Tensor) -> Tensor:
        with self.traffic.timing("wait_seconds", packet.device):
            packets = self.team.lane.all_gather(packet)
        # In a ring all-gather each worker passes on every packet but the last one to reach it.
        moved = (len(packets) - 1) * len(packet)
        self.traffic.add(sent_bytes=moved, received_bytes=moved)
        return packets

    def _rates_to_apply(self, packets: Tensor, groups: Groups) -> Tensor:
        rates = self._format.rates_to_apply(packets, packets[0])
        if self.rule.update == "identity":
            rates[:, 0] /= len(packets)
        elif self.rule.update == "muon":
            scales = [
                1.0 if slot.tiling.is_vector else self.rule.muon_scale(groups[slot.group], slot.tiling)
                for slot in self.layout.slots
            ]
            rates[:, 0] *= rates.new_tensor(scales)
        return rates

    def _announce(self, description: dict[str, Any]) -> None:
        """Tell of a new layout in a packet of the old size, which a worker that kept its layout can pair with."""
        if self.team.workers > 1:
            rates, absent = [(0.0, 0.0)] * self._group_count, [False] * len(self.layout.slots)
            packets = self._exchange(self._new_packet(Header(fingerprint(description), 0, False, rates, absent)))
            if len({header.fingerprint for header in self._format.read(packets)}) > 1:
                self._raise_if_different(description)

    def _act_on_headers(self) -> None:
        """Every worker reads the same headers, so all take the same branch. Out of step, no weight has changed."""
        self.settle()
        headers, step, self._unchecked_step = self._headers, self._unchecked_step, None
        if step is None:
            return
        if len({header.fingerprint for header in headers}) > 1:
            self._raise_if_different(self._description)
        if differences := describe_differences([{"the step": header.step} for header in headers]):
            raise RuntimeError(
                f"DeMo's ranks are out of step: {differences}. Every rank must load the same checkpoint, and call"
                " optimizer.step() equally often."
            )
        dropped = [worker for worker, header in enumerate(headers) if not header.finite]
        self._note_dropped(dropped, step, any(header.scaled for header in headers))
        if any(header.rates != headers[0].rates for header in headers):
            self._warn_once(
                "rates",
                "The ranks' learning rates or weight decays differ, so DeMo uses rank 0's on all of them. If a"
                " scheduler follows a metric, reduce that metric across ranks (sync_dist=True).",
            )
        if len({header.checksum for header in headers}) > 1:
            self._repair(self._slot_to_check(step))

    def _slot_to_check(self, step: int) -> Slot:
        return self.layout.slots[step % len(self.layout.slots)]

    def _repair(self, slot: Slot) -> None:
        self._warn_once(
            "weights",
            f"Parameter {slot.index} differs between ranks at step {self.steps}. DeMo copies rank 0's whenever it"
            " finds this, which costs bandwidth. Something other than the optimizer writes to the weights, or the"
            " ranks run on different hardware or builds of torch.",
        )
        with self.traffic.timing("wait_seconds", self.layout.device):
            self.team.everyone.broadcast([slot.param])
        nbytes = slot.param.numel() * slot.param.element_size()
        self.traffic.add(sent_bytes=nbytes, received_bytes=nbytes)

    def _describe_layout(self, layout: Layout, groups: int) -> dict[str, Any]:
        slots = {
            f"trainable parameter {slot.index}": f"{list(slot.param.shape)} {slot.param.dtype} in group {slot.group}"
            for slot in layout.slots
        }
        return self._describe(
            {"the optimizer family": self.rule.family, "the number of parameter groups": groups, **slots}
        )
