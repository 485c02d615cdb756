"""The engine: one rank's side of a method, and all that the rest of the package knows of it."""

import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.sync import clipping
from lightning_demo.sync.enclosure import CurrentStep, Enclosure
from lightning_demo.sync.header import LockStep
from lightning_demo.sync.own import OwnOptimizer
from lightning_demo.sync.params import ENGINE_ATTRIBUTE, Group, State
from lightning_demo.sync.rule import Rule

Foreign = Mapping[Tensor, Mapping[str, Any]]  # a torch optimizer's state


def engine_of(optimizer: object) -> "Engine":
    return getattr(optimizer, ENGINE_ATTRIBUTE)


def set_engine(optimizer: object, engine: "Engine") -> None:
    """For the optimizer, a wrapper around it, or a part of it."""
    setattr(optimizer, ENGINE_ATTRIBUTE, engine)


def has_engine(optimizer: object) -> bool:
    return hasattr(optimizer, ENGINE_ATTRIBUTE)


def has_own_engine(optimizer: object) -> bool:
    """False for a new wrapper that only passes the attribute on."""
    return ENGINE_ATTRIBUTE in vars(optimizer)


class Profile(NamedTuple):
    """What to expect of an engine, with its present parameters and workers."""

    sent_bytes: float  # by a worker in an average step
    ddp_bytes: float  # what that worker would send under DDP
    message_bytes: float  # from a rank to one other worker, in one exchange
    weights_may_differ: bool = False  # between workers, while they train
    note: str = ""  # for the start-up line
    # Names in its saved state: what a worker has yet to send, and what all workers have in common.
    unsent_state: tuple[str, ...] = ()
    shared_state: tuple[str, ...] = ()


class Outcome(NamedTuple):
    """Of a step. The functions may wait for the device, so they are called only by those who need the answer."""

    exchanges: int | None = None  # how many there have been, if this step has added one
    was_skipped: Callable[[], bool] = lambda: False  # no weight has moved anywhere. All ranks agree, as schedulers must
    overflowed_elsewhere: Callable[[], bool] = lambda: False  # so this rank's loss scaler should back off too


class Loaded(NamedTuple):
    """A checkpoint that an engine has accepted, but not yet taken on."""

    state: State
    install: Callable[[], None]  # it cannot fail


class Engine(ABC):
    """It owns the method's state and reads the optimizer's groups. A ``Driver`` calls its steps.

    Other layers read its attributes, and change it only through its methods. What is *collective* is called on every
    rank at the same point.

    A new method implements the abstract methods. The defaults of the others suit one whose workers exchange something
    in every step, and always hold the same weights.
    """

    def __init__(self, optimizer: Optimizer, rule: Rule, topology: Topology) -> None:
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep the state after the script has dropped it
        self.rule = rule
        self.state: State = defaultdict(dict)
        self.steps = 0
        self.own: OwnOptimizer | None = None  # if the script's optimizer takes its own steps
        self.traffic = Traffic()
        self.diagnostics: dict[str, float] = {}  # the latest, to be logged
        self._is_managed = False  # by a front end, which says when a training pass begins
        self._current, self._exchanges_before = CurrentStep(), 0
        self._lock_step = LockStep(rule.options.title, topology)
        self._clipping = clipping.ClipState(weakref.WeakMethod(self._exchanges_next))
        self._set_topology(topology)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def groups(self) -> Sequence[Group]:
        return self.optimizer.param_groups

    @abstractmethod
    def profile(self) -> Profile: ...

    def connect(self, topology: Topology | None = None) -> None:
        """Check that the ranks have the same parameters and settings, and copy rank 0's weights. Collective.

        A front end gives its ``topology``. It has made the weights equal, and will say when a training pass begins.
        """
        if topology is not None:
            self._set_topology(topology)
        self._connect(broadcast=topology is None)
        self._is_managed |= topology is not None

    def begin_step(self, enclosure: Enclosure | None) -> None:
        """The gradients are there, and the optimizer has yet to use them. Collective."""
        self._current.enclosure, self._exchanges_before = enclosure, self._exchanges()
        clipping.before_step(self)

    def step(self, overflowed: bool, scaled: bool) -> Outcome:
        """``scaled``: a loss scaler is in use. ``overflowed``: this rank's gradients are unusable. Collective."""
        try:
            if self.own is None:
                outcome = self._step(overflowed, scaled)
            elif self.topology.workers == 1:
                outcome = Outcome(was_skipped=lambda: overflowed)
            else:
                with self.own.ending_step(overflowed) as is_unusable:
                    outcome = self._step(is_unusable, scaled)
        finally:
            self._current.enclosure = None
        self.steps += 1
        self._clipping.factor = None
        self.traffic.add(steps=1)
        return outcome if self._exchanges() == self._exchanges_before else outcome._replace(exchanges=self._exchanges())

    def finish(self) -> None:
        """Complete what is still under way when training ends. Collective, but starts nothing on the slow link."""

    @contextmanager
    def regrouping(self, workers: int) -> Iterator[None]:
        """Wrap a change in the topology's workers, between two steps. Collective, with those that join at its end.

        About so many ``workers`` go on.
        """
        self._settle(workers)
        yield
        self._follow_workers()

    def record_updates(self, record: Callable[[Mapping[str, Any]], None] | None) -> bool:
        """Pass on each later update of the weights, for a joining rank's :meth:`replay`. False if it cannot."""
        return False

    def replay(self, update: Mapping[str, Any]) -> None:
        """Local."""

    def save(self) -> dict[str, Any]:
        """This rank's part of a checkpoint entry. Local."""
        return {"norm_estimates": {self.topology.world.rank: self._clipping.estimator.state_dict()}, **self._save()}

    def load(self, saved: Mapping[str, Any] | None, foreign: Foreign | None = None) -> Loaded:
        """From a checkpoint entry or, without one, from what is of use in a torch optimizer's state.

        Local, and changes nothing, so that a refusal leaves the engine whole.
        """
        state = self._adopt(foreign or {}) if saved is None else self._load(saved)
        return Loaded(state, partial(self._install, state, saved))

    def release_buffers(self) -> None:
        """Leave ``state`` as the only owner of its tensors, before they are moved or replaced."""

    @property
    def is_synchronized(self) -> bool:
        """Whether all workers hold the same weights. The ranks give the same answer after the same calls."""
        return True

    def swap_in_average(self) -> None:
        """Have all workers hold the same weights, with every step so far in them. Collective."""

    def restore_local(self) -> None:
        """Put in the weights at which this worker takes its next gradient. Local."""

    @abstractmethod
    def _connect(self, broadcast: bool) -> None: ...

    @abstractmethod
    def _step(self, overflowed: bool, scaled: bool) -> Outcome:
        """The method itself. :meth:`step` counts the steps and the exchanges."""

    @abstractmethod
    def _save(self) -> dict[str, Any]:
        """``shapes``, this rank's part of ``workers``, and the method's own keys."""

    @abstractmethod
    def _load(self, saved: Mapping[str, Any]) -> State: ...

    @abstractmethod
    def _adopt(self, foreign: Foreign) -> State: ...

    def _install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        self.release_buffers()
        self.state, self.steps = defaultdict(dict, state), saved["step"] if saved else 0
        self._lock_step.start_again(self.topology)
        self._clipping.start_again(saved["norm_estimates"].get(self.topology.world.rank) if saved else None)

    def _settle(self, workers: int) -> None:
        """Leave nothing that depends on the number of workers."""
        self.finish()

    def _follow_workers(self) -> None:
        """One that has just loaded another's state must from here on make the same collectives as the others."""
        Engine._set_topology(self, self.topology)

    def _exchanges(self) -> int:
        """How many there have been."""
        return self.steps

    def _exchanges_next(self) -> bool:
        """Whether the coming step ends in an exchange. All ranks give the same answer."""
        return True

    def _fields_to_copy(self) -> dict[str, Any]:
        """What a copy of the optimizer needs besides ``state``. It is not connected, as groups cannot be pickled."""
        return {"steps": self.steps}

    def _take_copied(self, fields: Mapping[str, Any]) -> None:
        self.steps = fields["steps"]

    def _set_topology(self, topology: Topology) -> None:
        self.topology = topology
        self._lock_step.start_again(topology)
        if topology.workers > 1:
            clipping.follow(self, self._clipping)


class LocalStepsEngine(Engine):
    """Of a method whose workers step alone for a while. Most of its steps send nothing."""

    @abstractmethod
    def show_agreed_weights(self) -> None:
        """Have the model hold the weights that the workers last agreed on, until :meth:`restore_local`. Local."""

    @abstractmethod
    def hidden_agreed_weights(self, tensor: Tensor) -> Tensor | None:
        """This rank's shard of them, if the parameter holds others."""

    @abstractmethod
    def expect_steps(self, total: int) -> None:
        """Tell it the step at which the run will end."""
