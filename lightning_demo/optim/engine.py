"""What the front ends need of a method, and the part of it that both methods share."""

import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_demo import __version__
from lightning_demo.differences import describe_differences
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.options import Options

Groups = Sequence[Mapping[str, Any]]
OptimizerState = MutableMapping[Tensor, Any]
# Whose parameter groups we read. "other" is our own optimizer, or one for which the user chose the rule.
Family = Literal["adam", "sgd", "sign", "muon", "other"]

# Steps in a row that a worker may sit out. A loss scaler halves its scale each time, and may start far too high.
_MOST_DROPPED, _MOST_DROPPED_WHEN_SCALED = 10, 100


@dataclass(frozen=True)
class Source:
    """The optimizer that is taken over."""

    name: str
    family: Family | None  # None if we do not know it, or if it has a step of its own
    coupled_decay: bool = False  # weight decay is an L2 term in the gradient, as in torch.optim.Adam


class Engine(ABC):
    """All that an optimizer changes as it runs.

    It is an object of its own because the frameworks wrap optimizers in proxies, which keep any attribute that
    is set through them. The optimizer owns ``groups`` and ``state``, and passes them in. Methods marked
    *collective* are called on every rank at the same point.
    """

    def __init__(self, options: Options, topology: Topology, steps: int = 0) -> None:
        self.options, self.topology, self.steps = options, topology, steps
        self.traffic = Traffic()
        self.diagnostics: dict[str, float] = {}  # the latest, if the option of that name is set
        self.gathered: dict[str, Any] = {}  # all ranks' checkpoint entry, until it is saved or stale
        self.is_managed = False  # by a front end, which also handles the loss scaler
        self.has_rank_files = False  # during a save in which the other ranks write their state beside ours
        # What a front end keeps for each rank in a checkpoint.
        self.extras_to_save: dict[str, Any] = {}
        self.extras_loaded: dict[str, Any] | None = None
        self._dropped_in_a_row: dict[int, int] = {}
        self._warned: set[str] = set()

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Every option, with what was left open filled in."""

    @abstractmethod
    def connect(self, groups: Groups, state: OptimizerState, broadcast: bool = True) -> None:
        """Check that the ranks have the same parameters and settings, and copy rank 0's weights. Collective."""

    @abstractmethod
    def expected_bytes(self) -> tuple[float, float]:
        """What a worker will send in an average step, and what it would under DDP."""

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, groups: Groups, state: OptimizerState, overflowed: bool = False, scaled: bool = False) -> None:
        """``scaled``: a loss scaler is in use. ``overflowed``: it found this rank's gradients unusable."""
        if (watchdog := self.topology.world.watchdog) is not None:
            watchdog.begin_step()
        self._step(groups, state, overflowed, scaled)
        self.steps += 1
        self.gathered, self.extras_to_save = {}, {}
        self.traffic.add(steps=1)

    @abstractmethod
    def _step(self, groups: Groups, state: OptimizerState, overflowed: bool, scaled: bool) -> None: ...

    @property
    def overflowed_elsewhere(self) -> bool:
        """Whether this rank's loss scaler should back off after the last step, whatever it saw itself."""
        return False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step moved no weight anywhere. Schedulers follow this, so all ranks must agree."""
        return False

    @property
    def is_synchronized(self) -> bool:
        """Whether all workers hold the same weights. The ranks give the same answer after the same calls."""
        return True

    def swap_in_average(self, groups: Groups, state: OptimizerState) -> None:  # noqa: B027
        """Put the workers' mean weights in place until :meth:`resume`, leaving the trajectory alone. Collective."""

    def restore_local(self, groups: Groups, state: OptimizerState) -> None:  # noqa: B027
        """Put this worker's own weights back, after :meth:`agree` or a load. Local, and free when they are."""

    def finish(self, groups: Groups, state: OptimizerState) -> None:  # noqa: B027
        """Complete what is still under way when training ends. Collective, but starts nothing on the slow link."""

    def release_buffers(self) -> None:  # noqa: B027
        """Leave ``optimizer.state`` as the only owner of the state, before it is moved or replaced."""

    @abstractmethod
    def save(self, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
        """``shapes``, this rank's part of ``workers``, and the method's own keys of a checkpoint entry. Local."""

    @abstractmethod
    def load(self, saved: Mapping[str, Any], params: Sequence[Tensor]) -> dict[Tensor, Any]:
        """This rank's ``optimizer.state``. Local, and changes nothing: a refusal leaves the optimizer whole."""

    @abstractmethod
    def adopt(self, foreign: Mapping[Tensor, Mapping[str, Any]]) -> dict[Tensor, Any]:
        """This rank's ``optimizer.state``, from what is of use in a torch optimizer's. Local, and changes nothing."""

    def loaded(self, saved: Mapping[str, Any] | None, groups: Groups, state: OptimizerState) -> None:
        """Called once the result of :meth:`load`, or of :meth:`adopt` with ``saved=None``, is in ``state``."""
        self.steps, self.gathered, self._dropped_in_a_row = saved["step"] if saved else 0, {}, {}
        ranks = self.topology.world
        self.extras_loaded = saved["ranks"].get(ranks.rank) if saved and saved.get("num_ranks") == ranks.size else None

    def _describe(self, details: Mapping[str, Any]) -> dict[str, Any]:
        return {"the lightning-demo version": __version__, "method": self.options.method, **self.settings(), **details}

    def _raise_if_different(self, description: Mapping[str, Any]) -> None:
        if differences := describe_differences(self.topology.world.all_gather_object(description)):
            raise RuntimeError(
                f"{self.options.title}'s ranks disagree: {differences}. Every rank needs the same version and options,"
                " and must add, freeze and unfreeze the same parameters at the same step."
            )

    def _note_dropped(self, workers: Sequence[int], step: int, scaled: bool) -> None:
        """Call it for every step, with the workers that are known to have had a gradient that was not finite."""
        self._dropped_in_a_row = {worker: self._dropped_in_a_row.get(worker, 0) + 1 for worker in workers}
        for worker, count in self._dropped_in_a_row.items():
            name = self.topology.name(worker)
            if count >= (_MOST_DROPPED_WHEN_SCALED if scaled else _MOST_DROPPED):
                raise FloatingPointError(
                    f"The gradient on {name} has not been finite for {count} steps in a row, up to step {step}. None"
                    " of them reached the weights or the momentum. Check the data there, or lower the learning rate."
                )
            if count == 1 and not scaled:
                warnings.warn(f"The gradient on {name} is not finite at step {step}, and is left out.", stacklevel=2)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


def fingerprint(description: Mapping[str, Any]) -> int:
    return zlib.crc32(repr(description).encode())
