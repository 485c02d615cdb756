"""The engine: what runs a method beside an optimizer, and all that the front ends know of a method."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_demo import torch_patches
from lightning_demo.distributed.communicator import Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.sync import clipping
from lightning_demo.sync.header import LockStep
from lightning_demo.sync.mean_norm import Estimator
from lightning_demo.sync.params import Group, State, tensors_of
from lightning_demo.sync.reducers import AllGather, Reducer
from lightning_demo.sync.rule import Rule

ENCLOSED_SHARE = 1 / 32
_ATTRIBUTE = "_demo_engine"  # which the frameworks' proxies of an optimizer pass on


def engine_of(optimizer: object) -> "Engine":
    return getattr(optimizer, _ATTRIBUTE)


def has_engine(optimizer: object) -> bool:
    return hasattr(optimizer, _ATTRIBUTE)


def has_own_engine(optimizer: object) -> bool:
    """False for a new wrapper that only passes the attribute on."""
    return _ATTRIBUTE in vars(optimizer)


class Engine(ABC):
    """It owns the method's state, reads the optimizer's groups, and runs from the optimizer's step hook.

    Methods marked *collective* are called on every rank at the same point.
    """

    rule_class: ClassVar[type[Rule]]
    takes_local_steps: ClassVar[bool] = False  # so the workers' weights differ, and most steps send nothing

    def __init__(self, optimizer: Optimizer, rule: Rule, topology: Topology) -> None:
        self._optimizer = weakref.ref(optimizer)  # a cycle would keep the state after the script has dropped it
        self.rule, self.options = rule, rule.options
        self.state: State = defaultdict(dict)
        self.steps = 0
        self.traffic = Traffic()
        self.diagnostics: dict[str, float] = {}  # the latest, to be logged
        self.gathered: dict[str, Any] = {}  # all ranks' checkpoint entry, until it is saved or stale
        self.is_managed = False  # by a front end, which also handles the loss scaler
        self.add_rank_files: Callable[[Any], Any] | None = None  # to a checkpoint entry, during a load
        self.is_inside_state_dict = False  # of a wrapper, which may call the optimizer's
        self.norm_estimator = Estimator()
        self.clipped_by: Tensor | None = None  # the factor that the script's clipping has put on this step's gradient
        self._hooks: list[Any] = []
        self._is_open = False
        # What a front end keeps for each rank in a checkpoint.
        self.extras_to_save: dict[str, Any] = {}
        self.extras_loaded: dict[str, Any] | None = None
        # During a step, a front end may have some bytes travel with the exchange, and then gets the first worker's.
        self.enclose: Callable[[], Tensor] | None = None
        self.enclosed: Pending | None = None
        self._warn_once = partial(_warn_once, set())
        self.set_topology(topology)

    def attach(self, optimizer: Optimizer) -> None:
        """From now on, each step of the optimizer ends with one of this engine."""
        self.claim(optimizer)
        self._hooks.append(torch_patches.register_first_step_post_hook(optimizer, self._after_optimizer_step))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def claim(self, optimizer: object) -> None:
        """Be the engine of this object too: the optimizer, a wrapper around it, or a part of it."""
        setattr(optimizer, _ATTRIBUTE, self)

    def set_topology(self, topology: Topology) -> None:
        self.topology = topology
        self.reducer: Reducer = AllGather(topology, self.traffic)  # of compressed packets
        self._lock_step = LockStep(self.options.title, topology, self._warn_once)
        if topology.workers > 1:
            clipping.follow(self)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def groups(self) -> Sequence[Group]:
        return self.optimizer.param_groups

    @torch.compiler.disable
    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.step(*torch_patches.unscale(optimizer))

    @torch.no_grad()
    def step(self, overflowed: bool = False, scaled: bool = False) -> None:
        """``scaled``: a loss scaler is in use. ``overflowed``: it found this rank's gradients unusable."""
        self._open_step()
        self._is_open = False
        self._step(overflowed, scaled)
        self.steps, self.clipped_by = self.steps + 1, None
        self.gathered, self.extras_to_save = {}, {}
        self.traffic.add(steps=1)
        torch_patches.mark_stepped(self.optimizer)

    def _open_step(self) -> None:
        """Before the step's first collective."""
        if self._is_open:
            return
        if (watchdog := self.topology.world.watchdog) is not None:
            watchdog.begin_step()
        clipping.before_step(self)
        self._is_open = True

    def sit_out(self) -> None:
        """Join the other workers in a step without a gradient. The script may be between a forward and a backward."""
        params = tensors_of(self.groups)
        with ExitStack() as stack:
            stack.enter_context(torch_patches.unseen_by_autograd(params))
            for param in params:
                stack.callback(setattr, param, "grad", param.grad)
                param.grad = None
            self.step()

    @contextmanager
    def under_scaler(self, scaler: "torch.amp.GradScaler | None") -> Iterator[None]:
        """Wrap a framework's ``scaler.step(optimizer); scaler.update()``.

        A scaler skips the step on the rank that overflowed, and the others would wait for its packet. That rank now
        joins the step without a gradient. All scalers may then back off together, as under DDP.
        """
        steps, scale = self.steps, scaler.get_scale() if scaler is not None and scaler.is_enabled() else None
        yield
        if scale is not None and self.steps == steps:
            self.step(overflowed=True, scaled=True)
        if scale is not None and self.overflowed_elsewhere:
            torch_patches.back_off(scaler, scale)

    @abstractmethod
    def _step(self, overflowed: bool, scaled: bool) -> None: ...

    @abstractmethod
    def connect(self, broadcast: bool = True) -> None:
        """Check that the ranks have the same parameters and settings, and copy rank 0's weights. Collective."""

    @abstractmethod
    def expected_bytes(self) -> tuple[float, float]:
        """What a worker will send in an average step, and what it would under DDP."""

    @property
    def exchanges(self) -> int:
        """How many there have been."""
        return self.steps

    @property
    def exchanges_next(self) -> bool:
        """Whether the coming step ends in an exchange. All ranks give the same answer."""
        return True

    @property
    def receives_late(self) -> bool:
        """Whether ``enclosed`` should only be called after the next step."""
        return False

    @abstractmethod
    def room_to_enclose(self) -> int:
        """The bytes that each rank can enclose for an exchange to grow by ``ENCLOSED_SHARE``."""

    def expect_steps(self, total: int) -> None:
        """Tell it the step at which the run will end."""

    @property
    def overflowed_elsewhere(self) -> bool:
        """Whether this rank's loss scaler should back off after the last step, whatever it saw itself."""
        return False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step moved no weight anywhere. Schedulers follow this, so all ranks must agree."""
        return False

    @property
    def takes_two_hops(self) -> bool:
        return False

    def start_up_note(self) -> str:
        """What the start-up line says beside the settings and the bytes."""
        return ""

    @property
    def weights_may_differ(self) -> bool:
        """Between workers, while they train."""
        return self.takes_local_steps

    @property
    def is_synchronized(self) -> bool:
        """Whether all workers hold the same weights. The ranks give the same answer after the same calls."""
        return True

    def swap_in_average(self) -> None:
        """Have all workers hold the same weights, with every step so far in them. Collective."""

    def restore_local(self) -> None:
        """Put in the weights at which this worker takes its next gradient. Local."""

    def show_agreed_weights(self) -> None:
        """Have the model hold the weights that the workers last agreed on, until :meth:`restore_local`. Local."""

    def hidden_agreed_weights(self, tensor: Tensor) -> Tensor | None:
        """This rank's shard of them, if the parameter holds others."""
        return None

    def finish(self) -> None:
        """Complete what is still under way when training ends. Collective, but starts nothing on the slow link."""

    def release_buffers(self) -> None:
        """Leave ``state`` as the only owner of its tensors, before they are moved or replaced."""

    def fields_to_copy(self) -> dict[str, Any]:
        """The attributes that a copy needs besides ``state``. It is not connected, as groups cannot be pickled."""
        return {"steps": self.steps}

    @abstractmethod
    def save(self) -> dict[str, Any]:
        """``shapes``, this rank's part of ``workers``, and the method's own keys of a checkpoint entry. Local."""

    def state_for_torch(self) -> dict[int, Any]:
        """What the script's optimizer could resume from under DDP, by the parameter's index. Local."""
        return {}

    @property
    def goes_on_from_own_step(self) -> bool:
        """Whether it can load an entry that was saved while the script's optimizer took its own steps."""
        return False

    @abstractmethod
    def load(self, saved: Mapping[str, Any]) -> State:
        """This rank's ``state``. Local, and changes nothing, so that a refusal leaves the engine whole."""

    @abstractmethod
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> State:
        """This rank's ``state``, from what is of use in a torch optimizer's. Local, and changes nothing."""

    def install(self, state: State, saved: Mapping[str, Any] | None) -> None:
        """Carry on from the result of :meth:`load`, or of :meth:`adopt` with ``saved=None``."""
        self.release_buffers()
        self.state, self.steps, self.gathered = defaultdict(dict, state), saved["step"] if saved else 0, {}
        self._lock_step.dropped_in_a_row = {}
        world = self.topology.world
        self.extras_loaded = saved["ranks"].get(world.rank) if saved and saved.get("num_ranks") == world.size else None
        estimates = saved.get("norm_estimates", {}) if saved else {}
        self.norm_estimator = Estimator(estimates[world.rank]) if world.rank in estimates else Estimator()
        is_same_size = saved is not None and saved["num_workers"] == self.topology.workers
        self.reducer.load_state_dict(saved.get("reducer", {}) if saved and is_same_size else {})

    def _describe(self, params: Mapping[str, str]) -> dict[str, Any]:
        """What must be the same on every rank."""
        of_optimizer = {"the optimizer family": self.rule.family, "the number of parameter groups": len(self.groups)}
        return {**self.options.describe(), **self.rule.settings(), **of_optimizer, **params}


def _warn_once(warned: set[str], topic: str, message: str) -> None:
    if topic not in warned:
        warned.add(topic)
        warnings.warn(message, stacklevel=2)
