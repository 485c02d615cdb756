"""The engine: one rank's side of a method, and all that the rest of the package knows of it."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.sync import clipping
from lightning_demo.sync.header import LockStep
from lightning_demo.sync.own import OwnOptimizer
from lightning_demo.sync.params import ENGINE_ATTRIBUTE, Group, State
from lightning_demo.sync.reducers import AllGather, Reducer
from lightning_demo.sync.rule import Rule

ENCLOSED_SHARE = 1 / 32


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


@dataclass
class Enclosure:
    """Bytes that travel with a step's exchange, if it has one, and so cost no round trip of their own."""

    read: Callable[[], Tensor]
    received: Pending | None = None  # the first worker's
    is_late: bool = False  # so ``received`` should only be called after the next step


class Engine(ABC):
    """It owns the method's state and reads the optimizer's groups. A ``Driver`` calls :meth:`step`.

    A new method implements the abstract methods. The defaults of the others suit one whose workers exchange something
    in every step, and always hold the same weights. What is *collective* is called on every rank at the same point.
    """

    rule_class: ClassVar[type[Rule]]

    def __init__(self, optimizer: Optimizer, rule: Rule, topology: Topology) -> None:
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep the state after the script has dropped it
        self.rule, self.options = rule, rule.options
        self.state: State = defaultdict(dict)
        self.steps = 0
        self.is_managed = False  # by a front end, which says when a training pass begins and handles the loss scaler
        self.own: OwnOptimizer | None = None  # if the script's optimizer takes its own steps
        self.clipping = clipping.ClipState()
        self.traffic = Traffic()
        self.diagnostics: dict[str, float] = {}  # the latest, to be logged
        self._enclosure: Enclosure | None = None
        self._warn_once = partial(_warn_once, set())
        self.set_topology(topology)

    @abstractmethod
    def connect(self, broadcast: bool = True) -> None:
        """Check that the ranks have the same parameters and settings, and copy rank 0's weights. Collective."""

    @abstractmethod
    def step(self, overflowed: bool, scaled: bool) -> None:
        """``scaled``: a loss scaler is in use. ``overflowed``: this rank's gradients are unusable. Collective."""

    @abstractmethod
    def expected_bytes(self) -> tuple[float, float]:
        """What a worker will send in an average step, and what it would under DDP."""

    @abstractmethod
    def room_to_enclose(self) -> int:
        """The bytes that each rank can enclose for an exchange to grow by ``ENCLOSED_SHARE``."""

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """``shapes``, this rank's part of ``workers``, and the method's own keys of a checkpoint entry. Local."""

    @abstractmethod
    def load(self, saved: Mapping[str, Any]) -> State:
        """This rank's ``state``. Local, and changes nothing, so that a refusal leaves the engine whole."""

    @abstractmethod
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> State:
        """This rank's ``state``, from what is of use in a torch optimizer's. Local, and changes nothing."""

    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        """Carry on from the result of :meth:`load`, or of :meth:`adopt` with ``saved=None``."""
        self.release_buffers()
        self.state, self.steps = defaultdict(dict, state), saved["step"] if saved else 0
        self._lock_step.dropped_in_a_row = {}
        self.clipping = clipping.ClipState(saved["norm_estimates"].get(self.topology.world.rank) if saved else None)
        is_same_size = saved is not None and saved["num_workers"] == self.topology.workers
        self.reducer.load_state_dict(saved.get("reducer", {}) if saved and is_same_size else {})

    def finish(self) -> None:
        """Complete what is still under way when training ends. Collective, but starts nothing on the slow link."""

    def release_buffers(self) -> None:
        """Leave ``state`` as the only owner of its tensors, before they are moved or replaced."""

    def fields_to_copy(self) -> dict[str, Any]:
        """The attributes that a copy needs besides ``state``. It is not connected, as groups cannot be pickled."""
        return {"steps": self.steps}

    def start_up_note(self) -> str:
        """What the start-up line says beside the settings and the bytes."""
        return ""

    @property
    def exchanges(self) -> int:
        """How many there have been."""
        return self.steps

    @property
    def exchanges_next(self) -> bool:
        """Whether the coming step ends in an exchange. All ranks give the same answer."""
        return True

    @property
    def overflowed_elsewhere(self) -> bool:
        """Whether this rank's loss scaler should back off after the last step, whatever it saw itself."""
        return False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step moved no weight anywhere. Schedulers follow this, so all ranks must agree."""
        return self.own is not None and self.own.skipped_as_only_worker

    @property
    def weights_may_differ(self) -> bool:
        """Between workers, while they train. Only then do the next three have anything to do."""
        return False

    @property
    def is_synchronized(self) -> bool:
        """Whether all workers hold the same weights. The ranks give the same answer after the same calls."""
        return True

    def swap_in_average(self) -> None:
        """Have all workers hold the same weights, with every step so far in them. Collective."""

    def restore_local(self) -> None:
        """Put in the weights at which this worker takes its next gradient. Local."""

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def groups(self) -> Sequence[Group]:
        return self.optimizer.param_groups

    def set_topology(self, topology: Topology) -> None:
        self.topology = topology
        self.reducer: Reducer = AllGather(topology, self.traffic)  # of compressed packets
        self._lock_step = LockStep(self.options.title, topology, self._warn_once)
        if topology.workers > 1:
            clipping.follow(self)

    @contextmanager
    def enclosing(self, enclosure: Enclosure | None) -> Iterator[None]:
        """Wrap a step."""
        self._enclosure = enclosure
        try:
            yield
        finally:
            self._enclosure = None

    def _describe(self, params: Mapping[str, str]) -> dict[str, Any]:
        """What must be the same on every rank."""
        of_optimizer = {"the optimizer family": self.rule.family, "the number of parameter groups": len(self.groups)}
        return {**self.options.describe(), **self.rule.settings(), **of_optimizer, **params}


class LocalStepsEngine(Engine):
    """Of a method whose workers step alone for a while. Most of its steps send nothing."""

    @property
    def weights_may_differ(self) -> bool:
        return True

    @abstractmethod
    def show_agreed_weights(self) -> None:
        """Have the model hold the weights that the workers last agreed on, until :meth:`restore_local`. Local."""

    @abstractmethod
    def hidden_agreed_weights(self, tensor: Tensor) -> Tensor | None:
        """This rank's shard of them, if the parameter holds others."""

    @abstractmethod
    def expect_steps(self, total: int) -> None:
        """Tell it the step at which the run will end."""


def _warn_once(warned: set[str], topic: str, message: str) -> None:
    if topic not in warned:
        warned.add(topic)
        warnings.warn(message, stacklevel=2)
