"""A worker's weights and state between its steps, where the script may look at them and change them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.schedule import MTDAOHolder
from lightning_demo.methods.mtdao.script import ScriptChanges
from lightning_demo.methods.mtdao.state import anchors_of, drop_pending, entry_of
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync.header import LockStep
from lightning_demo.sync.params import Entry, Param, ParamSet, tensors_of
from lightning_demo.torch_patches import unseen_by_autograd

# Devices on which a gradient that is not finite is masked, so that the host need not wait to learn of it.
MASKING_DEVICES = ("cuda",)


class _Uncounted(NamedTuple):
    finite: HostCopy
    step: int
    scaled: bool
    changed: list[tuple[Entry, tuple[str, ...]]]


class Worker:
    """Everything here is local."""

    def __init__(self, engine: MTDAOHolder, lock_step: LockStep) -> None:
        self._engine: MTDAOHolder = proxy(engine)
        self._lock_step = lock_step
        self._uncounted: _Uncounted | None = None
        self.has_drifted = False  # the workers' own weights differ from the anchor
        self.script = ScriptChanges()

    def params(self) -> list[Param]:
        """Frozen ones are included, as they are compared between ranks, and may have been trained earlier."""
        return [param for param in ParamSet(self._engine.groups).all if param.tensor.requires_grad or param.is_plain]

    def count(self, stepped: Sequence[Param], finite: Tensor, scaled: bool) -> None:
        """After a local step."""
        engine = self._engine
        changed = [(entry_of(param, engine.state), engine.rule.quantities(param.group)) for param in stepped]
        self._uncounted = _Uncounted(HostCopy(finite), engine.steps, scaled, changed)
        if finite.device.type not in MASKING_DEVICES:
            self.settle_counts()
        self.has_drifted = True

    def settle(self) -> None:
        """Learn what only the device knows: whether the last gradient was finite, and what the script has written."""
        self.settle_counts()
        self.script.settle_writes(self._engine.state)

    def settle_counts(self) -> None:
        """Count the last step's gradients, if they were finite. On a GPU that is read as late as it can be."""
        uncounted = self._uncounted
        if uncounted is None:
            return
        self._uncounted, is_finite = None, bool(uncounted.finite.wait())
        for entry, names in uncounted.changed if is_finite else ():
            entry["step"] = entry.get("step", 0) + 1
            entry["unshared"] = names
        dropped = [] if is_finite else [self._engine.topology.worker]
        self._lock_step.note_dropped(dropped, uncounted.step, uncounted.scaled)

    @torch.no_grad()
    def follow_state(self) -> None:
        self.settle_counts()
        self.script.follow_state(ParamSet(self._engine.groups).all, self._engine.state, self._engine.rule)

    def follow_script(self) -> None:
        self.follow_state()
        self.script.settle_writes(self._engine.state)

    @contextmanager
    def between_passes(self) -> Iterator[None]:
        """The script may be in inference mode, whose tensors could not be updated afterwards, or hold a graph."""
        with torch.inference_mode(False), torch.no_grad(), unseen_by_autograd(tensors_of(self._engine.groups)):
            yield

    def agree_alone(self) -> None:
        """The only worker never averages. Its weights become those that the next to join starts from."""
        self.restore_local()
        with self.between_passes():
            self.follow_script()
            for param, anchor in anchors_of(self.params(), self._engine.state).items():
                anchor.copy_(param.weights)
                drop_pending(self._engine.state[param.tensor])
        self.script.agreed.note_new_anchors()
        self.script.remember(self._engine.state)
        self.has_drifted = False

    def show_agreed_weights(self) -> None:
        script, state = self.script, self._engine.state
        if self._engine.topology.workers > 1 and not (script.agreed.are_shown or script.was_loaded):
            with self.between_passes():
                script.settle_writes(state)
                script.agreed.show(anchors_of(self.params(), state), self.has_drifted)

    def restore_local(self) -> None:
        script = self.script
        if not (script.agreed.are_shown or script.was_loaded):
            return
        with self.between_passes():
            if script.was_loaded:
                self.settle_counts()
                script.finish_load(self.params(), self._engine.state, self._engine.rule)
                return
            if script.has_reset(self._engine.state):  # what it may also have written needs an anchor to go into
                self.follow_state()
            script.hide_agreed(self.params(), self._engine.state)
