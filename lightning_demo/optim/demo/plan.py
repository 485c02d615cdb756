"""What one rank compresses, where that lies in its packet, and what it updates."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.fused import choose_stages
from lightning_demo.optim.demo.header import HeaderFormat
from lightning_demo.optim.demo.layout import Layout, Slot, codec_for
from lightning_demo.optim.demo.members import Roster
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.shares import Shares, deal_matrices
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.optim.demo.state import Buffers
from lightning_demo.optim.engine import Groups
from lightning_demo.optim.shards import is_dtensor, local, shard_shapes

Recipes = dict[Slot, Recipe]


class Bodies(NamedTuple):
    """What the workers sent, a row each."""

    shared: Tensor
    own: Tensor


class Plan:
    """Built on every rank at once, and again whenever the roster changes.

    Each rank of a worker compresses its ``share`` of the ``shared`` parameters, and all of them update the whole.
    What it compresses and updates alone is its ``own``: its shards, or everything if it is the worker's only rank.
    A packet is a header, the share padded to the largest one, and the rank's own.
    """

    def __init__(self, roster: Roster, rule: Rule, topology: Topology) -> None:
        self.roster, self.rule, self.watched = roster, rule, roster.watched()
        members, ranks, place = roster.members, topology.intra_node.size, topology.intra_node.rank
        everything = Layout(members, rule.options)
        is_shared = {index: ranks > 1 and not is_dtensor(param) for index, _, param in members}
        self.device = everything.device
        self.own = everything.with_slots(slot for slot in everything.slots if not is_shared[slot.index])
        self.shared = everything.with_slots(slot for slot in everything.slots if is_shared[slot.index])
        self.shares = Shares(self.shared, ranks)
        self.share, self._partial = self.shares.of(place)
        self._shards = [slot for slot in self.own.slots if slot.param is not slot.owner]

        # Orthogonalising is most of Muon's work, so one rank does it and hands the others the new weights.
        self.matrices = deal_matrices(self.shared, ranks) if rule.update == "muon" and self.shared.slots else []
        left_to_others = {slot for other, hand in enumerate(self.matrices) if other != place for slot in hand}
        self._updated = self.shared.with_slots(slot for slot in self.shared.slots if slot not in left_to_others)

        self.format = HeaderFormat(roster.groups, [group for _, group, _ in members], self.device)
        self.own_at = self.format.size + 4 * -(-max(self.shares.sizes) // 4)
        self.packet_bytes = self.own_at + self.own.body_bytes
        self._count_for_worker(ranks)

        # Choosing is collective, so it goes by the roster: a layout may be empty on some ranks only.
        layouts = [self.share, self._updated] * any(is_shared.values()) + [self.own] * (not all(is_shared.values()))
        chosen = {layout: choose_stages(layout, rule, topology.world.all_gather_object) for layout in layouts}
        self._stages: dict[Layout, Stages] = {layout: stages for layout, stages in chosen.items() if layout.slots}
        row_of = {index: row for row, (index, _, _) in enumerate(members)}
        self._rows = {
            layout: torch.tensor([row_of[slot.index] for slot in layout.slots], dtype=torch.int64, device=self.device)
            for layout in (self._updated, self.own)
        }
        self._muon_scales: dict[Layout, tuple[list[float], Tensor]] = {}

    def _count_for_worker(self, ranks: int) -> None:
        self.worker_bytes, self.elements, self.gradient_bytes = ranks * self.own_at, 0, 0
        for _, _, param in self.roster.members:
            elements = (param if ranks > 1 else local(param)).numel()
            self.elements += elements
            self.gradient_bytes += elements * param.element_size()
            if ranks > 1 and is_dtensor(param):
                for tiling in (Tiling.of(shape, self.rule.options.chunk) for shape in shard_shapes(param) if shape[0]):
                    self.worker_bytes += tiling.tiles * codec_for(tiling, self.rule.options).tile_bytes
        if ranks == 1:
            self.worker_bytes += self.own.body_bytes

    def follow_storage(self) -> None:
        """Point the slots' views at the weights again, in case a parameter's ``data`` was replaced."""
        for slot in self._shards:
            slot.param.data = local(slot.owner)
        # Where the strides forbid a view this is a copy, which will do: a share's weights are only read.
        for slot, (whole, rows) in self._partial.items():
            slot.param.data = whole.tiling.by_rows(whole.param)[rows]

    def recipes(self, by_index: dict[int, Recipe]) -> Recipes:
        """The parts of the members' recipes that this rank compresses."""
        recipes = {}
        for slot in self.share.slots + self.own.slots:
            if recipe := by_index.get(slot.index):
                if slot in self._partial:
                    whole, rows = self._partial[slot]
                    recipe = recipe._replace(gradient=whole.tiling.by_rows(recipe.gradient)[rows])
                recipes[slot] = recipe
        return recipes

    def all_finite(self, recipes: Recipes) -> Tensor:
        finite = torch.ones((), dtype=torch.bool, device=self.device)
        for layout in (self.share, self.own):
            if stages := self._stages.get(layout):
                finite &= stages.all_finite([recipes.get(slot) for slot in layout.slots])
        return finite

    def compress(self, packet: Tensor, buffers: Buffers, recipes: Recipes, proceed: Tensor, step: int) -> None:
        for layout, start in ((self.share, self.format.size), (self.own, self.own_at)):
            if stages := self._stages.get(layout):
                body = packet[start : start + layout.body_bytes]
                stages.compress(body, buffers, [recipes.get(slot) for slot in layout.slots], proceed, step)

    def update(self, bodies: Bodies, rates: Tensor, groups: Groups, step: int) -> None:
        """``rates`` has a row for each member. The other ranks' ``matrices`` are left for them to send."""
        shared = bodies.shared
        if self.matrices and self._updated.slots:
            shared = torch.cat([shared[:, self.shared.spans[slot]] for slot in self._updated.spans], dim=1)
        for layout, data in ((self._updated, shared), (self.own, bodies.own)):
            if stages := self._stages.get(layout):
                slot_rates = rates.index_select(0, self._rows[layout])
                if self.rule.update == "identity":
                    slot_rates[:, 0] /= len(data)
                elif self.rule.update == "muon":
                    slot_rates[:, 0] *= self._scales_for_muon(layout, groups)
                stages.update(data, slot_rates, step)

    def _scales_for_muon(self, layout: Layout, groups: Groups) -> Tensor:
        scales = [
            1.0 if slot.tiling.is_vector else self.rule.muon_scale(groups[slot.group], slot.tiling)
            for slot in layout.slots
        ]
        if layout not in self._muon_scales or self._muon_scales[layout][0] != scales:
            on_host = torch.tensor(scales, dtype=torch.float32, device="cpu", pin_memory=self.device.type == "cuda")
            self._muon_scales[layout] = scales, on_host.to(self.device, non_blocking=True)
        return self._muon_scales[layout][1]
