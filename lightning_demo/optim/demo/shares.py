"""Dividing the work on whole parameters among the ranks of a worker."""

from dataclasses import replace
from itertools import pairwise

from lightning_demo.optim.demo.layout import Layout, Slot

Cuts = tuple[int, ...]  # the rank in place p of a worker has a parameter's tiles from cuts[p] up to cuts[p + 1]


class Shares:
    """A layout's body, cut between bands into a run for each rank, as evenly as bands allow.

    A share's own layout has just that run as its body, so the ranks' bodies, end to end, are the whole layout's.
    """

    def __init__(self, layout: Layout, ranks: int) -> None:
        self._layout = layout
        self.cuts: dict[int, Cuts] = {}  # by parameter index
        self.sizes = [0] * ranks  # in bytes
        for slot, span in layout.spans.items():
            tiling = slot.tiling
            band_bytes = (span.stop - span.start) // tiling.bands
            ideal = [(layout.body_bytes * place / ranks - span.start) / band_bytes for place in range(ranks + 1)]
            bands = [min(max(round(band), 0), tiling.bands) for band in ideal]
            self.cuts[slot.index] = tuple(band * tiling.tiles_per_band for band in bands)
            for place, (first, last) in enumerate(pairwise(bands)):
                self.sizes[place] += (last - first) * band_bytes

    def of(self, place: int) -> tuple[Layout, dict[Slot, tuple[Slot, slice]]]:
        """One rank's layout, and for its slots that are only some rows, the whole slot and the rows."""
        slots, partial = [], {}
        for whole in self._layout.spans:
            tiles = run_of(self.cuts[whole.index], place)
            if len(tiles) == whole.tiling.tiles:
                slots.append(whole)
            elif tiles:
                rows, tiling = whole.tiling.part(tiles)
                slots.append(replace(whole, param=whole.tiling.by_rows(whole.param.detach())[rows], tiling=tiling))
                partial[slots[-1]] = whole, rows
        return self._layout.with_slots(slots), partial


def run_of(cuts: Cuts, place: int) -> range:
    return range(cuts[place], cuts[place + 1])


def deal_matrices(layout: Layout, ranks: int) -> list[list[Slot]]:
    """The matrices that each rank orthogonalises. The costliest go first, each to the rank with the least work."""

    def cost(slot: Slot) -> int:
        return slot.tiling.rows * slot.tiling.cols * min(slot.tiling.rows, slot.tiling.cols)

    hands: list[list[Slot]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for slot in sorted((slot for slot in layout.slots if not slot.tiling.is_vector), key=cost, reverse=True):
        place = work.index(min(work))
        hands[place].append(slot)
        work[place] += cost(slot)
    return hands
