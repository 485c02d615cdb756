"""Averaging the workers' gradients, as DDP does. The default falls back on it when their data differ."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.ops import batches
from lightning_demo.ops.shards import local
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Param
from lightning_demo.sync.wires import Segment, fill_buckets
from lightning_demo.torch_patches import foreach


def share_gradients(
    engine: Engine, rule: MTDAORule, params: Sequence[Param], is_finite: bool, loss_scale: Tensor | None
) -> None:
    """Replace each gradient by the workers' mean. A worker whose own is not finite adds zero, and keeps its own.

    ``loss_scale`` is the factor that this rank's gradients still carry. Collective.
    """
    dense = {param: param.dense_gradient() if is_finite else None for param in params}

    def gradients(segments: Sequence[Segment]) -> list[Tensor]:
        return [segment.of(cast(Tensor, dense[segment.param])) for segment in segments]

    def terms(segments: Sequence[Segment]) -> Sequence[Tensor | None]:
        if not is_finite:
            return [None] * len(segments)
        return gradients(segments) if loss_scale is None else foreach.div(gradients(segments), loss_scale.reshape(()))

    for param in params:
        if is_finite and dense[param] is None:
            param.tensor.grad = torch.zeros_like(param.tensor)
            dense[param] = local(param.tensor.grad)
    for wire, segments in fill_buckets((("gradient", param) for param in params), rule.wire):
        for sums in wire.start(engine, segments, terms).sums():
            if is_finite:
                means = gradients([each.segment for each in sums])
                batches.copy_(means, [each.total for each in sums])
                foreach.mul_(means, (1 if loss_scale is None else loss_scale.reshape(())) / sums[0].workers)
    for param, gradient in dense.items():
        own = param.tensor.grad
        if gradient is not None and own is not None and own.is_sparse:
            param.tensor.grad = gradient.to_sparse(own.sparse_dim())  # SparseAdam takes no other
