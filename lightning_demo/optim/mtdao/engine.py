"""One worker's side of MT-DAO: step alone, and meet the others when an averaging is due."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.communicator import HostCopy
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import ring_all_reduce_bytes
from lightning_demo.optim import shards
from lightning_demo.optim.checkpoint import choose_sources
from lightning_demo.optim.engine import Engine, Groups, OptimizerState, fingerprint
from lightning_demo.optim.mtdao import adoption, checkpoint, replicas
from lightning_demo.optim.mtdao.averaging import Averaging, Users, bytes_a_step
from lightning_demo.optim.mtdao.diagnostics import Diagnostics
from lightning_demo.optim.mtdao.header import Header
from lightning_demo.optim.mtdao.local import Item, gradient_norm, take_step
from lightning_demo.optim.mtdao.rules import WEIGHTS, Rule
from lightning_demo.optim.mtdao.stash import Stash, swap_back, swap_in_mean
from lightning_demo.optim.mtdao.state import Entry, Slot, check_shards, device_of, shard_holders, slots_of

# Devices on which a gradient that is not finite is masked, so that the host need not wait to learn of it.
MASKING_DEVICES = ("cuda",)
_MOST_HALF_LIVES = 10  # in a period


class _Unread(NamedTuple):
    finite: HostCopy
    step: int
    scaled: bool
    changed: list[tuple[Entry, tuple[str, ...]]]


class MTDAOEngine(Engine):
    """``diagnostics`` is a new dict after each averaging of the weights, if the option of that name is set."""

    def __init__(self, rule: Rule, topology: Topology, steps: int = 0) -> None:
        super().__init__(rule.options, topology, steps)
        self.rule = rule
        self._observer = Diagnostics(rule) if rule.options.diagnostics else None
        self._groups: Groups = []
        self._connected_ranks = 1
        self._checked = (0, 0, 0)  # the fingerprint, groups and parameters on which the ranks last agreed
        self._unread: _Unread | None = None
        self._has_drifted = False  # the workers' own weights differ from the anchor
        self._stash: Stash = {}
        self._holds_mean = False
        self._started_at: int | None = None  # the step after which a background averaging began
        self._background: Averaging | None = None  # missing after a load, and then sent again

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        kept = {name: vars(self)[name] for name in ("_has_drifted", "_stash", "_holds_mean", "_started_at")}
        return MTDAOEngine, (self.rule, Topology.of_group(), self.steps), kept  # a process group cannot be pickled

    @override
    def settings(self) -> dict[str, Any]:
        return self.rule.settings()

    @override
    def expected_bytes(self) -> tuple[float, float]:
        slots = [slot for slot in slots_of(self._groups) if slot.param.requires_grad]
        gradient_bytes = sum(slot.param.numel() * slot.param.element_size() for slot in slots)
        return bytes_a_step(self.rule, self.topology, slots), ring_all_reduce_bytes(
            gradient_bytes, self.topology.workers
        )

    def expect_steps(self, total: int) -> None:
        """Tell it the step at which the run will end, if that is known."""
        if self.topology.workers > 1 and total < self.rule.weights_every:
            self._warn_of_short_run(total)

    @override
    def connect(self, groups: Groups, state: OptimizerState, broadcast: bool = True) -> None:
        slots, self._groups = slots_of(groups), groups
        description = self._describe_slots(slots, groups)
        self._raise_if_different(description)
        check_shards(slots, self.rule, self.topology)
        device_of([slot for slot in slots if slot.param.requires_grad])
        if broadcast and self._connected_ranks != self.topology.world.size:
            replicas.copy_first_workers(slots, self.topology)
        self._connected_ranks = self.topology.world.size
        self._checked = (fingerprint(description), len(groups), len(slots))
        self._check_half_life(groups)

    @override
    def _step(self, groups: Groups, state: OptimizerState, overflowed: bool, scaled: bool) -> None:
        self.settle()
        self.restore_local(groups, state)
        if self._connected_ranks != self.topology.world.size:
            self.connect(groups, state)
        slots, step, self._groups = slots_of(groups), self.steps + 1, groups
        self._step_alone(slots, state, overflowed, scaled)
        self._has_drifted = True
        due = self.rule.due(step)
        if self._started_at is not None and (due or step >= self._started_at + self.rule.delay):
            self._complete_background(slots, groups, state)
        if due:
            self._average(due, slots, groups, state)

    @property
    @override
    def is_synchronized(self) -> bool:
        return self._holds_mean or not self._has_drifted or self.topology.workers == 1

    @override
    def swap_in_average(self, groups: Groups, state: OptimizerState) -> None:
        if self.is_synchronized:
            return
        # Validation may call this in inference mode, whose tensors could not be updated afterwards.
        with torch.inference_mode(False), torch.no_grad():
            self.restore_local(groups, state)
            slots = slots_of(groups)
            users = self._meet((WEIGHTS,), slots, groups, state, ("unshared", "sending"))[1]
            moved = [slot for _, slot in users]
            for slot in moved:
                slot.entry(state)  # so that a checkpoint has this worker's weights
            self._stash, self._holds_mean = swap_in_mean(moved, self.topology, self.traffic), True

    @override
    def restore_local(self, groups: Groups, state: OptimizerState) -> None:
        if self._stash:
            swap_back(self._stash, slots_of(groups))
            self._stash = {}
        self._holds_mean = False

    @override
    def finish(self, groups: Groups, state: OptimizerState) -> None:
        self.settle()
        if self._background is not None:
            self._background.wait()
        if self.topology.workers > 1 and 0 < self.steps < self.rule.weights_every:
            self._warn_of_short_run(self.steps)

    @override
    def release_buffers(self) -> None:
        self.settle()

    @override
    def save(self, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
        self.settle()
        own = checkpoint.save(slots_of([{"params": params}]), state, self._stash, self._has_drifted)
        return {
            "shapes": {index: list(params[index].shape) for index in own},
            "has_drifted": self._has_drifted,
            "started_at": self._started_at,
            "workers": {self.topology.worker: own},
        }

    @override
    def load(self, saved: Mapping[str, Any], params: Sequence[Tensor]) -> dict[Tensor, Any]:
        if not saved["shapes"] and not any(saved["workers"].values()):
            return {}
        checkpoint.check_settings(saved["settings"], self.rule)
        # A worker that is missing starts from the mean of the others, which share its anchor.
        sources = choose_sources(saved, self) or list(saved["workers"].values())
        with torch.inference_mode(False), torch.no_grad():
            return checkpoint.load(slots_of([{"params": params}]), saved["workers"], sources)

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> dict[Tensor, Any]:
        groups = {id(slot.param): slot.group for slot in slots_of(self._groups)}
        state, is_lost = {}, False
        for param, theirs in foreign.items():
            slot = Slot(0, param, groups.get(id(param), {}), shards.local(param).detach())
            if entry := adoption.adopt(self.rule, slot, theirs):
                state[param] = {"unshared": (), **entry}
            elif any(value is not None for value in theirs.values()):
                is_lost = True
        if is_lost:
            warnings.warn(
                f"MT-DAO's {self.rule.base!r} rule cannot use this optimizer state, and its momentum starts from zero.",
                stacklevel=2,
            )
        return state

    @override
    def loaded(self, saved: Mapping[str, Any] | None, groups: Groups, state: OptimizerState) -> None:
        super().loaded(saved, groups, state)
        if self._background is not None:
            self._background.wait()
        slots, self._groups, self._background = slots_of(groups), groups, None
        self._observer = self._observer and Diagnostics(self.rule)
        self._has_drifted, self._started_at = (saved["has_drifted"], saved["started_at"]) if saved else (False, None)
        self._stash = checkpoint.take_weights(slots, saved["workers"], state) if saved else {}
        self._holds_mean = self.is_managed
        if not self.is_managed:
            # Nothing calls resume() before the next forward pass. The stash stays, in case the model is loaded next.
            swap_back(self._stash, slots)

    def settle(self) -> None:
        """Count the last step's gradients, if they were finite. On a GPU that is read as late as it can be."""
        if (unread := self._unread) is None:
            return
        self._unread = None
        if is_finite := bool(unread.finite.wait()):
            for entry, names in unread.changed:
                entry["step"] += 1
                entry["unshared"] = names
        self._note_dropped([] if is_finite else [self.topology.worker], unread.step, unread.scaled)

    def _step_alone(self, slots: Sequence[Slot], state: OptimizerState, overflowed: bool, scaled: bool) -> None:
        trainable = [slot for slot in slots if slot.param.requires_grad or slot.param.grad is not None]
        device, items = device_of(trainable), []
        for slot in () if overflowed else trainable:
            if (gradient := slot.param.grad) is not None:
                dense = gradient.to_dense() if gradient.is_sparse else shards.local(gradient)
                items.append(Item(slot, slot.entry(state), dense))
        norm = gradient_norm(items, device, shard_holders(trainable, self.topology), overflowed)
        finite, is_masked = norm.isfinite(), device.type in MASKING_DEVICES
        if is_masked or finite:
            take_step(self.rule, items, norm, finite if is_masked else None)
        changed = [(item.entry, (*self.rule.moments(item.slot.group), WEIGHTS)) for item in items]
        self._unread = _Unread(HostCopy(finite), self.steps, scaled, changed)
        if not is_masked:
            self.settle()
        sizes = [(slot.param.numel(), slot.weights.element_size()) for slot in trainable]
        self.traffic.add(
            ddp_bytes=ring_all_reduce_bytes(sum(count * size for count, size in sizes), self.topology.workers),
            bf16_bytes=2 * sum(count for count, _ in sizes),
        )

    def _average(self, due: Sequence[str], slots: Sequence[Slot], groups: Groups, state: OptimizerState) -> None:
        headers, users = self._meet(due, slots, groups, state, ("unshared",))
        self._repair(headers, users, slots, groups, state)
        observer = self._observer if WEIGHTS in due else None
        averaging = Averaging(self.rule, self.topology, self.traffic, users, observer)
        if self.rule.delay:
            averaging.start(state)
            self._background, self._started_at = averaging, self.steps + 1
        else:
            self._observing(observer, slots, state, lambda: averaging.run(state))
            self._has_drifted = WEIGHTS not in due

    def _complete_background(self, slots: Sequence[Slot], groups: Groups, state: OptimizerState) -> None:
        self.settle()
        if (averaging := self._background) is None:
            users = self._meet(tuple(self.rule.periods), slots, groups, state, ("sending",))[1]
            observer = self._observer if any(name == WEIGHTS for name, _ in users) else None
            averaging = Averaging(self.rule, self.topology, self.traffic, users, observer)
            averaging.start(state, again=True)
        self._background = self._started_at = None
        self._observing(averaging.diagnostics, slots, state, lambda: averaging.complete(slots, state))

    def _observing(
        self, observer: Diagnostics | None, slots: Sequence[Slot], state: OptimizerState, average: Callable[[], None]
    ) -> None:
        if observer is not None:
            observer.observe_momenta(slots, state)
        average()
        if observer is not None:
            self.diagnostics = observer.report(slots, state, self.topology)

    def _meet(
        self, names: Sequence[str], slots: Sequence[Slot], groups: Groups, state: OptimizerState, marks: Sequence[str]
    ) -> tuple[list[Header], Users]:
        """Exchange headers, and find the workers whose entries have these quantities under one of the ``marks``."""
        self.settle()
        description, quantities = self._describe_slots(slots, groups), list(self.rule.periods)
        current = (fingerprint(description), len(groups), len(slots))
        if current != self._checked:
            # Tell of the change in a header of the old size, which a rank that made none can pair with.
            nothing = np.zeros((len(quantities), self._checked[2]), dtype=bool)
            self._exchange(Header(current[0], self.steps, 0, [0.0] * self._checked[1], nothing), description)
            check_shards(slots, self.rule, self.topology)
            self._checked = current
        marked = [{name for mark in marks for name in state.get(slot.param, {}).get(mark, ())} for slot in slots]
        changed = np.array([[name in names and name in each for each in marked] for name in quantities], dtype=bool)
        lrs = [float(group["lr"]) for group in groups]
        checksum = replicas.checksum(self._slot_to_check(slots), state) if self.topology.world.size > 1 else 0
        headers = self._exchange(Header(current[0], self.steps, checksum, lrs, changed), description)
        by_worker = np.stack([header.changed for header in headers]).reshape(self.topology.workers, -1, *changed.shape)
        counts = by_worker.any(axis=1).sum(axis=0)
        return headers, {(quantities[row], slots[at]): int(counts[row, at]) for row, at in np.argwhere(counts)}

    def _exchange(self, own: Header, description: Mapping[str, Any]) -> list[Header]:
        """Every rank reads the same headers, so all take the same branch."""
        with self.traffic.timing("wait_seconds", torch.device("cpu")):
            headers, size = own.exchange(self.topology.world)
        moved = (len(headers) - 1) * size if self.topology.workers > 1 else 0
        self.traffic.add(sent_bytes=moved, received_bytes=moved, packet_bytes=size)
        if len({header.fingerprint for header in headers}) > 1:
            self._raise_if_different(description)
        if differences := describe_differences([{"the step": header.step} for header in headers]):
            raise RuntimeError(
                f"MT-DAO's ranks are out of step: {differences}. Every rank must load the same checkpoint, and call"
                " optimizer.step() equally often."
            )
        return headers

    def _slot_to_check(self, slots: Sequence[Slot]) -> Slot:
        return slots[self.steps // self.rule.weights_every % len(slots)]

    def _repair(
        self, headers: Sequence[Header], users: Users, slots: Sequence[Slot], groups: Groups, state: OptimizerState
    ) -> None:
        if any(header.lrs != headers[0].lrs for header in headers):
            self._warn_once(
                "rates",
                "The ranks' learning rates differ, so MT-DAO gives all of them rank 0's at each averaging. If a"
                " scheduler follows a metric, reduce that metric across ranks (sync_dist=True).",
            )
            replicas.set_learning_rates(groups, headers[0].lrs)
        slot = self._slot_to_check(slots)
        if replicas.differ([header.checksum for header in headers], slot, self.topology):
            self._warn_once(
                "weights",
                f"Parameter {slot.index} differs between ranks at step {self.steps + 1}. MT-DAO copies rank 0's"
                " whenever it finds this, which costs bandwidth. Something other than the optimizer writes to the"
                " weights, or the ranks run on different hardware or builds of torch.",
            )
            with self.traffic.timing("wait_seconds", slot.weights.device):
                replicas.repair_anchors(slots, state, self.topology)
                if self.rule.options.outer == "nesterov":
                    replicas.repair_outer_momentum(
                        [slot for name, slot in users if name == WEIGHTS], state, self.topology
                    )

    def _check_half_life(self, groups: Groups) -> None:
        longest, period = max(self.rule.longest_half_life(group) for group in groups), self.rule.weights_every
        if self.topology.workers > 1 and 0 < _MOST_HALF_LIVES * longest < period:
            self._warn_once(
                "half-life",
                f"MT-DAO averages the weights every {period} steps, but its slowest momentum has a half-life of"
                f" {longest:.1f}. The workers will forget their common direction in between. Lower sync_every, or"
                " raise betas.",
            )

    def _warn_of_short_run(self, steps: int) -> None:
        if self.rule.options.period_warmup:
            return
        self._warn_once(
            "short run",
            f"MT-DAO averages the weights every {self.rule.weights_every} steps, but the run has only {steps}, so each"
            " worker learns alone until the end. Lower sync_every.",
        )

    def _describe_slots(self, slots: Sequence[Slot], groups: Groups) -> dict[str, Any]:
        details = {
            "the optimizer family": self.rule.family,
            "the sizes of the parameter groups": [len(group["params"]) for group in groups],
            **{f"parameter {slot.index}": f"{list(slot.param.shape)} {slot.param.dtype}" for slot in slots},
        }
        return self._describe(details)
