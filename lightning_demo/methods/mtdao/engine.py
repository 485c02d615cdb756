"""One rank's side of MT-DAO."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.mtdao import checkpoint, repairs
from lightning_demo.methods.mtdao.averaging import Averaging, Users
from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.dispatch import gradient_norm, take_step
from lightning_demo.methods.mtdao.gauge import Gauge
from lightning_demo.methods.mtdao.headers import Agreement, HeaderExchange, Heard, Report
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.own import OwnLocalSteps
from lightning_demo.methods.mtdao.pace import LONGEST_PERIOD, Pace
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, TYPICAL_PERIOD, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.script import ScriptChanges
from lightning_demo.methods.mtdao.sharing import share_gradients
from lightning_demo.methods.mtdao.state import ANCHOR, adopt, anchors_of, entry_of
from lightning_demo.methods.mtdao.writes import Writes
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync import wires
from lightning_demo.sync.checkpoint import choose_sources
from lightning_demo.sync.engine import ENCLOSED_SHARE, LocalStepsEngine
from lightning_demo.sync.params import Entry, Param, ParamSet, State, describe, refuse_muon_on_shards, tensors_of
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.torch_patches import unseen_by_autograd
from lightning_demo.units import show_bytes

# Devices on which a gradient that is not finite is masked, so that the host need not wait to learn of it.
MASKING_DEVICES = ("cuda",)
_MOST_HALF_LIVES = 10  # in a period


class _Uncounted(NamedTuple):
    finite: HostCopy
    step: int
    scaled: bool
    changed: list[tuple[Entry, tuple[str, ...]]]


class MTDAOEngine(LocalStepsEngine):
    rule: MTDAORule
    own: OwnLocalSteps | None
    rule_class = MTDAORule

    def __init__(self, optimizer: Optimizer, rule: MTDAORule, topology: Topology) -> None:
        super().__init__(optimizer, rule, topology)
        self.own = OwnLocalSteps(self) if rule.is_own else None
        self._observer = Diagnostics(rule) if rule.options.diagnostics else None
        self._connected_ranks = 1
        self._agreement = Agreement()
        self._uncounted: _Uncounted | None = None
        self._has_drifted = False  # the workers' own weights differ from the anchor
        self._script = ScriptChanges()
        self.pace, self._gauge, self._writes = Pace(), Gauge(), Writes()
        self._averagings, self._checks_all = 0, False
        self._started_at: int | None = None  # the step after which a background averaging began
        self._background: Averaging | None = None  # missing after a load, and then sent again

    @override
    def step(self, overflowed: bool, scaled: bool) -> None:
        """One step of MT-DAO. tests/helpers/reference_mtdao.py is its plain twin."""
        self.catch_up()
        params, step = ParamSet(self.groups), self.steps + 1
        params.check_trainable("MT-DAO")

        # g is this worker's gradient. If its norm is not finite, the whole worker sits the step out.
        # u_j <- beta_j u_j + (1 - beta_j) g;  v <- beta2 v + (1 - beta2) g^2
        # x <- (1 - decay) x - step size * ((1 - sum(omega)) g + sum(omega_j u_j)) / (sqrt(v) + eps)
        stepped, finite = self._step_locally(params, overflowed)
        self._count(params, stepped, finite, scaled)

        # Under overlap, an earlier averaging takes effect after its delay, or before the next one starts.
        due, follows_write = self._due(step), self._writes.are_due(step)
        is_delay_over = self._started_at is not None and step >= self._started_at + self._delay_at(self.pace)
        if is_delay_over or (self._started_at is not None and (due or follows_write)):
            self._complete_background()

        # Each of x, u_j and v is replaced by the workers' mean when its own period is over.
        if due:
            self._average(due, step)
        if follows_write and WEIGHTS not in due:
            self._average_extra(step, only=self._writes.indices)
        self._script.remember(self.state)

    def _step_locally(self, params: ParamSet, overflowed: bool) -> tuple[list[Param], Tensor]:
        """Returns what had a gradient, and whether that was finite."""
        if self.own is not None:  # which has stepped
            return self.own.with_gradient, torch.tensor(not overflowed, device="cpu")
        inputs, norm = self.read_gradients(params, overflowed)
        finite, is_masked = norm.isfinite(), params.device.type in MASKING_DEVICES
        if is_masked or finite:
            rule = self.rule.on_shared_gradients if self._shares_gradients else self.rule
            take_step(rule, inputs, norm, finite if is_masked else None)
        return [each.param for each in inputs], finite

    def read_gradients(
        self, params: ParamSet, overflowed: bool, loss_scale: Tensor | None = None
    ) -> tuple[list[LocalInput], Tensor]:
        """What the step is taken on, and its norm. ``loss_scale`` is a factor that the gradients still carry."""

        def read() -> tuple[list[LocalInput], Tensor]:
            found = ((param, param.dense_gradient()) for param in ([] if overflowed else params.trainable))
            inputs = [LocalInput(p, entry_of(p, self.state), g, self.pace.gain) for p, g in found if g is not None]
            return inputs, gradient_norm(inputs, params.device, self._shard_holders(params), overflowed)

        inputs, norm = read()
        if self._measures:
            self._gauge.observe(inputs, norm, loss_scale, self.clipping.factor)
        if self._shares_gradients:
            is_finite = bool(norm.isfinite())
            own = {each.param.index for each in inputs if is_finite}
            users = self._exchange_headers(lambda param: (WEIGHTS,) if param.index in own else ()).users
            share_gradients(self, self.rule, [param for _, param in users], is_finite, loss_scale)
            return read() if is_finite else (inputs, norm)
        return inputs, norm

    @property
    def _measures(self) -> bool:
        return self.rule.measures_period and self.topology.workers > 1 and not self.pace.workers_differ

    @property
    def _shares_gradients(self) -> bool:
        return self.rule.measures_period and self.topology.workers > 1 and self.pace.shares_gradients

    def _age(self) -> int:
        """The steps that have gone into the optimizer's state. It may have come from a run under DDP."""
        return max([self.own.age if self.own else 0, *(entry.get("step", 0) for entry in self.state.values())])

    @property
    def _is_linear(self) -> bool:
        """Whether the mean of the workers' steps is the step of their mean gradient."""
        return all(traits.is_linear for traits in self.own.traits) if self.own else self.rule.base == "sgdm"

    def _delay_at(self, pace: Pace) -> int:
        return pace.period // 4 if self.rule.delay and self.rule.measures_period else self.rule.delay

    def _due(self, step: int) -> tuple[str, ...]:
        rule, pace = self.rule, self.pace
        if rule.measures_period and self.topology.workers == 1:
            return ()
        given = rule.due(step)
        is_due = {name: pace.moments_are_due(step) for name in rule.periods} | {WEIGHTS: pace.weights_are_due(step)}
        return tuple(name for name in rule.periods if (is_due[name] if name in rule.measured else name in given))

    @property
    @override
    def exchanges_next(self) -> bool:
        return self._shares_gradients or bool(self._due(self.steps + 1)) or self._writes.are_due(self.steps + 1)

    def _average(self, names: Sequence[str], step: int) -> None:
        """The averaging that ends a period."""
        has_weights, params = WEIGHTS in names, self._params()
        readings = self._readings(params) if has_weights and self._measures else None
        heard = self._exchange_headers(self._marked(names, "unshared"), readings)
        self._reconcile(heard, step)
        pace = replace(self.pace)  # a failed averaging leaves the old one
        if has_weights and self.rule.measures_period:
            by_worker = heard.readings.unflatten(0, (self.topology.workers, -1))
            pace.update(step, by_worker.double().numpy(), self.rule.memory(step), self._is_linear)

        observer = self._observer if has_weights else None
        averaging = Averaging(self, self.rule, heard.users, observer, exact=self._writes.indices)
        if self._delay_at(pace) and not self._writes.indices and pace.workers_differ == self.pace.workers_differ:
            averaging.start()
            self._background, self._started_at = averaging, step
        else:
            averaging.run(params)
            self._has_drifted = not has_weights
            self._after_averaging(has_weights)
        self._averagings += 1
        if self.rule.measures_period:
            self._change_pace(pace)

    def _readings(self, params: Sequence[Param]) -> Tensor:
        self._settle_counts()
        return self._gauge.readings(anchors_of(params, self.state) if self.pace.period == 1 else {}, self._age())

    def _change_pace(self, pace: Pace) -> None:
        if pace.workers_differ and not self.pace.workers_differ and self.rule.measures_gain:
            for entry in self.state.values():
                if SECOND_MOMENT in entry:  # from here on it is the mean gradient's, which is smaller by the gain
                    entry[SECOND_MOMENT] /= self.pace.gain**2
        self.pace = pace
        self.diagnostics["mtdao/period"] = 1 if pace.shares_gradients else pace.period
        if self.rule.measures_gain:
            self.diagnostics["mtdao/gain"] = pace.gain

    def _average_extra(self, step: int, only: Collection[int] | None = None) -> None:
        """An averaging of the weights that the script has caused, of all parameters or ``only`` of some."""
        marked = self._marked((WEIGHTS,), "unshared")
        heard = self._exchange_headers(lambda param: marked(param) if only is None or param.index in only else ())
        self._reconcile(heard, step)
        Averaging(self, self.rule, heard.users, is_extra=True).run(self._params())
        self._script.agreed.note_new_anchors()
        self._averagings += 1

    def _after_averaging(self, has_weights: bool) -> None:
        self._script.agreed.note_new_anchors()
        if has_weights:
            self._gauge.begin_period()
        if has_weights and self._observer is not None:
            period = self.pace.period if self.rule.measures_period else self.rule.weights_every
            self.diagnostics |= self._observer.report(self._params(), self.state, self.topology, period)
        self._average_weight_copies()

    def _average_weight_copies(self) -> None:
        if self.own is not None and self.own.evaluates_at_other_weights:
            wires.average_(self.own.weight_copies(), self)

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
    def exchanges(self) -> int:
        return self._averagings if self.rule.measures_period else self.steps // self.rule.weights_every

    @override
    def room_to_enclose(self) -> int:
        return int(ENCLOSED_SHARE * self.expected_bytes()[0] * self.rule.weights_every / self.topology.world.size)

    @override
    def start_up_note(self) -> str:
        notes = []
        if self.own is not None:
            nbytes = sum(param.weights.nbytes for param in ParamSet(self.groups).trainable)
            notes.append(f"It keeps its own step and state, and MT-DAO adds {show_bytes(nbytes)} on this rank.")
        if self.rule.measures_period:
            notes.append(
                f"The period will follow the workers' drift. The next figures assume that it is {TYPICAL_PERIOD}."
            )
        return " ".join(notes)

    @override
    def expect_steps(self, total: int) -> None:
        period = self.rule.weights_every
        is_fixed = not (self.rule.measures_period or self.rule.options.period_warmup)
        if self.topology.workers > 1 and 0 < total < period and is_fixed:
            self._warn_once(
                "short run",
                f"MT-DAO averages the weights every {period} steps, but the run has only {total}, so each worker"
                " learns alone until the end. Lower sync_every.",
            )

    @override
    def connect(self, broadcast: bool = True) -> None:
        self._check_supported()
        params = self._params()
        description = self._describe(describe(params, self.topology))
        self._lock_step.require_same(description)
        self._agree_on(description, params)
        if broadcast and self._connected_ranks != self.topology.world.size:
            repairs.copy_from_first_worker({param: param.weights for param in params}, self.topology)
        self._connected_ranks = self.topology.world.size
        longest, period = max(map(self.rule.longest_half_life, self.groups)), self.rule.weights_every
        if self.topology.workers > 1 and not self.rule.measures_period and 0 < _MOST_HALF_LIVES * longest < period:
            self._warn_once(
                "half-life",
                f"MT-DAO averages the weights every {period} steps, but its slowest momentum has a half-life of"
                f" {longest:.1f}. The workers will forget their common direction in between. Lower sync_every, or"
                " raise betas.",
            )

    @property
    @override
    def is_synchronized(self) -> bool:
        holds_loaded_model = self._script.was_loaded and self.is_managed and not self._script.kept
        return holds_loaded_model or not self._has_drifted or self.topology.workers == 1

    @override
    def swap_in_average(self) -> None:
        """Average the weights now, for good. Collective."""
        if self.is_synchronized:
            return
        with self._between_passes():
            self.restore_local()
            self._follow_script()
            self._average_in_mid_period()
        self._has_drifted = False
        self._script.remember(self.state)

    @contextmanager
    def _between_passes(self) -> Iterator[None]:
        """The script may be in inference mode, whose tensors could not be updated afterwards, or hold a graph."""
        with torch.inference_mode(False), torch.no_grad(), unseen_by_autograd(tensors_of(self.groups)):
            yield

    def _average_in_mid_period(self) -> None:
        with self.own.moving_weight_copies() if self.own else nullcontext():
            if self._started_at is not None:
                self._complete_background()
            self._average_extra(self.steps)
            self._average_weight_copies()

    @override
    def show_agreed_weights(self) -> None:
        if self.own is not None and self.own.evaluates_at_other_weights:
            return  # its eval() works from this worker's state, and so needs this worker's weights
        script = self._script
        if self.topology.workers > 1 and not (script.agreed.are_shown or script.was_loaded):
            with self._between_passes():
                script.settle_writes(self.state)
                script.agreed.show(anchors_of(self._params(), self.state), self._has_drifted)

    @override
    def hidden_agreed_weights(self, tensor: Tensor) -> Tensor | None:
        is_hidden = not (self.is_synchronized or self._script.agreed.are_shown)
        return self.state.get(tensor, {}).get(ANCHOR) if is_hidden else None

    @override
    def restore_local(self) -> None:
        script = self._script
        if not (script.agreed.are_shown or script.was_loaded):
            return
        with self._between_passes():
            if script.was_loaded:
                self._settle_counts()
                script.finish_load(self._params(), self.state, self.rule)
                return
            if script.has_reset(self.state):  # what it may also have written needs an anchor to go into
                self._follow_state()
            script.hide_agreed(self._params(), self.state)

    @override
    def finish(self) -> None:
        self._settle_counts()
        if self._background is not None:
            self._background.wait()
        self.expect_steps(self.steps)

    @override
    def release_buffers(self) -> None:
        self._follow_script()
        self._script.kept = {}

    @override
    def fields_to_copy(self) -> dict[str, Any]:
        self._settle_counts()
        self._script.settle_writes(self.state)
        names = "steps _has_drifted pace _gauge _writes _averagings _started_at"
        return {name: vars(self)[name] for name in names.split()} | {"_script": replace(self._script, kept={})}

    @override
    def save(self) -> dict[str, Any]:
        self._follow_script()
        params = self._params()
        own = checkpoint.save(params, self.state, self._script.set_aside(params), self._has_drifted)
        return {
            "shapes": {param.index: list(param.tensor.shape) for param in params if param.index in own},
            "has_drifted": self._has_drifted,
            "started_at": self._started_at,
            "averagings": self._averagings,
            "pace": asdict(self.pace),
            "writes": asdict(self._writes),
            "written": sorted(self._script.written),
            "gauges": {self.topology.world.rank: self._gauge.state_dict()},
            "workers": {self.topology.worker: own},
        }

    @override
    def load(self, saved: Mapping[str, Any]) -> State:
        if not saved["shapes"] and not any(saved["workers"].values()):
            return {}
        checkpoint.check_settings(saved["settings"], self.rule)
        sources = choose_sources(saved, self)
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
        live, had_drifted = self._script.kept, self._has_drifted
        super().install(state, saved)
        if self._background is not None:
            self._background.wait()
        self._background, self._observer = None, self._observer and Diagnostics(self.rule)
        self._has_drifted, self._started_at = (saved["has_drifted"], saved["started_at"]) if saved else (False, None)
        self._install_schedule(saved)
        self._script.kept = live
        self._script.note_load(self._params(), self.state, saved)
        anchors_of(self._params(), self.state)  # which gives the entries their aliases
        # In mid-run the workers' weights may still differ, unless the script loads the model too.
        self._has_drifted |= had_drifted
        if not self.is_managed:
            self._script.put_in_loaded_weights(self._params())

    def _install_schedule(self, saved: Mapping[str, Any] | None) -> None:
        self.pace, self._gauge, self._writes = Pace(), Gauge(), Writes()
        self._averagings, self._checks_all = 0, saved is not None
        if saved is None:
            return
        topology = self.topology
        self.pace, self._writes = Pace(**saved["pace"]), Writes(**saved["writes"])
        self._averagings = saved["averagings"]
        if (saved["num_workers"], saved["num_ranks"]) == (topology.workers, topology.world.size):
            self._gauge = Gauge(saved["gauges"].get(topology.world.rank))
        elif not self.pace.workers_differ:
            self.pace.target = 1.0  # other workers have to find their own period

    def _params(self) -> list[Param]:
        """Frozen ones are included, as they are compared between ranks, and may have been trained earlier."""
        return [param for param in ParamSet(self.groups).all if param.tensor.requires_grad or param.is_plain]

    def catch_up(self) -> None:
        self.restore_local()
        self._follow_state()
        if self._connected_ranks != self.topology.world.size:
            self.connect()

    @torch.no_grad()
    def _follow_state(self) -> None:
        self._settle_counts()
        self._script.follow_state(ParamSet(self.groups).all, self.state, self.rule)

    def _follow_script(self) -> None:
        self._follow_state()
        self._script.settle_writes(self.state)

    def _shard_holders(self, params: ParamSet) -> Communicator | None:
        sharded = next((param.tensor for param in params.trainable if param.is_sharded), None)
        if sharded is None:
            return None
        node = self.topology.intra_node
        return node if node.size > 1 else Communicator(cast(Any, sharded).device_mesh.get_group())

    def _count(self, params: ParamSet, stepped: Sequence[Param], finite: Tensor, scaled: bool) -> None:
        changed = [(entry_of(param, self.state), self.rule.quantities(param.group)) for param in stepped]
        self._uncounted = _Uncounted(HostCopy(finite), self.steps, scaled, changed)
        if finite.device.type not in MASKING_DEVICES:
            self._settle_counts()
        elements = sum(param.tensor.numel() for param in params.trainable)
        self.traffic.add(ddp_bytes=self._ddp_bytes(params.trainable), bf16_bytes=2 * elements)
        self._has_drifted = True

    def _settle_counts(self) -> None:
        """Count the last step's gradients, if they were finite. On a GPU that is read as late as it can be."""
        uncounted = self._uncounted
        if uncounted is None:
            return
        self._uncounted, is_finite = None, bool(uncounted.finite.wait())
        for entry, names in uncounted.changed if is_finite else ():
            entry["step"] = entry.get("step", 0) + 1
            entry["unshared"] = names
        self._lock_step.note_dropped([] if is_finite else [self.topology.worker], uncounted.step, uncounted.scaled)

    def _ddp_bytes(self, params: Sequence[Param]) -> float:
        nbytes = sum(param.tensor.numel() * param.tensor.element_size() for param in params)
        return AllReduce.cost(nbytes, self.topology.workers).sent_bytes

    def _complete_background(self) -> None:
        self._settle_counts()
        self._script.settle_writes(self.state)
        averaging = self._background
        if averaging is None:
            users = self._exchange_headers(self._marked(self.rule.periods, "sending")).users
            averaging = Averaging(self, self.rule, users, self._observer if _has_weights(users) else None)
            averaging.start(again=True)
        self._background = self._started_at = None
        averaging.complete(self._params(), overwritten=self._script.written)
        self._after_averaging(_has_weights(averaging.users))

    def _check_supported(self) -> None:
        params = ParamSet(self.groups)
        params.check_supported("MT-DAO", self.topology)
        refuse_muon_on_shards(params.all if self.rule.base == "muon" else (), "MT-DAO", "base")

    def _agree_on(self, description: Mapping[str, Any], params: Sequence[Param]) -> None:
        self._agreement = Agreement.on(description, len(self.groups), list(self.rule.periods), len(params))

    def _marked(self, names: Collection[str], mark: str) -> Callable[[Param], list[str]]:
        return lambda param: [name for name in self.state.get(param.tensor, {}).get(mark, ()) if name in names]

    def _exchange_headers(self, to_send: Callable[[Param], Collection[str]], readings: Tensor | None = None) -> Heard:
        """``to_send`` names the quantities of a parameter that this worker has changed. Collective."""
        self._settle_counts()
        self._script.settle_writes(self.state)
        params = self._params()
        description = self._describe(describe(params, self.topology))
        exchange = HeaderExchange(self, description, self._lock_step, self._enclosure)
        if exchange.fingerprint != self._agreement.fingerprint:
            exchange.tell_of_change(self._agreement)
            self._check_supported()
            self._agree_on(description, params)
        own_sum = repairs.shared_checksum(self._checksummed(params), self.state) if self.topology.world.size > 1 else 0
        changed = {param: to_send(param) for param in params}
        return exchange.run(self._agreement, Report(changed, self._script.written, own_sum, readings))

    def _checksummed(self, params: Sequence[Param]) -> Sequence[Param]:
        """They take turns. After a load all count, as a rank may have found only a part of the checkpoint."""
        if self._checks_all:  # a header's checksum is compared either among all ranks or among those with one shard
            return [param for param in params if param.is_sharded] or params
        return [params[self._averagings % len(params)]] if params else []

    def _reconcile(self, heard: Heard, step: int) -> None:
        """Before an averaging: take in the script's writes, and repair what should not differ between workers."""
        params, state, topology = self._params(), self.state, self.topology
        if self._lock_step.rates_differ(heard.headers, "learning rates"):
            repairs.copy_rates(self.groups, heard.headers[0].rates)
        longest = LONGEST_PERIOD if self.rule.measures_period else self.rule.weights_every
        self._writes.update(step, (param.index for param in heard.written), longest)
        self._script.written = set()
        if repairs.copy_writes(heard.written, state, topology):
            self._warn_once(
                "writes",
                "The script has written different values to the weights on different ranks, so all ranks now take"
                " rank 0's. Work out what to write from the weights alone, or broadcast it.",
            )
            return  # the headers' checksums are out of date
        checked, self._checks_all = self._checksummed(params), False
        if checked and self._lock_step.weights_differ(heard.headers, checked[0], step):
            with self.traffic.timing("wait_seconds", checked[0].tensor.device):
                repairs.copy_anchors(params, state, topology)
                self._script.agreed.note_new_anchors()
                if self.rule.has_outer_step:
                    repairs.copy_outer_state([param for param in params if param.tensor.requires_grad], state, topology)


def _has_weights(users: Users) -> bool:
    return any(name == WEIGHTS for name, _ in users)
