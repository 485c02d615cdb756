"""The extra averagings that follow a write to the weights by the script."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_demo.methods.mtdao.pace import WARMUP


@dataclass
class Writes:
    """The same on every rank. Its fields go into checkpoints.

    A write replaces the steps that a parameter has taken since its last averaging. A script that has written may well
    write again, so the period of those parameters starts again from 1. One that writes after every step loses none.
    """

    indices: list[int] = field(default_factory=list)
    noticed_at: int = 0
    due_at: int = 0

    def are_due(self, step: int) -> bool:
        return bool(self.indices) and step >= self.due_at

    def update(self, step: int, written: Iterable[int], longest_period: int) -> None:
        """At an averaging, whose headers said what was ``written`` since the one before."""
        new = set(written)
        if new:
            self.indices, self.noticed_at = sorted(new.union(self.indices)), step
        period = max((step - self.noticed_at) // WARMUP, 1)
        if new or step >= self.due_at:
            self.due_at = step + period
        if period > longest_period:
            self.indices = []
