"""Weights that the script has written to. The steps that have yet to be sent were meant for the old ones."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_demo.compression.layout import Buffers, Layout
from lightning_demo.methods.demo.plan import Plan
from lightning_demo.ops.transfers import upload

_QUIET_STEPS = 64

Saved = Mapping[str, list[Tensor]]


class Overwrites:
    """Finds the tiles whose weights have changed since the last update, and empties their part of the buffer.

    A script that writes again and again, as with a mask or a clamp, is steering its steps rather than replacing them.
    So within ``_QUIET_STEPS`` of the last write, a tile is emptied only if a write is larger than what it holds.
    """

    def __init__(self, plan: Plan, saved: Saved | None = None) -> None:
        """Each list has a tensor for each bucket that this rank compresses."""
        self._plan = plan
        buckets = [bucket for compressor in plan.senders for bucket in compressor.layout.buckets]
        if saved and [each.shape for each in saved["signatures"]] == [(each.tiles, each.height) for each in buckets]:
            self._signatures = [each.to(plan.device) for each in saved["signatures"]]
            self._written_at = [each.to(plan.device, copy=True) for each in saved["written_at"]]
        else:
            self.note_weights()
            self._written_at = [torch.full((each.tiles,), -_QUIET_STEPS, device=plan.device) for each in buckets]

        # For each tile, in the order of the buckets: its parameter's row in the plan's rates.
        row_of = {index: row for row, index in enumerate(plan.by_index)}
        slots = [slot for bucket in buckets for slot in bucket.slots]
        rows, counts = [row_of[slot.index] for slot in slots], [slot.tiling.tiles for slot in slots]
        self._rows = upload(rows, torch.int64, plan.device).repeat_interleave(
            upload(counts, torch.int64, plan.device), output_size=sum(counts)
        )

    def note_weights(self, known: Mapping[Layout, list[Tensor]] | None = None) -> None:
        """``known`` has the signatures that an update has just taken."""
        self._signatures = []
        for compressor in self._plan.senders:
            self._signatures += (known or {}).get(compressor.layout) or compressor.signatures()

    def state_dict(self) -> Saved:
        return {"signatures": self._signatures, "written_at": [each.clone() for each in self._written_at]}

    def drop(self, buffers: Buffers, step: int) -> tuple[Tensor, Tensor]:
        """Returns which tiles were emptied, and for each parameter, how many of its tiles had a first write.

        The second depends on the weights alone, so it is the same on all workers.
        """
        before, nothing = self._signatures, torch.zeros(0, dtype=torch.bool, device=self._plan.device)
        self.note_weights()
        dropped: list[Tensor] = []
        are_first: list[Tensor] = []
        for compressor in self._plan.senders:
            its = slice(len(dropped), len(dropped) + len(compressor.layout.buckets))
            changes, firsts = compressor.find_writes(
                before[its], self._signatures[its], self._written_at[its], step, since=step - _QUIET_STEPS
            )
            dropped += compressor.drop_overwritten(buffers, changes, firsts)
            are_first += firsts
        counts = torch.zeros(len(self._plan.by_index), dtype=torch.int32, device=self._plan.device)
        return torch.cat([nothing, *dropped]), counts.index_add_(0, self._rows, torch.cat([nothing, *are_first]).int())
