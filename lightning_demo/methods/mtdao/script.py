"""Taking in what the script does between two steps: writing to the weights, and resetting or loading the state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_demo.methods.mtdao import checkpoint
from lightning_demo.methods.mtdao.agreed import AgreedWeights
from lightning_demo.methods.mtdao.rules import WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import ANCHOR, absorb_aliases, anchors_of, drop_pending, entry_of, sync_state
from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.params import Entry, Param, State


@dataclass
class ScriptChanges:
    """None of them may part the workers. Everything here is local."""

    agreed: AgreedWeights = field(default_factory=AgreedWeights)
    written: set[int] = field(default_factory=set)  # the parameters that it has written to since the last header
    was_loaded: bool = False  # until the next training pass
    loaded: dict[int, checkpoint.LoadedWeights] = field(default_factory=dict)  # until the model has been loaded too
    kept: dict[Tensor, Entry] = field(default_factory=dict)  # the last step's ``sync_state``, in case of a reset

    def remember(self, state: State) -> None:
        self.kept = {tensor: sync_state(entry) for tensor, entry in state.items() if ANCHOR in entry}

    def has_reset(self, state: State) -> bool:
        return any(ANCHOR not in state.get(tensor, ()) for tensor in self.kept)

    def follow_state(self, params: Sequence[Param], state: State, rule: MTDAORule) -> None:
        """Take in the moments that the script has changed, and put back the anchors that it has removed."""
        for param in params:
            entry = state.get(param.tensor, {})
            if entry:
                absorb_aliases(rule, param, entry)
            is_lost = ANCHOR not in entry or (self.was_loaded and not self._holds_loaded_weights(param, state))
            kept = self.kept.get(param.tensor)
            if is_lost and kept:
                unshared = tuple(dict.fromkeys((*entry.get("unshared", ()), WEIGHTS)))
                state[param.tensor] = {"step": 0, **entry, **kept, "unshared": unshared}
                entry_of(param, state)

    def hide_agreed(self, params: Sequence[Param], state: State) -> None:
        self.agreed.hide(params, anchors_of(params, state))

    def settle_writes(self, state: State) -> None:
        """Finish what :meth:`hide_agreed` began. On a GPU, the later this is, the less the host waits."""
        for param in self.agreed.take_written():
            self.written.add(param.index)
            for entries in (state, self.kept):
                drop_pending(entries.get(param.tensor, {}))

    def note_load(self, params: Sequence[Param], state: State, saved: Mapping[str, Any] | None) -> None:
        self.written = set(saved["written"]) if saved else set()
        self.loaded = checkpoint.take_weights(params, saved["workers"], state, not self.kept) if saved else {}
        self.was_loaded = bool(saved or self.kept)

    def put_in_loaded_weights(self, params: Sequence[Param]) -> None:
        """For a script whose training passes nobody reports. It is done again if the model is loaded afterwards."""
        for param in params:
            if self._awaits_own_weights(param):
                own, stand_ins = self.loaded[param.index]
                param.weights.copy_(own)
                self.loaded[param.index] = checkpoint.LoadedWeights(own, stand_ins | {int(checksum(own))})

    def finish_load(self, params: Sequence[Param], state: State, rule: MTDAORule) -> None:
        """Loading the model that belongs to the optimizer's state is no write. Loading another is."""
        self.agreed.hide(params, anchors={})
        written = {param.index for param in self.agreed.take_written()}
        others = {param.index for param in params if not self._holds_loaded_weights(param, state)}
        written = written & others if self.kept else others
        self.agreed.note_new_anchors()
        self.follow_state(params, state, rule)
        for param in params:
            if self._awaits_own_weights(param):
                param.weights.copy_(self.loaded[param.index].own)
            elif param.index in written and ANCHOR in state.get(param.tensor, ()):
                entry = entry_of(param, state)
                entry[ANCHOR].copy_(param.weights)
                drop_pending(entry)
                self.written.add(param.index)
        self.loaded, self.was_loaded = {}, False
        self.remember(state)

    def set_aside(self, params: Sequence[Param]) -> dict[int, Tensor]:
        """By index, the worker's own weights where the model holds others."""
        loaded = {param.index: self.loaded[param.index].own for param in params if self._awaits_own_weights(param)}
        return self.agreed.set_aside(params) | loaded

    def _awaits_own_weights(self, param: Param) -> bool:
        return param.index in self.loaded and self.loaded[param.index].are_replaced_by(param.weights)

    def _holds_loaded_weights(self, param: Param, state: State) -> bool:
        if self._awaits_own_weights(param):
            return True
        anchor = state.get(param.tensor, {}).get(ANCHOR)
        return anchor is not None and torch.equal(param.weights, anchor.to(param.weights))
