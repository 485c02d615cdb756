"""One rank's side of MT-DAO."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.mtdao import checkpoint, repairs
from lightning_demo.methods.mtdao.averager import Averager
from lightning_demo.methods.mtdao.dispatch import gradient_norm, take_step
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.own import OwnLocalSteps
from lightning_demo.methods.mtdao.rules import TYPICAL_PERIOD, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.schedule import Schedule
from lightning_demo.methods.mtdao.sharing import share_gradients
from lightning_demo.methods.mtdao.state import ANCHOR, ERROR, OUTER_STATE, adopt, anchors_of, entry_of
from lightning_demo.methods.mtdao.worker import MASKING_DEVICES, Worker
from lightning_demo.sync.checkpoint import choose_sources
from lightning_demo.sync.engine import Foreign, LocalStepsEngine, Outcome, Profile
from lightning_demo.sync.params import Param, ParamSet, State
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.units import show_bytes

_MOST_HALF_LIVES = 10  # in a period


class MTDAOEngine(LocalStepsEngine):
    rule: MTDAORule
    own: OwnLocalSteps | None

    def __init__(self, optimizer: Optimizer, rule: MTDAORule, topology: Topology) -> None:
        super().__init__(optimizer, rule, topology)
        self._connected_ranks = 1
        self._schedule, self._worker = Schedule(self), Worker(self, self._lock_step)
        self.own = OwnLocalSteps(self, self._schedule) if rule.is_own else None
        self._averager = Averager(self, self._worker, self._schedule, self.own, self._lock_step, self._current)

    @override
    def _step(self, overflowed: bool, scaled: bool) -> Outcome:
        """One step of MT-DAO. tests/helpers/reference_mtdao.py is its plain twin."""
        self._catch_up()
        params = ParamSet(self.groups)
        params.check_trainable("MT-DAO")

        # g is this worker's gradient. If its norm is not finite, the whole worker sits the step out.
        # u_j <- beta_j u_j + (1 - beta_j) g;  v <- beta2 v + (1 - beta2) g^2
        # x <- (1 - decay) x - step size * ((1 - sum(omega)) g + sum(omega_j u_j)) / (sqrt(v) + eps)
        stepped, finite = self._step_locally(params, overflowed)
        self._worker.count(stepped, finite, scaled)
        elements = sum(param.tensor.numel() for param in params.trainable)
        self.traffic.add(ddp_bytes=self._ddp_bytes(params.trainable), bf16_bytes=2 * elements)

        # Each of x, u_j and v is replaced by the workers' mean when its own period is over.
        self._averager.after_step(self.steps + 1)
        self._worker.script.remember(self.state)
        return Outcome()

    def _catch_up(self) -> None:
        self.restore_local()
        self._worker.follow_state()
        if self._connected_ranks != self.topology.world.size:
            self._connect(broadcast=True)

    def _step_locally(self, params: ParamSet, overflowed: bool) -> tuple[list[Param], Tensor]:
        """Returns what had a gradient, and whether that was finite."""
        if self.own is not None:  # which has stepped
            return self.own.with_gradient, self.own.was_finite
        inputs, norm = self._read_gradients(params, overflowed)
        finite, is_masked = norm.isfinite(), params.device.type in MASKING_DEVICES
        if is_masked or finite:
            rule = self.rule.on_shared_gradients if self._schedule.shares_gradients else self.rule
            take_step(rule, inputs, norm, finite if is_masked else None)
        return [each.param for each in inputs], finite

    def _read_gradients(
        self, params: ParamSet, overflowed: bool, loss_scale: Tensor | None = None
    ) -> tuple[list[LocalInput], Tensor]:
        """What the step is taken on, and its norm. ``loss_scale`` is a factor that the gradients still carry."""
        gain = self._schedule.pace.gain

        def read() -> tuple[list[LocalInput], Tensor]:
            found = ((param, param.dense_gradient()) for param in ([] if overflowed else params.trainable))
            inputs = [LocalInput(p, entry_of(p, self.state), g, gain) for p, g in found if g is not None]
            return inputs, gradient_norm(inputs, params.device, self._shard_holders(params), overflowed)

        inputs, norm = read()
        if self._schedule.measures:
            self._schedule.gauge.observe(inputs, norm, loss_scale, self._clipping.factor)
        if self._schedule.shares_gradients:
            is_finite = bool(norm.isfinite())
            own = {each.param.index for each in inputs if is_finite}
            users = self._averager.exchange_headers(lambda param: (WEIGHTS,) if param.index in own else ()).users
            share_gradients(self, self.rule, [param for _, param in users], is_finite, loss_scale)
            return read() if is_finite else (inputs, norm)
        return inputs, norm

    def _shard_holders(self, params: ParamSet) -> Communicator | None:
        sharded = next((param.tensor for param in params.trainable if param.is_sharded), None)
        if sharded is None:
            return None
        node = self.topology.intra_node
        return node if node.size > 1 else Communicator(cast(Any, sharded).device_mesh.get_group())

    @override
    def _exchanges(self) -> int:
        return self._schedule.exchanges

    @override
    def _exchanges_next(self) -> bool:
        return self._schedule.exchanges_at(self.steps + 1)

    @override
    def profile(self) -> Profile:
        """If all parameters have gradients. Headers are left out."""
        rule, workers = self.rule, self.topology.workers
        params = [param for param in self._worker.params() if param.tensor.requires_grad and param.tensor.numel()]
        periods = ((name, param, rule.periods[name]) for param in params for name in rule.quantities(param.group))
        sent = sum(
            rule.wire(n, p).cost(p.tensor.shape, workers)[0] / every for n, p, every in periods if every != "never"
        )
        shared = (ANCHOR, WEIGHTS, *OUTER_STATE)
        message = sent * rule.weights_every / self.topology.world.size
        return Profile(sent, self._ddp_bytes(params), message, True, self._start_up_note(), (ERROR,), shared)

    def _ddp_bytes(self, params: Sequence[Param]) -> float:
        nbytes = sum(param.tensor.numel() * param.tensor.element_size() for param in params)
        return AllReduce.cost(nbytes, self.topology.workers).sent_bytes

    def _start_up_note(self) -> str:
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
            self._lock_step.warn_once(
                "short run",
                f"MT-DAO averages the weights every {period} steps, but the run has only {total}, so each worker"
                " learns alone until the end. Lower sync_every.",
            )

    @override
    def _connect(self, broadcast: bool) -> None:
        self._averager.connect()
        if broadcast and self._connected_ranks != self.topology.world.size:
            repairs.copy_from_first_worker({param: param.weights for param in self._worker.params()}, self.topology)
        self._connected_ranks = self.topology.world.size
        longest, period = max(map(self.rule.longest_half_life, self.groups)), self.rule.weights_every
        if self.topology.workers > 1 and not self.rule.measures_period and 0 < _MOST_HALF_LIVES * longest < period:
            self._lock_step.warn_once(
                "half-life",
                f"MT-DAO averages the weights every {period} steps, but its slowest momentum has a half-life of"
                f" {longest:.1f}. The workers will forget their common direction in between. Lower sync_every, or"
                " raise betas.",
            )

    @property
    @override
    def is_synchronized(self) -> bool:
        holds_loaded_model = self._worker.script.was_loaded and self._is_managed and not self._worker.script.kept
        return holds_loaded_model or not self._worker.has_drifted or self.topology.workers == 1

    @override
    def swap_in_average(self) -> None:
        """Average the weights now, for good. Collective."""
        if self.is_synchronized:
            return
        with self._worker.between_passes():
            self.restore_local()
            self._worker.follow_script()
            self._averager.average_in_mid_period()
        self._worker.has_drifted = False
        self._worker.script.remember(self.state)

    @override
    def show_agreed_weights(self) -> None:
        # A schedule-free optimizer's eval() works from this worker's state, and so needs this worker's weights.
        if self.own is None or not self.own.evaluates_at_other_weights:
            self._worker.show_agreed_weights()

    @override
    def hidden_agreed_weights(self, tensor: Tensor) -> Tensor | None:
        is_hidden = not (self.is_synchronized or self._worker.script.agreed.are_shown)
        return self.state.get(tensor, {}).get(ANCHOR) if is_hidden else None

    @override
    def restore_local(self) -> None:
        self._worker.restore_local()

    @override
    def finish(self) -> None:
        self._worker.settle_counts()
        self._averager.wait()
        self.expect_steps(self.steps)

    @override
    def _settle(self, workers: int) -> None:
        if self.topology.workers == 1:
            self._worker.agree_alone()
        elif self._averager.started_at is not None:
            self.swap_in_average()

    @override
    def _follow_workers(self) -> None:
        super()._follow_workers()
        self.rule = replace(self.rule)  # with new wires, whose first use may be collective
        self._averager.start_again(None)
        self._averager.connect()
        self._connected_ranks = self.topology.world.size

    @override
    def release_buffers(self) -> None:
        self._worker.follow_script()
        self._worker.script.kept = {}

    @override
    def _save(self) -> dict[str, Any]:
        worker, params = self._worker, self._worker.params()
        worker.follow_script()
        own = checkpoint.save(params, self.state, worker.script.set_aside(params), worker.has_drifted)
        return {
            "shapes": {param.index: list(param.tensor.shape) for param in params if param.index in own},
            "has_drifted": worker.has_drifted,
            "started_at": self._averager.started_at,
            "written": sorted(worker.script.written),
            "workers": {self.topology.worker: own},
            **self._schedule.state_dict(),
        }

    @override
    def _load(self, saved: Mapping[str, Any]) -> State:
        if not saved["shapes"] and not any(saved["workers"].values()):
            return {}
        checkpoint.check_settings(saved["settings"], self.rule)
        sources = choose_sources(saved, self)
        with torch.inference_mode(False), torch.no_grad():
            return checkpoint.load(self._worker.params(), saved["workers"], sources)

    @override
    def _adopt(self, foreign: Foreign) -> State:
        params = (param for param in self._worker.params() if param.tensor in foreign)
        adopted = {param.tensor: adopt(self.rule, param, foreign[param.tensor]) for param in params}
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
    def _install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        worker, params = self._worker, self._worker.params()
        worker.follow_script()
        live = worker.script.kept
        super()._install(state, saved)
        self._averager.start_again(saved)
        self._schedule.load_state_dict(saved)
        worker.script.kept = live
        worker.script.note_load(params, self.state, saved)
        anchors_of(params, self.state)  # which gives the entries their aliases
        # In mid-run the workers' weights may still differ, unless the script loads the model too.
        worker.has_drifted |= saved is not None and saved["has_drifted"]
        if not self._is_managed:
            worker.script.put_in_loaded_weights(params)

    @override
    def _fields_to_copy(self) -> dict[str, Any]:
        worker, schedule = self._worker, self._schedule
        worker.settle()
        return super()._fields_to_copy() | {
            "worker": (worker.has_drifted, replace(worker.script, kept={})),
            "schedule": (schedule.pace, schedule.gauge, schedule.writes, schedule.averagings),
            "started_at": self._averager.started_at,
        }

    @override
    def _take_copied(self, fields: Mapping[str, Any]) -> None:
        super()._take_copied(fields)
        worker, schedule = self._worker, self._schedule
        worker.has_drifted, worker.script = fields["worker"]
        schedule.pace, schedule.gauge, schedule.writes, schedule.averagings = fields["schedule"]
        self._averager.started_at = fields["started_at"]
