"""When the workers average, and what."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Protocol
from weakref import proxy

from lightning_demo.methods.mtdao.gauge import Gauge
from lightning_demo.methods.mtdao.pace import Pace
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.writes import Writes
from lightning_demo.sync.own import Holder


class MTDAOHolder(Holder, Protocol):
    @property
    def rule(self) -> MTDAORule: ...


class Schedule:
    """The rule's periods, or the measured pace. All but the gauge is the same on every rank."""

    pace: Pace

    def __init__(self, engine: MTDAOHolder) -> None:
        self._engine: MTDAOHolder = proxy(engine)
        self.load_state_dict(None)

    @property
    def measures(self) -> bool:
        return self._follows_pace and not self.pace.workers_differ

    @property
    def shares_gradients(self) -> bool:
        return self._follows_pace and self.pace.shares_gradients

    @property
    def _follows_pace(self) -> bool:
        return self._engine.rule.measures_period and self._engine.topology.workers > 1

    @property
    def exchanges(self) -> int:
        rule = self._engine.rule
        return self.averagings if rule.measures_period else self._engine.steps // rule.weights_every

    def exchanges_at(self, step: int) -> bool:
        return self.shares_gradients or bool(self.due(step)) or self.writes.are_due(step)

    def due(self, step: int) -> tuple[str, ...]:
        rule, pace = self._engine.rule, self.pace
        if rule.measures_period and self._engine.topology.workers == 1:
            return ()
        given = rule.due(step)
        is_due = {name: pace.moments_are_due(step) for name in rule.periods} | {WEIGHTS: pace.weights_are_due(step)}
        return tuple(name for name in rule.periods if (is_due[name] if name in rule.measured else name in given))

    def delay_at(self, pace: Pace) -> int:
        rule = self._engine.rule
        return pace.period // 4 if rule.delay and rule.measures_period else rule.delay

    def change_pace(self, pace: Pace) -> None:
        if pace.workers_differ and not self.pace.workers_differ and self._engine.rule.measures_gain:
            for entry in self._engine.state.values():
                if SECOND_MOMENT in entry:  # from here on it is the mean gradient's, which is smaller by the gain
                    entry[SECOND_MOMENT] /= self.pace.gain**2
        self.pace = pace
        self._engine.diagnostics["mtdao/period"] = 1 if pace.shares_gradients else pace.period
        if self._engine.rule.measures_gain:
            self._engine.diagnostics["mtdao/gain"] = pace.gain

    def state_dict(self) -> dict[str, Any]:
        return {
            "averagings": self.averagings,
            "pace": asdict(self.pace),
            "writes": asdict(self.writes),
            "gauges": {self._engine.topology.world.rank: self.gauge.state_dict()},
        }

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> None:
        """``saved`` is a whole checkpoint entry. Without one, the schedule starts again."""
        self.pace, self.gauge, self.writes, self.averagings = Pace(), Gauge(), Writes(), 0
        if saved is None:
            return
        topology = self._engine.topology
        self.pace, self.writes = Pace(**saved["pace"]), Writes(**saved["writes"])
        self.averagings = saved["averagings"]
        if (saved["num_workers"], saved["num_ranks"]) == (topology.workers, topology.world.size):
            self.gauge = Gauge(saved["gauges"].get(topology.world.rank))
        elif not self.pace.workers_differ:
            self.pace.target = 1.0  # other workers have to find their own period
