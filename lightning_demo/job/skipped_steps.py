"""A script that skips ``optimizer.step()`` when its gradient is bad. Under DDP all ranks would; here only one does."""

from collections.abc import Iterable

from torch import Tensor

from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import tensors_of

_STEPS_TO_LEARN = 3


class SkippedSteps:
    """A step was skipped if a backward pass's gradients are thrown away before any optimizer has stepped.

    Some scripts do that before every step, as in adversarial training. After the first few steps, as many discards as
    came before every step so far are therefore not counted. Until then, each costs an exchange.
    """

    def __init__(self) -> None:
        self._unstepped: list[Engine] = []
        self._discards = self._steps = self._fewest = 0

    @property
    def awaits_step(self) -> bool:
        return bool(self._unstepped)

    def after_backward(self, engines: Iterable[Engine]) -> None:
        self._unstepped = list(engines)

    def after_step(self) -> None:
        self._fewest = min(self._fewest, self._discards) if self._steps else self._discards
        self._unstepped, self._discards, self._steps = [], 0, self._steps + 1

    def on_discard(self, params: Iterable[Tensor]) -> list[Engine]:
        """These parameters are about to lose their gradients. Returns the engines that have missed a step."""
        discarded = {param for param in params if param.grad is not None}
        engines = [each for each in self._unstepped if not discarded.isdisjoint(tensors_of(each.groups))]
        self._unstepped = [each for each in self._unstepped if each not in engines]
        usual, missed = self._fewest if self._steps >= _STEPS_TO_LEARN else 0, []
        for engine in engines:
            self._discards += 1
            missed += [engine] * (self._discards > usual)
        return missed

    def unused(self) -> list[Tensor]:
        """The parameters with a gradient that no step has used."""
        return [param for engine in self._unstepped for param in tensors_of(engine.groups) if param.grad is not None]

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps, "fewest": self._fewest}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._steps, self._fewest = state_dict["steps"], state_dict["fewest"]
