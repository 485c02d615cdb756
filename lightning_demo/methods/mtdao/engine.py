"""One rank's side of MT-DAO."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.mtdao import checkpoint
from lightning_demo.methods.mtdao.averaging import Averaging, Users
from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.dispatch import gradient_norm, take_step
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.rules import WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import (
    ANCHOR,
    OUTER_MOMENTUM,
    absorb_aliases,
    adopt,
    buffer_of,
    entry_of,
    last_average,
    sync_state,
)
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync import stash
from lightning_demo.sync.checkpoint import choose_sources
from lightning_demo.sync.engine import ENCLOSED_SHARE, Engine
from lightning_demo.sync.header import Header, HeaderFormat, fingerprint
from lightning_demo.sync.params import Entry, Param, ParamSet, State, describe, refuse_muon_on_shards
from lightning_demo.sync.reducers import AllGather, AllReduce

# Devices on which a gradient that is not finite is masked, so that the host need not wait to learn of it.
MASKING_DEVICES = ("cuda",)
_MANY_WORKERS = 8
_MOST_HALF_LIVES = 10  # in a period


class _Uncounted(NamedTuple):
    finite: HostCopy
    step: int
    scaled: bool
    changed: list[tuple[Entry, tuple[str, ...]]]


class MTDAOEngine(Engine):
    rule: MTDAORule
    rule_class = MTDAORule
    takes_local_steps = True

    def __init__(self, optimizer: Optimizer, rule: MTDAORule, topology: Topology) -> None:
        super().__init__(optimizer, rule, topology)
        self._observer = Diagnostics(rule) if rule.options.diagnostics else None
        self._connected_ranks = 1
        self._fingerprint, self._format = 0, HeaderFormat(0, "d", 0)  # as the ranks last agreed on them
        self._uncounted: _Uncounted | None = None
        self._has_drifted = False  # the workers' own weights differ from the anchor
        self._stash: stash.Stash = {}
        self._sync_state: dict[Tensor, Entry] = {}  # as of the last step, in case the script resets the state
        self._was_loaded_in_mid_run = False
        self._holds_average = False
        self._started_at: int | None = None  # the step after which a background averaging began
        self._background: Averaging | None = None  # missing after a load, and then sent again

    @override
    def _step(self, overflowed: bool, scaled: bool) -> None:
        """One step of MT-DAO. tests/helpers/reference_mtdao.py is its plain twin."""
        self._catch_up()
        rule, params, step = self.rule, ParamSet(self.groups), self.steps + 1
        params.check_trainable("MT-DAO")

        # g is this worker's gradient. If its norm is not finite, the whole worker sits the step out.
        # u_j <- beta_j u_j + (1 - beta_j) g;  v <- beta2 v + (1 - beta2) g^2
        # x <- (1 - decay) x - step size * ((1 - sum(omega)) g + sum(omega_j u_j)) / (sqrt(v) + eps)
        inputs, finite = self._step_locally(params, overflowed)
        self._count(params, inputs, finite, scaled)

        # Under overlap, an earlier averaging takes effect after its delay, or before the next one starts.
        due = rule.due(step)
        if self._started_at is not None and (due or step >= self._started_at + rule.delay):
            self._complete_background()

        # Each of x, u_j and v is replaced by the workers' mean when its own period is over.
        if due:
            headers, users = self._exchange_headers(due, ("unshared",))
            self._repair(headers, users)
            averaging = self._new_averaging(users, due)
            if rule.delay:
                averaging.start()
                self._background, self._started_at = averaging, step
            else:
                averaging.run(self._params())
                self._has_drifted = WEIGHTS not in due
        self._sync_state = {tensor: sync_state(entry) for tensor, entry in self.state.items() if ANCHOR in entry}

    def _step_locally(self, params: ParamSet, overflowed: bool) -> tuple[list[LocalInput], Tensor]:
        """Returns what had a gradient, and whether that was finite."""
        inputs = self._inputs(params, overflowed)
        norm = gradient_norm(inputs, params.device, self._shard_holders(params), overflowed)
        finite, is_masked = norm.isfinite(), params.device.type in MASKING_DEVICES
        if is_masked or finite:
            take_step(self.rule, inputs, norm, finite if is_masked else None)
        return inputs, finite

    def _inputs(self, params: ParamSet, overflowed: bool) -> list[LocalInput]:
        gradients = ((param, param.dense_gradient()) for param in ([] if overflowed else params.trainable))
        return [LocalInput(param, entry_of(param, self.state), g) for param, g in gradients if g is not None]

    @override
    def expected_bytes(self) -> tuple[float, float]:
        """If all parameters have gradients. Headers are left out."""
        rule, workers = self.rule, self.topology.workers
        params = [param for param in self._params() if param.tensor.requires_grad and param.tensor.numel()]
        periods = ((name, param, rule.periods[name]) for param in params for name in rule.quantities(param.group))
        ours = sum(
            rule.wire(n, p).cost(p.tensor.shape, workers)[0] / every for n, p, every in periods if every != "never"
        )
        return ours, self._ddp_bytes(params)

    @property
    @override
    def period(self) -> int:
        return self.rule.weights_every

    @property
    @override
    def exchanges_next(self) -> bool:
        return bool(self.rule.due(self.steps + 1))

    @override
    def room_to_enclose(self) -> int:
        return int(ENCLOSED_SHARE * self.expected_bytes()[0] * self.period / self.topology.world.size)

    @override
    def known_shortfall(self) -> str:
        if self.topology.workers < _MANY_WORKERS or self.rule.base == "muon":
            return ""
        return "On 16 workers with small batches, MT-DAO's loss was 9 to 27% above DDP's in our tests. Try DeMo."

    @override
    def expect_steps(self, total: int) -> None:
        period = self.rule.weights_every
        if self.topology.workers > 1 and 0 < total < period and not self.rule.options.period_warmup:
            self._warn_once(
                "short run",
                f"MT-DAO averages the weights every {period} steps, but the run has only {total}, so each worker"
                " learns alone until the end. Lower sync_every.",
            )

    @override
    def connect(self, broadcast: bool = True) -> None:
        self._check_supported()
        params = self._params()
        self._lock_step.require_same(description := self._describe(describe(params, self.topology)))
        self._agree_on(description, params)
        if broadcast and self._connected_ranks != self.topology.world.size:
            self._copy_from_first_worker(params, lambda param: param.weights)
        self._connected_ranks = self.topology.world.size
        longest, period = max(map(self.rule.longest_half_life, self.groups)), self.rule.weights_every
        if self.topology.workers > 1 and 0 < _MOST_HALF_LIVES * longest < period:
            self._warn_once(
                "half-life",
                f"MT-DAO averages the weights every {period} steps, but its slowest momentum has a half-life of"
                f" {longest:.1f}. The workers will forget their common direction in between. Lower sync_every, or"
                " raise betas.",
            )

    @property
    @override
    def is_synchronized(self) -> bool:
        return self._holds_average or not self._has_drifted or self.topology.workers == 1

    @override
    def swap_in_average(self) -> None:
        if self.is_synchronized:
            return
        # Validation may call this in inference mode, whose tensors could not be updated afterwards.
        with torch.inference_mode(False), torch.no_grad():
            self._follow_script()
            self.restore_local()
            moved = [param for _, param in self._exchange_headers((WEIGHTS,), ("unshared", "sending"))[1]]
            for param in moved:
                entry_of(param, self.state)  # so that a checkpoint has this worker's weights
            self._stash, self._holds_average = stash.swap_in_average(moved, self), True

    @override
    def restore_local(self) -> None:
        if self._was_loaded_in_mid_run:
            self._follow_script()
        if self._stash:
            stash.restore_local(self._stash, self._params())
        self._stash, self._holds_average = {}, False

    @override
    def finish(self) -> None:
        self._settle_counts()
        if self._background is not None:
            self._background.wait()
        self.expect_steps(self.steps)

    @override
    def release_buffers(self) -> None:
        self._follow_script()
        self._sync_state = {}

    @override
    def fields_to_copy(self) -> dict[str, Any]:
        self._settle_counts()
        return {name: vars(self)[name] for name in ("steps", "_has_drifted", "_stash", "_holds_average", "_started_at")}

    @override
    def save(self) -> dict[str, Any]:
        self._follow_script()
        own = checkpoint.save(params := self._params(), self.state, self._stash, self._has_drifted)
        return {
            "shapes": {param.index: list(param.tensor.shape) for param in params if param.index in own},
            "has_drifted": self._has_drifted,
            "started_at": self._started_at,
            "workers": {self.topology.worker: own},
        }

    @override
    def load(self, saved: Mapping[str, Any]) -> State:
        if not saved["shapes"] and not any(saved["workers"].values()):
            return {}
        checkpoint.check_settings(saved["settings"], self.rule)
        # A worker that is missing starts from the mean of the others, which share its anchor.
        sources = choose_sources(saved, self) or list(saved["workers"].values())
        with torch.inference_mode(False), torch.no_grad():
            return checkpoint.load(self._params(), saved["workers"], sources)

    @override
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> State:
        adopted = {p.tensor: adopt(self.rule, p, foreign[p.tensor]) for p in self._params() if p.tensor in foreign}
        state = {tensor: {"unshared": (), **entry} for tensor, entry in adopted.items() if entry}
        if any(
            value is not None for tensor, theirs in foreign.items() if tensor not in state for value in theirs.values()
        ):
            warnings.warn(
                f"MT-DAO's {self.rule.base!r} rule cannot use this optimizer state, and its momentum starts from zero.",
                stacklevel=2,
            )
        return state

    @override
    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        self._follow_script()
        live, old_stash, had_drifted = self._sync_state, self._stash, self._has_drifted
        super().install(state, saved)
        if self._background is not None:
            self._background.wait()
        self._background, self._observer = None, self._observer and Diagnostics(self.rule)
        self._has_drifted, self._started_at = (saved["has_drifted"], saved["started_at"]) if saved else (False, None)
        self._stash = checkpoint.take_weights(self._params(), saved["workers"], self.state, not live) if saved else {}
        for param in (param for param in self._params() if ANCHOR in self.state.get(param.tensor, ())):
            entry_of(param, self.state)  # for its aliases
        # In mid-run the workers' weights may still differ, unless the script loads the model too.
        self._sync_state, self._was_loaded_in_mid_run, self._stash = live, bool(live), old_stash | self._stash
        self._has_drifted |= had_drifted
        self._holds_average = self.is_managed and (self._holds_average or not live)
        if not self.is_managed:
            # No front end will do this before the next forward pass. The stash stays, in case the model is loaded next.
            stash.restore_local(self._stash, self._params())

    def _params(self) -> list[Param]:
        """Frozen ones are included, as they are compared between ranks, and may have been trained earlier."""
        return [param for param in ParamSet(self.groups).all if param.tensor.requires_grad or param.is_plain]

    def _catch_up(self) -> None:
        self._follow_script()
        self.restore_local()
        if self._connected_ranks != self.topology.world.size:
            self.connect()

    @torch.no_grad()
    def _follow_script(self) -> None:
        """Take in what the script has done to the state. Its resets and loads must not part the workers."""
        self._settle_counts()
        was_loaded, self._was_loaded_in_mid_run = self._was_loaded_in_mid_run, False
        for param in ParamSet(self.groups).all:
            if entry := self.state.get(param.tensor, {}):
                absorb_aliases(self.rule, param, entry)
            is_lost = ANCHOR not in entry or (was_loaded and not self._holds_loaded_weights(param, entry))
            if is_lost and (kept := self._sync_state.get(param.tensor)):
                unshared = tuple(dict.fromkeys((*entry.get("unshared", ()), WEIGHTS)))
                self.state[param.tensor] = {"step": 0, **entry, **kept, "unshared": unshared}
                entry_of(param, self.state)

    def _holds_loaded_weights(self, param: Param, entry: Entry) -> bool:
        is_stashed = param.index in self._stash and self._stash[param.index].is_replaced_by(param.weights)
        return is_stashed or torch.equal(param.weights, entry[ANCHOR].to(param.weights))

    def _shard_holders(self, params: ParamSet) -> Communicator | None:
        if (sharded := next((param.tensor for param in params.trainable if param.is_sharded), None)) is None:
            return None
        node = self.topology.intra_node
        return node if node.size > 1 else Communicator(cast(Any, sharded).device_mesh.get_group())

    def _count(self, params: ParamSet, inputs: Sequence[LocalInput], finite: Tensor, scaled: bool) -> None:
        changed = [(each.entry, self.rule.quantities(each.param.group)) for each in inputs]
        self._uncounted = _Uncounted(HostCopy(finite), self.steps, scaled, changed)
        if finite.device.type not in MASKING_DEVICES:
            self._settle_counts()
        elements = sum(param.tensor.numel() for param in params.trainable)
        self.traffic.add(ddp_bytes=self._ddp_bytes(params.trainable), bf16_bytes=2 * elements)
        self._has_drifted = True

    def _settle_counts(self) -> None:
        """Count the last step's gradients, if they were finite. On a GPU that is read as late as it can be."""
        if (uncounted := self._uncounted) is None:
            return
        self._uncounted, is_finite = None, bool(uncounted.finite.wait())
        for entry, names in uncounted.changed if is_finite else ():
            entry["step"] = entry.get("step", 0) + 1
            entry["unshared"] = names
        self._lock_step.note_dropped([] if is_finite else [self.topology.worker], uncounted.step, uncounted.scaled)

    def _ddp_bytes(self, params: Sequence[Param]) -> float:
        nbytes = sum(param.tensor.numel() * param.tensor.element_size() for param in params)
        return AllReduce.cost(nbytes, self.topology.workers).sent_bytes

    def _new_averaging(self, users: Users, names: Sequence[str]) -> Averaging:
        return Averaging(self, self.rule, users, self._observer if WEIGHTS in names else None)

    def _complete_background(self) -> None:
        self._settle_counts()
        if (averaging := self._background) is None:
            users = self._exchange_headers(tuple(self.rule.periods), ("sending",))[1]
            averaging = self._new_averaging(users, [name for name, _ in users])
            averaging.start(again=True)
        self._background = self._started_at = None
        averaging.complete(self._params())

    def _check_supported(self) -> None:
        params = ParamSet(self.groups)
        params.check_supported("MT-DAO", self.topology)
        refuse_muon_on_shards(params.all if self.rule.base == "muon" else (), "MT-DAO", "base")

    def _agree_on(self, description: Mapping[str, Any], params: Sequence[Param]) -> None:
        """A header has each group's learning rate, and a flag for each quantity of each parameter."""
        self._fingerprint = fingerprint(description)
        self._format = HeaderFormat(len(self.groups), "d", flags=len(self.rule.periods) * len(params))

    def _exchange_headers(self, names: Sequence[str], marks: Sequence[str]) -> tuple[list[Header], Users]:
        """The headers, and the workers whose entries have these quantities under one of the ``marks``. Collective."""
        self._settle_counts()
        params, quantities, topology = self._params(), list(self.rule.periods), self.topology
        description = self._describe(describe(params, topology))

        def exchange(own: Header) -> list[Header]:
            payload = torch.cat([self._format.pack(own), *([self.enclose().cpu()] if self.enclose else [])])
            with self.traffic.timing("wait_seconds", torch.device("cpu")):
                headers = self._format.read(received := topology.world.all_gather(payload))
            if self.enclose:
                self.enclosed = received[0, self._format.size :].clone
            moved = AllGather.cost(len(payload), len(headers)).sent_bytes * (topology.workers > 1)
            self.traffic.add(sent_bytes=moved, received_bytes=moved, packet_bytes=self._format.size)
            self._lock_step.require_in_step(headers, description)
            return headers

        if fingerprint(description) != self._fingerprint:
            # Tell of the change in a header of the old size, which a rank that made none can pair with.
            exchange(Header(fingerprint(description), self.steps))
            self._check_supported()
            self._agree_on(description, params)
        marked = [{name for mark in marks for name in self.state.get(p.tensor, {}).get(mark, ())} for p in params]
        flags = [name in names and name in each for name in quantities for each in marked]
        own_sum = int(checksum(last_average(self._checksummed(params), self.state))) if topology.world.size > 1 else 0
        rates = [float(group.get("lr") or 0) for group in self.groups]  # an optimizer may set its own rate
        headers = exchange(Header(self._fingerprint, self.steps, rates, flags, own_sum))
        by_worker = np.stack([header.flags for header in headers]).reshape(
            topology.workers, -1, len(quantities), len(params)
        )
        counts = by_worker.any(axis=1).sum(axis=0)
        return headers, {(quantities[row], params[at]): int(counts[row, at]) for row, at in np.argwhere(counts)}

    def _checksummed(self, params: Sequence[Param]) -> Param:
        return params[self.steps // self.rule.weights_every % len(params)]

    def _repair(self, headers: Sequence[Header], users: Users) -> None:
        """Give every worker the first one's rates and anchors. Weights that have moved since count as its change."""
        if self._lock_step.rates_differ(headers, "learning rates"):
            for group, lr in zip(cast(Any, self.groups), headers[0].rates, strict=True):
                if group.get("lr") is not None:
                    group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
        params, state = self._params(), self.state
        if self._lock_step.weights_differ(headers, param := self._checksummed(params), self.steps + 1):
            with self.traffic.timing("wait_seconds", param.tensor.device):
                self._copy_from_first_worker(params, lambda param: last_average(param, state), if_changed=True)
                for param in params:
                    if state.get(param.tensor):
                        entry_of(param, state)[ANCHOR].copy_(last_average(param, state))
                moved = [param for name, param in users if name == WEIGHTS and self.rule.options.outer == "nesterov"]
                self._copy_from_first_worker(moved, lambda p: buffer_of(p, entry_of(p, state), OUTER_MOMENTUM), True)

    def _copy_from_first_worker(
        self, params: Sequence[Param], tensor_of: Callable[[Param], Tensor], if_changed: bool = False
    ) -> None:
        for is_sharded in (False, True):
            replicas = self.topology.replicas_of(is_sharded)
            tensors = [tensor_of(param) for param in params if param.is_sharded == is_sharded and param.weights.numel()]
            (replicas.broadcast_changed if if_changed else replicas.broadcast)(tensors)
