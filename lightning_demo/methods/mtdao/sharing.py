"""Averaging the workers' gradients, as DDP does. The default falls back on it when their data differ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.ops.shards import local
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import Param
from lightning_demo.sync.wires import Segment, fill_buckets


def share_gradients(
    engine: Engine, rule: MTDAORule, params: Sequence[Param], is_finite: bool, loss_scale: Tensor | None
) -> None:
    """Replace each gradient by the workers' mean. A worker whose own is not finite adds zero, and keeps its own.

    ``loss_scale`` is the factor that this rank's gradients still carry. Collective.
    """
    dense = {param: param.dense_gradient() if is_finite else None for param in params}

    def term(segment: Segment) -> Tensor:
        gradient = dense[segment.param]
        if gradient is None:
            return segment.weights.new_zeros(()).expand_as(segment.weights)
        return segment.of(gradient) if loss_scale is None else segment.of(gradient) / loss_scale

    for param in params:
        if is_finite and dense[param] is None:
            param.tensor.grad = torch.zeros_like(param.tensor)
            dense[param] = local(param.tensor.grad)
    for wire, segments in fill_buckets((("gradient", param) for param in params), rule.wire):
        for segment, total, _, workers in wire.start(engine, segments, map(term, segments)).sums():
            gradient = dense[segment.param]
            if gradient is not None:
                segment.of(gradient).copy_(total).mul_((1 if loss_scale is None else loss_scale) / workers)
    for param, gradient in dense.items():
        own = param.tensor.grad
        if gradient is not None and own is not None and own.is_sparse:
            param.tensor.grad = gradient.to_sparse(own.sparse_dim())  # SparseAdam takes no other
