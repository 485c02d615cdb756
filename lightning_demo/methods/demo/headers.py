"""The headers that came with a step's packets, and what they mean for the statistics, scalers and schedulers."""

from torch import Tensor

from lightning_demo.methods.demo.statistics import Statistics
from lightning_demo.ops.transfers import HostCopy
from lightning_demo.sync.header import Header, HeaderFormat


class ReceivedHeaders:
    """They are read only when something depends on them, so that the host can run ahead of a GPU.

    ``late``: under overlap, the scalers hear of an overflow one step after the ranks that had it have backed off.
    """

    def __init__(self, late: bool, skipped: bool = False, statistics: Statistics | None = None) -> None:
        self._late, self._skipped, self._statistics = late, skipped, statistics or Statistics()
        self._backing_off: frozenset[int] = frozenset()
        self._unread: tuple[HostCopy, HeaderFormat, int, int, bool] | None = None
        self._unchecked: tuple[int, list[Header]] | None = None

    def add(self, headers: Tensor, layout: HeaderFormat, workers: int, step: int, scaled: bool) -> None:
        self._unread = HostCopy(headers), layout, workers, step, scaled

    def take(self) -> tuple[int, list[Header]] | None:
        """The latest step with its headers, once."""
        self._read()
        unchecked, self._unchecked = self._unchecked, None
        return unchecked

    def statistics(self) -> Statistics:
        """Up to the latest step."""
        self._read()
        return self._statistics

    def should_back_off(self, rank: int) -> bool:
        self._read()
        return rank in self._backing_off

    def all_overflowed(self) -> bool:
        if self._unread is not None and not self._unread[-1]:
            return False  # this rank has no scaler, which is known without waiting for the device
        self._read()
        return self._skipped

    def _read(self) -> None:
        if self._unread is None:
            return
        (on_host, layout, workers, step, _), self._unread = self._unread, None
        headers = layout.read(on_host.wait())
        # Of each worker's first rank only: a checkpoint of packets in flight is made without the others' headers.
        samples = on_host.wait()[:: len(headers) // workers, layout.spare]
        self._statistics = self._statistics.after(samples, step)
        ranks = frozenset(range(len(headers)))
        overflowed = frozenset(rank for rank in ranks if headers[rank].scaled and not headers[rank].finite)
        if self._late:
            # A rank that was catching up anyway has backed off once for both reasons.
            ahead = overflowed - self._backing_off
            self._backing_off = ranks - ahead if ahead else frozenset()
        else:
            self._backing_off = frozenset() if all(header.finite for header in headers) else ranks
        self._unchecked, self._skipped = (step, headers), overflowed == ranks
