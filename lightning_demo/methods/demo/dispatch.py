"""Working on the parameters in Triton kernels where they serve, and otherwise in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_demo.methods.demo.parameter_ops import ParameterOps
from lightning_demo.ops import triton_support
from lightning_demo.torch_patches import is_addressable

_ADVICE = "Pass fused=False to choose that path without this warning."


def choose_ops(weights: Sequence[Tensor], fused: bool) -> ParameterOps:
    dtypes, devices = frozenset(each.dtype for each in weights), {each.device for each in weights}
    if not fused or len(devices) != 1:
        return ParameterOps(weights)
    (device,) = devices
    suits = all(triton_support.suits(device, dtype) for dtype in dtypes) and all(map(is_addressable, weights))
    suits = suits and any(map(Tensor.numel, weights))
    if not (suits and triton_support.kernels_work("DeMo", _check, device, dtypes, advice=_ADVICE)):
        return ParameterOps(weights)
    from lightning_demo.methods.demo.kernels.launch import FusedOps

    return FusedOps(weights)


def _check(device: torch.device, dtypes: frozenset[torch.dtype]) -> None:
    from lightning_demo.methods.demo.kernels.check import check_ops  # Triton may be missing, and loads slowly

    check_ops(dtypes, device)
