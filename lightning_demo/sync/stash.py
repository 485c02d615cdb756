"""A worker's own weights, kept on the CPU while the model holds the workers' average."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Param
from lightning_demo.sync.wires import DenseWire, fill_buckets


class Stashed(NamedTuple):
    own: Tensor
    stand_ins: frozenset[int]  # checksums. A parameter with any other has been overwritten on purpose

    def is_replaced_by(self, weights: Tensor) -> bool:
        return int(checksum(weights)) in self.stand_ins


Stash = dict[int, Stashed]  # by parameter


def swap_in_average(params: Sequence[Param], engine: Engine) -> Stash:
    """Collective. The weights themselves are summed, in full precision, so the result depends on no other state."""
    own = {param: param.weights.to("cpu", copy=True) for param in params}
    average_(params, engine)
    return {param.index: Stashed(own[param], frozenset([int(checksum(param.weights))])) for param in params}


def average_(params: Sequence[Param], engine: Engine) -> None:
    for wire, segments in fill_buckets((("", each) for each in params), lambda _, each: DenseWire(each.working_dtype)):
        for segment, total, _, workers in wire.start(engine, segments, (each.weights for each in segments)).sums():
            segment.weights.copy_(total.div_(workers))


@torch.no_grad()
def restore_local(stash: Stash, params: Sequence[Param]) -> None:
    for param in params:
        if (stashed := stash.get(param.index)) and stashed.is_replaced_by(param.weights):
            param.weights.copy_(stashed.own)
