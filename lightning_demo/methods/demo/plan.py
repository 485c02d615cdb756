"""What one rank compresses, where that lies in its packet, and what it updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.compressor import Changes, TileCompressor
from lightning_demo.compression.dispatch import choose_compressor
from lightning_demo.compression.inputs import GradInput, GradInputs
from lightning_demo.compression.layout import Buffers, Layout, Slot
from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.demo.statistics import SAMPLE_BYTES
from lightning_demo.ops import reductions
from lightning_demo.ops.shards import local, shard_shapes
from lightning_demo.ops.transfers import upload
from lightning_demo.sync import header
from lightning_demo.sync.params import Group, Param, ParamSet, State, rank_owned
from lightning_demo.sync.shares import NodeShares

WeightsOf = Callable[[Param], Tensor]  # the tensor that the packets update
Signatures = Mapping[Layout, list[Tensor]]


def weights_in_model(param: Param) -> Tensor:
    return local(param.tensor).detach() if param.is_sharded else param.tensor


class Bodies(NamedTuple):
    """What the workers sent, a row each."""

    shared: Tensor
    own: Tensor

    def rows(self, which: slice) -> "Bodies":
        return Bodies(self.shared[which], self.own[which])


class PacketLayout:
    """A packet is a header, this rank's ``share`` padded to the largest one, and its ``own``.

    Each rank of a worker compresses its share of the ``shared`` parameters, and all of them update the whole.
    It keeps Adam's moments for the ``rest`` too, so that any one rank can save them.
    What a rank compresses and updates alone is its own: its shards, or everything if it is the worker's only rank.
    """

    def __init__(
        self, params: ParamSet, rule: DeMoRule, ranks: int = 1, place: int = 0, weights_of: WeightsOf = weights_in_model
    ) -> None:
        self.params, self.rule, self.device, settings = params, rule, params.device, rule.compression
        self.by_index = {param.index: param for param in params.trainable}
        slots: dict[bool, list[Slot]] = {False: [], True: []}
        self.orthogonalized = rule.orthogonalized(params.all)
        for param in params.trainable:
            tensor = weights_of(param)
            if tensor.numel():
                tiling, is_orthogonalized = Tiling.of(tensor.shape, settings.chunk), param.index in self.orthogonalized
                slot = Slot(tensor, tiling, param.index, is_orthogonalized, input_dtype=param.tensor.dtype)
                slots[ranks > 1 and not param.is_sharded].append(slot)
        self.own, self.shared = Layout(slots[False], settings), Layout(slots[True], settings)

        # The shares are cut between bands, so the ranks' bodies, end to end, are the shared layout's.
        spans = self.shared.spans
        bands = [(slot.tiling.bands, (span.stop - span.start) // slot.tiling.bands) for slot, span in spans.items()]
        self.shares = NodeShares(bands, ranks)
        self.cuts: dict[int, tuple[int, ...]] = {}  # by parameter: the first tile of each rank, and the end
        self._partial: dict[Slot, tuple[Slot, slice]] = {}  # for a slot of some rows: the whole slot, and the rows
        share, rest = [], []
        for whole, cuts in zip(spans, self.shares.cuts, strict=True):
            cuts = self.cuts[whole.index] = tuple(band * whole.tiling.tiles_per_band for band in cuts)
            share += self._part(whole, range(cuts[place], cuts[place + 1]))
            if settings.normalizes:
                rest += self._part(whole, range(cuts[place])) + self._part(whole, range(cuts[place + 1], cuts[-1]))
        self.share, self.rest = Layout(share, settings), Layout(rest, settings)

        # Each group's (step size, decay), and whether each parameter has a gradient. Whole words keep the body aligned.
        flags = 32 * -(-len(params.trainable) // 32)
        has_sample = rule.chooses_topk or (rule.sends_steps and rule.options.gain is None)
        self.format = header.HeaderFormat(2 * len(params.groups), "f", flags, spare=SAMPLE_BYTES * has_sample)
        self.own_at = self.format.size + 4 * -(-max(self.shares.sizes) // 4)
        self.packet_bytes = self.own_at + self.own.body_bytes
        self.sent = ((self.share, self.format.size), (self.own, self.own_at))  # each with its place in the packet

        # These count all of the worker's ranks.
        held = [param.tensor if ranks > 1 else local(param.tensor) for param in params.trainable]
        self.elements = sum(tensor.numel() for tensor in held)
        self.gradient_bytes = sum(tensor.numel() * tensor.element_size() for tensor in held)
        shards = (shape for p in params.trainable if p.is_sharded for shape in shard_shapes(p.tensor) if shape[0])
        self.worker_bytes = ranks * self.own_at + sum(map(settings.nbytes, shards)) if ranks > 1 else self.packet_bytes
        self.header_bytes = ranks * self.format.size

    def _part(self, whole: Slot, tiles: range) -> list[Slot]:
        """A slot for a run of whole bands, unless the run is empty."""
        if len(tiles) in (0, whole.tiling.tiles):
            return [whole] * bool(tiles)
        rows, tiling = whole.tiling.part(tiles)
        part = replace(whole, tensor=whole.tiling.by_rows(whole.tensor.detach())[rows], tiling=tiling)
        self._partial[part] = whole, rows
        return [part]


class Plan(PacketLayout):
    """The layout with its compressors. It is built on every rank at once, and again whenever the parameters change."""

    def __init__(self, params: ParamSet, rule: DeMoRule, topology: Topology, weights_of: WeightsOf) -> None:
        ranks, place = topology.intra_node.size, topology.intra_node.rank
        super().__init__(params, rule, ranks, place, weights_of)
        self.signature, self._marks = params.signature(), _marks(params.groups)

        # Orthogonalising is most of Muon's work, so one rank does it and sends the others the new weights.
        self.matrices = _assign_matrices(self.shared, ranks) if rule.update == "muon" and self.shared.slots else []
        others = {slot for other, slots in enumerate(self.matrices) if other != place for slot in slots}
        self._updated = Layout((slot for slot in self.shared.slots if slot not in others), rule.compression)

        # Choosing is collective, so it goes by the parameters: a layout may be empty on some ranks only.
        is_shared = [ranks > 1 and not param.is_sharded for param in params.trainable]
        layouts = [self.share, self.rest, self._updated] * any(is_shared) + [self.own] * (not all(is_shared))
        chosen = {layout: choose_compressor(layout, topology.world.all_gather_object) for layout in layouts}
        self._compressors: dict[Layout, TileCompressor] = {each: chosen[each](each) for each in chosen if each.slots}

        numbers, row_of = (
            torch.arange(len(self.by_index), device=self.device),
            {i: n for n, i in enumerate(self.by_index)},
        )
        self._flag_byte, self._flag_bit = self.format.flags_at + numbers // 8, (2 ** (numbers % 8)).to(torch.uint8)
        self._group_of = upload([param.group_index for param in params.trainable], torch.int64, self.device)
        self._rows = {
            layout: upload([row_of[slot.index] for slot in layout.slots], torch.int64, self.device)
            for layout in (self._updated, self.own)
        }
        of_own = ((slot, self.by_index[slot.index]) for slot in self.own.slots)
        # Master weights have another dtype, and are no views.
        self._shards = [slot for slot, param in of_own if param.is_sharded and slot.tensor.dtype == param.tensor.dtype]

    @property
    def senders(self) -> list[TileCompressor]:
        """In the order of the packet."""
        self._follow_storage()
        return [self._compressors[layout] for layout, _ in self.sent if layout.slots]

    def is_current(self, groups: Sequence[Group], state: State) -> bool:
        """True only if new parameters would have the same signature, at a fraction of the cost of comparing it."""
        is_thawed = any(param.tensor.grad is not None or state.get(param.tensor) for param in self.params.frozen)
        return _marks(groups) == self._marks and not is_thawed

    def new_packet(self, start: header.Header) -> Tensor:
        packet, on_host = torch.zeros(self.packet_bytes, dtype=torch.uint8, device=self.device), self.format.pack(start)
        packet[: len(on_host)].copy_(on_host.pin_memory() if packet.is_cuda else on_host, non_blocking=True)
        return packet

    def inputs(self, by_index: Mapping[int, GradInput]) -> dict[Layout, GradInputs]:
        """The parts of the parameters' gradients that this rank compresses."""
        return {each.layout: self._parts(each.layout, by_index) for each in self.senders}

    def take_in(self, sent: Mapping[int, GradInput], idle: Mapping[int, GradInput], proceed: Tensor) -> None:
        """Update the moments that compressing does not: those of the ``rest``, and of parameters that stand still."""
        if self.rest.slots:
            self._compressors[self.rest].take_in(self._parts(self.rest, {**sent, **idle}), proceed)
        for compressor in self.senders if idle else ():
            compressor.take_in(self._parts(compressor.layout, idle), proceed)

    def _parts(self, layout: Layout, by_index: Mapping[int, GradInput]) -> GradInputs:
        def part(slot: Slot) -> GradInput | None:
            each = by_index.get(slot.index)
            if each is None or slot not in self._partial:
                return each
            whole, rows = self._partial[slot]
            moments = each.moments and each.moments.part(rows, whole.tiling.cols)
            return each._replace(gradient=whole.tiling.by_rows(each.gradient)[rows], moments=moments)

        return list(map(part, layout.slots))

    def squared_norms(self, buffers: Buffers) -> Tensor:
        """Of this rank's buffers, and of the weights that they belong to."""
        weights = [slot.tensor for compressor in self.senders for slot in compressor.layout.slots]
        return torch.stack([reductions.norm(each, self.device) for each in (list(buffers.values()), weights)]).square()

    def all_finite(self, inputs: Mapping[Layout, GradInputs]) -> Tensor:
        flags = [self._compressors[layout].all_finite(each) for layout, each in inputs.items()]
        return reduce(and_, flags) if flags else torch.ones((), dtype=torch.bool, device=self.device)

    def bodies_in(self, packet: Tensor) -> list[tuple[TileCompressor, Tensor]]:
        return [(self._compressors[each], packet[at : at + each.body_bytes]) for each, at in self.sent if each.slots]

    def rates_to_apply(self, headers: Tensor) -> Tensor:
        """Each parameter's (step size, decay) from the first of these headers, worked out on the device.

        They are zero where no worker had a finite gradient, and everywhere if the workers are out of step.
        """
        present = (headers.index_select(1, self._flag_byte) & self._flag_bit) * headers[:, header.FINITE, None]
        in_step = (headers[:, header.FINGERPRINT_AND_STEP] == headers[0, header.FINGERPRINT_AND_STEP]).all()
        rates = headers[0, header.RATES : self.format.flags_at].clone().view(torch.float32)  # a fresh copy is aligned
        if self.rule.sends_steps:  # the learning rate is in the packets
            rates[::2] = rates[::2] != 0
        return rates.view(-1, 2).index_select(0, self._group_of) * (present.any(dim=0) * in_step).unsqueeze(1)

    def update(self, bodies: Bodies, rates: Tensor, groups: Sequence[Group], step: int) -> Signatures:
        """``rates`` has a row for each parameter. The other ranks' ``matrices`` are left for them to send.

        Returns the signatures of the new weights, where they are needed and come with the update.
        """
        self._follow_storage()
        shared, signatures = bodies.shared, {}
        if self.matrices and self._updated.slots:
            shared = torch.cat([shared[:, self.shared.spans[slot]] for slot in self._updated.spans], dim=1)
        for layout, data in ((self._updated, shared), (self.own, bodies.own)):
            if layout.slots:
                slot_rates = rates.index_select(0, self._rows[layout])
                if self.rule.compression.phi == "identity":
                    slot_rates[:, 0] /= len(data)
                elif self.rule.update == "muon":
                    of_slots = ((groups[self.by_index[slot.index].group_index], slot.tiling) for slot in layout.slots)
                    slot_rates[:, 0] *= upload(
                        [self.rule.muon_scale(*each) for each in of_slots], torch.float32, self.device
                    )
                if layout is self.own and self.rule.sends_steps:
                    signatures[layout] = self._compressors[layout].update_and_sign(data, slot_rates, step)
                else:
                    self._compressors[layout].update(data, slot_rates, step)
        return signatures

    def changes(self, bodies: Bodies, factor: float) -> Changes:
        """Of one worker's packet, under a rule that sends steps and has no transform."""
        changes: dict[int, Sequence[Tensor]] = {}
        for layout, body in ((self._updated, bodies.shared), (self.own, bodies.own)):
            if layout.slots:
                changes.update(self._compressors[layout].changes(body, factor))
        return changes

    def sent_share(self, packet: Tensor, buffers: Buffers) -> float:
        """The packet's share of the squared norm that this rank's momentum had before it was taken out.

        What was sent is a projection S of the momentum and its lead, M, and R = M - alpha S is left, so
        |M|^2 = |R|^2 + alpha (2 - alpha) |S|^2. Taking the buffer for R spares the kernels a second output.
        """
        sent, alpha = 0.0, self.rule.compression.alpha
        for layout, start in self.sent:
            for bucket, _, data in layout.sections(packet[start:]):
                positions, values = bucket.codec.decode(data)
                sent += (
                    float(values.new_zeros(len(data), bucket.codec.size).scatter_add_(1, positions, values).norm()) ** 2
                )
        left = sum(float(buffer.norm()) ** 2 for buffer in buffers.values())
        return sent / (left + alpha * (2 - alpha) * sent) if sent else 0.0

    def _follow_storage(self) -> None:
        """Point the slots' views at the weights again, in case a parameter's ``data`` was replaced."""
        for slot in self._shards:
            slot.tensor.data = local(self.by_index[slot.index].tensor)
        # Where the strides forbid a view this is a copy, which will do: a share's weights are only read.
        for slot, (whole, rows) in self._partial.items():
            slot.tensor.data = whole.tiling.by_rows(whole.tensor)[rows]


def _marks(groups: Sequence[Group]) -> list[Any]:
    marks = [[(id(p), p.requires_grad, p.shape, p.dtype, p.device) for p in group["params"]] for group in groups]
    return [marks, set(rank_owned(groups))]


def _assign_matrices(layout: Layout, ranks: int) -> list[list[Slot]]:
    """The matrices that each rank orthogonalises. The costliest go first, each to the rank with the least work."""

    def cost(slot: Slot) -> int:
        return slot.tiling.rows * slot.tiling.cols * min(slot.tiling.rows, slot.tiling.cols)

    assigned: list[list[Slot]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for slot in sorted((slot for slot in layout.slots if not slot.tiling.is_vector), key=cost, reverse=True):
        place = work.index(min(work))
        assigned[place].append(slot)
        work[place] += cost(slot)
    return assigned
