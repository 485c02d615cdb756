"""What a step's headers mean for the ranks' loss scalers and schedulers."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_demo.optim.demo.header import Header


@dataclass(frozen=True)
class Overflow:
    backing_off: frozenset[int] = frozenset()  # the ranks whose scalers should, whatever they saw themselves
    everywhere: bool = False  # every rank's scaler rejected its gradients

    def after(self, headers: Sequence[Header], late: bool) -> "Overflow":
        """``late``: the scalers hear of this one step after the ranks that overflowed have backed off."""
        ranks = frozenset(range(len(headers)))
        overflowed = frozenset(rank for rank in ranks if headers[rank].scaled and not headers[rank].finite)
        if late:
            # A rank that was catching up anyway has backed off once for both reasons.
            ahead = overflowed - self.backing_off
            backing_off = ranks - ahead if ahead else frozenset()
        else:
            backing_off = frozenset() if all(header.finite for header in headers) else ranks
        return Overflow(backing_off, overflowed == ranks)
