"""Working on the parameters in Triton kernels where they serve, and otherwise in torch."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_demo.methods.demo.parameter_ops import ParameterOps
from lightning_demo.ops import triton_support
from lightning_demo.torch_patches import is_addressable


def choose_ops(weights: Sequence[Tensor], fused: bool) -> ParameterOps:
    """Each process decides alone, as none of these operations need give the same bits on every rank."""
    dtypes, devices = frozenset(each.dtype for each in weights), {each.device for each in weights}
    if not fused or len(devices) != 1:
        return ParameterOps(weights)
    (device,) = devices
    suits = all(triton_support.suits(device, dtype) for dtype in dtypes) and all(map(is_addressable, weights))
    if not (suits and any(map(Tensor.numel, weights)) and _kernels_work(dtypes, device)):
        return ParameterOps(weights)
    from lightning_demo.methods.demo.kernels.launch import FusedOps

    return FusedOps(weights)


@cache
def _kernels_work(dtypes: frozenset[torch.dtype], device: torch.device) -> bool:
    def check() -> None:
        from lightning_demo.methods.demo.kernels.check import check_ops  # Triton may be missing, and loads slowly

        check_ops(dtypes, device)

    failure = triton_support.failure_of(check, device)
    if failure:
        warnings.warn(
            f"DeMo's Triton kernels failed ({failure}), so it uses the slower torch path. Pass fused=False to choose"
            " that path without this warning.",
            stacklevel=2,
        )
    return failure is None
