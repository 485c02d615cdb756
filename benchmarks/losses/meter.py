"""What a method reports about a run: the bytes that it saved, and its diagnostics."""

import statistics
from collections import Counter
from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_demo.sync.engine import engine_of
from losses.runs import Scores


class Meter:
    """Reads the engines of one worker's optimizers after each step. Build it once they have been taken over."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._traffic: Counter[str] = Counter()
        self._diagnostics: list[dict[str, float]] = []
        for optimizer in optimizers:
            optimizer.register_step_post_hook(lambda optimizer, *_: self._read(optimizer))

    def scores(self) -> Scores:
        """``saving`` is DDP's bytes over the method's, and ``payload`` is the bytes of bf16 gradients over its packets.

        With the ``diagnostics`` option, each diagnostic's median over the run follows.
        """
        for optimizer in self._optimizers:
            self._read(optimizer)  # the averaging that ends the run
        traffic, names = self._traffic, self._diagnostics[0] if self._diagnostics else ()
        return {
            "saving": traffic["ddp_bytes"] / traffic["sent_bytes"],
            "payload": traffic["bf16_bytes"] / traffic["packet_bytes"],
            **{name: statistics.median(each[name] for each in self._diagnostics) for name in names},
        }

    def _read(self, optimizer: Optimizer) -> None:
        engine = engine_of(optimizer)
        self._traffic.update(engine.traffic.take())
        if engine.diagnostics:
            self._diagnostics.append(dict(engine.diagnostics))
