"""The options of a job as a whole, which the strategies, the plugins and the YAML block take beside the method's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from pathlib import Path
from typing import Any, TypedDict

from lightning_demo.options import DeMoOptions, MTDAOOptions, Options

# Set by `accelerate launch` for its workers, when the config file has a `demo_config` block.
LAUNCH_VARIABLE = "LIGHTNING_DEMO_LAUNCH"
# Set by the user, under any launcher.
SWITCH_VARIABLE = "LIGHTNING_DEMO"

METHODS: dict[str, type[Options]] = {"demo": DeMoOptions, "mtdao": MTDAOOptions}


class JobKeywords(TypedDict, total=False):
    """The options as keyword arguments. ``None`` stands for the default; see :class:`JobOptions`."""

    ranks_per_worker: int | None
    timeout: float | timedelta | None
    rank_files: bool | None
    allow_missing_ranks: bool | None
    shard: bool | str | Sequence[str] | None
    local_metrics: bool | None
    price: float | None
    report: str | Path | None
    min_workers: int | None
    drop_after: float | None
    weigh_by_samples: bool | None


@dataclass(frozen=True)
class JobOptions(Options):
    """Validated options.

    Attributes:
        ranks_per_worker: How many consecutive ranks average their gradients densely and act as one worker. By
            default that is a node's ranks if there are several nodes, and 1 on a single node. 1 turns it off.
        timeout: The seconds that a rank may wait for another.
        rank_files: Lightning's checkpoints keep each rank's optimizer state in a file of its own, as Accelerate's
            always do. By default they do unless the workers' states are small.
        allow_missing_ranks: Resume even if a rank file is missing, damaged or from another save.
        shard: Shard the model among a worker's ranks with FSDP2. Class names say which modules are gathered one at a
            time; ``True`` takes the entries of each ``ModuleList`` and ``Sequential``.
        local_metrics: Under Accelerate, keep the gathers of metrics in a training step within the worker.
        price: Of a node for an hour. The closing table then has the money that was saved.
        report: A path at which to write the closing report, with the endings ``.json`` and ``.html``.
        min_workers: Go on when workers are lost, as long as this many are left, and let them join again.
        drop_after: Under ``min_workers``, the seconds of silence after which a worker counts as lost.
        weigh_by_samples: Under ``min_workers``, a rank with larger batches counts for more.
    """

    title = "job"

    ranks_per_worker: int | None = None
    timeout: float = 1800.0
    rank_files: bool | None = None
    allow_missing_ranks: bool = False
    shard: bool | tuple[str, ...] = False
    local_metrics: bool = False
    price: float | None = None
    report: str | None = None
    min_workers: int | None = None
    drop_after: float = 30.0
    weigh_by_samples: bool = True

    def __post_init__(self) -> None:
        if self.ranks_per_worker is not None:
            self._check_number("ranks_per_worker", int, 1, inf)
        if isinstance(self.timeout, timedelta):
            object.__setattr__(self, "timeout", self.timeout.total_seconds())
        self._check_number("timeout", float, 4, 10**7, " (seconds)")
        if self.rank_files is not None:
            self._check_flag("rank_files")
        self._check_flag("allow_missing_ranks")
        self._check_flag("local_metrics")
        if self.price is not None:
            self._check_number("price", float, 0, 10**9, " (for a node and an hour)")
        if self.report is not None:
            if not (isinstance(self.report, str | Path) and Path(self.report).name) or "://" in str(self.report):
                raise ValueError(f"report must be the path of a local file, such as 'out/report', got {self.report!r}.")
            object.__setattr__(self, "report", str(self.report))
        if not isinstance(self.shard, bool):
            object.__setattr__(self, "shard", _class_names(self.shard))
        if self.min_workers is not None:
            self._check_number("min_workers", int, 1, inf)
        self._check_number("drop_after", float, 1, 10**7, " (seconds)")
        self._check_flag("weigh_by_samples")

    def check_workers(self, workers: int) -> None:
        if workers < (self.min_workers or 1):
            raise ValueError(
                f"min_workers is {self.min_workers}, but the job has only {workers} worker(s). A worker is a node, or a"
                " rank if there is one node. Lower min_workers, or start more nodes."
            )


def _class_names(value: Any) -> tuple[str, ...]:
    """
    >>> _class_names("Block, Head"), _class_names([dict, "Head"])
    (('Block', 'Head'), ('dict', 'Head'))
    """
    items = value.split(",") if isinstance(value, str) else value if isinstance(value, Sequence) else [value]
    names = tuple(item.__name__ if isinstance(item, type) else str(item).strip() for item in items)
    if not names or not all(name.isidentifier() for name in names):
        raise ValueError(f"shard must be true, false or the class names of the model's blocks, got {value!r}.")
    return names


def split_options(
    method: type[Options], keywords: Mapping[str, Any], also_valid: Iterable[str] = ()
) -> tuple[Options, JobOptions]:
    """The method's options and the job's, from one set of keywords."""
    names = JobOptions.names()
    own = {name: value for name, value in keywords.items() if name not in names}
    job = {name: value for name, value in keywords.items() if name in names}
    return method.from_keywords(own, also_valid=(*names, *also_valid)), JobOptions.from_keywords(job)
