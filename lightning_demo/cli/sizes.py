"""The room that a job takes on a GPU and on disk, for a script that uses AdamW."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_demo.cli.forecast import Cluster
from lightning_demo.compression.inputs import moment_dtype
from lightning_demo.sync.two_hops import takes_two_hops

USABLE_SHARE = 0.8  # of a GPU's memory. The rest is for activations and temporary tensors


class Checkpoint(NamedTuple):
    total_bytes: float  # on a disk that all nodes share
    node_bytes: float  # the most that one node writes


class Sizes:
    """``is_sharded`` is within a worker. FSDP shards among all ranks, and DDP not at all."""

    def __init__(self, params: Sequence[Tensor], cluster: Cluster) -> None:
        self._cluster, self._weights = cluster, sum(param.nbytes for param in params)
        self._fp32 = 4 * sum(param.numel() for param in params)
        self._moments = sum(2 * param.numel() * moment_dtype(param.dtype).itemsize for param in params)

    def on_each_gpu(self, method: str, overlap: bool, is_sharded: bool) -> float:
        """The weights, the gradients and the optimizer's state."""
        cluster = self._cluster
        shards = cluster.nodes * cluster.ranks if method == "fsdp" else cluster.worker_ranks if is_sharded else 1
        if method == "demo":  # a worker's ranks divide the error feedback among them in any case
            return (2 * self._weights + self._moments) / shards + self._fp32 / cluster.worker_ranks
        state = (3 if overlap else 1) * self._mtdao_state if method == "mtdao" else 2 * self._weights
        return (2 * self._weights + state) / shards

    def checkpoint(self, method: str, is_sharded: bool) -> Checkpoint:
        cluster = self._cluster
        nodes, copies = cluster.nodes // cluster.workers, 1 if is_sharded else cluster.worker_ranks
        if method == "demo":
            owners_errors = self._fp32 / cluster.workers * takes_two_hops("auto", cluster.workers)
            rank_files = copies * self._moments + self._fp32 + owners_errors
            main = self._weights if is_sharded else self._weights + self._moments + owners_errors / cluster.worker_ranks
        elif method == "mtdao":
            rank_files, main = copies * self._mtdao_state, self._weights
        else:
            rank_files, main = 0, 3 * self._weights
        writers = cluster.nodes if method == "fsdp" else nodes if is_sharded else 1
        return Checkpoint(main + cluster.workers * rank_files, main / writers + rank_files / nodes)

    @property
    def _mtdao_state(self) -> int:
        """The last agreed weights, and two moments."""
        return self._weights + 2 * self._fp32
