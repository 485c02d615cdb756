"""All that MT-DAO's workers do together: agreeing on what to send, repairing what differs, and averaging."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from weakref import proxy

from torch import Tensor

from lightning_demo.methods.mtdao import repairs
from lightning_demo.methods.mtdao.averaging import Averaging, Users
from lightning_demo.methods.mtdao.diagnostics import Diagnostics
from lightning_demo.methods.mtdao.headers import Agreement, HeaderExchange, Heard, Report
from lightning_demo.methods.mtdao.own import OwnLocalSteps
from lightning_demo.methods.mtdao.pace import LONGEST_PERIOD
from lightning_demo.methods.mtdao.rules import WEIGHTS
from lightning_demo.methods.mtdao.schedule import MTDAOHolder, Schedule
from lightning_demo.methods.mtdao.state import anchors_of
from lightning_demo.methods.mtdao.worker import Worker
from lightning_demo.sync import wires
from lightning_demo.sync.enclosure import CurrentStep
from lightning_demo.sync.header import LockStep, description_of
from lightning_demo.sync.params import Param, ParamSet, describe, refuse_muon_on_shards


class Averager:
    """It runs each :class:`Averaging` that the schedule or the script calls for. Its methods are collective."""

    def __init__(
        self,
        engine: MTDAOHolder,
        worker: Worker,
        schedule: Schedule,
        own: OwnLocalSteps | None,
        lock_step: LockStep,
        current: CurrentStep,
    ) -> None:
        self._engine: MTDAOHolder = proxy(engine)
        self._worker, self._schedule, self._own = worker, schedule, own
        self._lock_step, self._current = lock_step, current
        self._agreement = Agreement()
        self._background: Averaging | None = None  # missing after a load, and then sent again
        self.start_again(None)

    def start_again(self, saved: Mapping[str, Any] | None) -> None:
        """From a checkpoint entry, or from nothing. Local."""
        self.wait()
        rule = self._engine.rule
        self._background, self._observer = None, Diagnostics(rule) if rule.options.diagnostics else None
        self.started_at: int | None = saved["started_at"] if saved else None  # the step before a background averaging
        self._checks_all = saved is not None

    def wait(self) -> None:
        """For the network alone. Local."""
        if self._background is not None:
            self._background.wait()

    def connect(self) -> None:
        self._check_supported()
        params = self._worker.params()
        description = self._describe(params)
        self._lock_step.require_same(description)
        self._agree_on(description, params)

    def after_step(self, step: int) -> None:
        schedule = self._schedule
        due, follows_write = schedule.due(step), schedule.writes.are_due(step)
        # Under overlap, an earlier averaging takes effect after its delay, or before the next one starts.
        is_delay_over = self.started_at is not None and step >= self.started_at + schedule.delay_at(schedule.pace)
        if is_delay_over or (self.started_at is not None and (due or follows_write)):
            self._complete_background()
        if due:
            self._average(due, step)
        if follows_write and WEIGHTS not in due:
            self._average_extra(step, only=schedule.writes.indices)

    def average_in_mid_period(self) -> None:
        with self._own.moving_weight_copies() if self._own else nullcontext():
            if self.started_at is not None:
                self._complete_background()
            self._average_extra(self._engine.steps)
            self._average_weight_copies()

    def exchange_headers(self, to_send: Callable[[Param], Collection[str]], readings: Tensor | None = None) -> Heard:
        """``to_send`` names the quantities of a parameter that this worker has changed."""
        engine, params = self._engine, self._worker.params()
        self._worker.settle()
        description, number = self._describe(params), self._schedule.exchanges
        exchange = HeaderExchange(engine, description, self._lock_step, self._current.enclosure, number)
        if exchange.fingerprint != self._agreement.fingerprint:
            exchange.tell_of_change(self._agreement)
            self._check_supported()
            self._agree_on(description, params)
        is_alone = engine.topology.world.size == 1
        own_sum = 0 if is_alone else repairs.shared_checksum(self._checksummed(params), engine.state)
        changed = {param: to_send(param) for param in params}
        return exchange.run(self._agreement, Report(changed, self._worker.script.written, own_sum, readings))

    def _average(self, names: Sequence[str], step: int) -> None:
        """The averaging that ends a period."""
        engine, rule, schedule = self._engine, self._engine.rule, self._schedule
        has_weights, params = WEIGHTS in names, self._worker.params()
        readings = self._readings(params) if has_weights and schedule.measures else None
        heard = self.exchange_headers(self._marked(names, "unshared"), readings)
        self._reconcile(heard, step)
        pace = replace(schedule.pace)  # a failed averaging leaves the old one
        if has_weights and rule.measures_period:
            by_worker = heard.readings.unflatten(0, (engine.topology.workers, -1))
            pace.update(step, by_worker.double().numpy(), rule.memory(step), self._is_linear)

        written = schedule.writes.indices
        averaging = Averaging(engine, rule, heard.users, self._observer if has_weights else None, exact=written)
        if schedule.delay_at(pace) and not written and pace.workers_differ == schedule.pace.workers_differ:
            averaging.start()
            self._background, self.started_at = averaging, step
        else:
            averaging.run(params)
            self._worker.has_drifted = not has_weights
            self._after_averaging(has_weights)
        schedule.averagings += 1
        if rule.measures_period:
            schedule.change_pace(pace)

    def _readings(self, params: Sequence[Param]) -> Tensor:
        self._worker.settle_counts()
        anchors = anchors_of(params, self._engine.state) if self._schedule.pace.period == 1 else {}
        return self._schedule.gauge.readings(anchors, self._age())

    def _age(self) -> int:
        """The steps that have gone into the optimizer's state. It may have come from a run under DDP."""
        counts = (entry.get("step", 0) for entry in self._engine.state.values())
        return max([self._own.age if self._own else 0, *counts])

    @property
    def _is_linear(self) -> bool:
        """Whether the mean of the workers' steps is the step of their mean gradient."""
        return all(traits.is_linear for traits in self._own.traits) if self._own else self._engine.rule.base == "sgdm"

    def _average_extra(self, step: int, only: Collection[int] | None = None) -> None:
        """An averaging of the weights that the script has caused, of all parameters or ``only`` of some."""
        marked = self._marked((WEIGHTS,), "unshared")
        heard = self.exchange_headers(lambda param: marked(param) if only is None or param.index in only else ())
        self._reconcile(heard, step)
        Averaging(self._engine, self._engine.rule, heard.users, is_extra=True).run(self._worker.params())
        self._worker.script.agreed.note_new_anchors()
        self._schedule.averagings += 1

    def _complete_background(self) -> None:
        self._worker.settle()
        averaging = self._background
        if averaging is None:
            users = self.exchange_headers(self._marked(self._engine.rule.periods, "sending")).users
            observer = self._observer if _has_weights(users) else None
            averaging = Averaging(self._engine, self._engine.rule, users, observer)
            averaging.start(again=True)
        self._background = self.started_at = None
        averaging.complete(self._worker.params(), overwritten=self._worker.script.written)
        self._after_averaging(_has_weights(averaging.users))

    def _after_averaging(self, has_weights: bool) -> None:
        self._worker.script.agreed.note_new_anchors()
        if has_weights:
            self._schedule.gauge.begin_period()
        if has_weights and self._observer is not None:
            engine, params = self._engine, self._worker.params()
            period = self._schedule.pace.period if engine.rule.measures_period else engine.rule.weights_every
            engine.diagnostics |= self._observer.report(params, engine.state, engine.topology, period)
        self._average_weight_copies()

    def _average_weight_copies(self) -> None:
        if self._own is not None and self._own.evaluates_at_other_weights:
            wires.average_(self._own.weight_copies(), self._engine)

    def _reconcile(self, heard: Heard, step: int) -> None:
        """Before an averaging: take in the script's writes, and repair what should not differ between workers."""
        params, state, topology = self._worker.params(), self._engine.state, self._engine.topology
        if self._lock_step.rates_differ(heard.headers, "learning rates"):
            repairs.copy_rates(self._engine.groups, heard.headers[0].rates)
        longest = LONGEST_PERIOD if self._engine.rule.measures_period else self._engine.rule.weights_every
        self._schedule.writes.update(step, (param.index for param in heard.written), longest)
        self._worker.script.written = set()
        if repairs.copy_writes(heard.written, state, topology):
            self._lock_step.warn_once(
                "writes",
                "The script has written different values to the weights on different ranks, so all ranks now take"
                " rank 0's. Work out what to write from the weights alone, or broadcast it.",
            )
            return  # the headers' checksums are out of date
        checked, self._checks_all = self._checksummed(params), False
        if checked and self._lock_step.weights_differ(heard.headers, checked[0], step):
            with self._engine.traffic.timing("wait_seconds", checked[0].tensor.device):
                repairs.copy_anchors(params, state, topology)
                self._worker.script.agreed.note_new_anchors()
                if self._engine.rule.has_outer_step:
                    repairs.copy_outer_state([param for param in params if param.tensor.requires_grad], state, topology)

    def _check_supported(self) -> None:
        params = ParamSet(self._engine.groups)
        params.check_supported("MT-DAO", self._engine.topology)
        refuse_muon_on_shards(params.all if self._engine.rule.base == "muon" else (), "MT-DAO", "base")

    def _describe(self, params: Sequence[Param]) -> dict[str, Any]:
        return description_of(self._engine.rule, self._engine.groups, describe(params, self._engine.topology))

    def _agree_on(self, description: Mapping[str, Any], params: Sequence[Param]) -> None:
        quantities = list(self._engine.rule.periods)
        self._agreement = Agreement.on(description, len(self._engine.groups), quantities, len(params))

    def _marked(self, names: Collection[str], mark: str) -> Callable[[Param], list[str]]:
        return lambda param: [name for name in self._engine.state.get(param.tensor, {}).get(mark, ()) if name in names]

    def _checksummed(self, params: Sequence[Param]) -> Sequence[Param]:
        """They take turns. After a load all count, as a rank may have found only a part of the checkpoint."""
        if self._checks_all:  # a header's checksum is compared either among all ranks or among those with one shard
            return [param for param in params if param.is_sharded] or params
        return [params[self._schedule.averagings % len(params)]] if params else []


def _has_weights(users: Users) -> bool:
    return any(name == WEIGHTS for name, _ in users)
