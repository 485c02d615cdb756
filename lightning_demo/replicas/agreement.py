"""Whether the ranks hold the same weights, and making sure that they do."""

import warnings
from collections.abc import Sequence

import torch

from lightning_demo.distributed.topology import Topology
from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Param, ParamSet


def weights_differ(engines: Sequence[Engine], topology: Topology) -> bool:
    """Collective."""
    if topology.world.size == 1:
        return False
    sums = ([checksum(param.weights).cpu() for param in _params(engines, is_sharded)] for is_sharded in (False, True))
    totals = topology.world.all_gather_object([hash(tuple(map(int, each))) for each in sums])
    whole, shards = zip(*totals, strict=True)
    return len(set(whole)) > 1 or shards != shards[: topology.intra_node.size] * topology.workers


def copy_rank_0s_weights(engines: Sequence[Engine], topology: Topology) -> None:
    """Collective."""
    warnings.warn(
        "The script has written different values to the weights on different ranks, so all ranks now take rank 0's."
        " Under DDP every rank has the same gradient, and here it has not: anything that the script works out from"
        " its gradients, such as what to prune, can differ between ranks.",
        stacklevel=2,
    )
    with torch.inference_mode(False):
        for is_sharded in (False, True):
            topology.replicas_of(is_sharded).broadcast_changed(each.weights for each in _params(engines, is_sharded))


def _params(engines: Sequence[Engine], is_sharded: bool) -> list[Param]:
    params = (param for engine in engines for param in ParamSet(engine.groups).all if param.is_sharded == is_sharded)
    return [param for param in params if (param.tensor.requires_grad or param.is_plain) and param.weights.numel()]
