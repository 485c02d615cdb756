"""Running the local step and the gradient's norm in the Triton kernels where they work, and otherwise in torch."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.mtdao import local
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.ops import reductions, triton_support


def gradient_norm(
    inputs: Sequence[LocalInput], device: torch.device, node: Communicator | None, overflowed: bool
) -> Tensor:
    """The norm of the worker's whole gradient. With ``node``, whose ranks hold its shards, this is collective."""
    if overflowed:
        infinity = torch.full((), torch.inf, dtype=torch.float32, device=device)
        return infinity if node is None else node.sum_(infinity)
    if node is None:
        return _norm([each.gradient for each in inputs], device)
    own = _norm([each.gradient for each in inputs if each.param.is_sharded], device)
    common = _norm([each.gradient for each in inputs if not each.param.is_sharded], device)
    return node.sum_(own.square() + common.square() / node.size).sqrt()


def clip_factor(rule: MTDAORule, norm: Tensor) -> Tensor | None:
    clip = rule.options.clip
    return None if clip is None else (clip / (norm + 1e-6)).clamp_(max=1)


def take_step(rule: MTDAORule, inputs: Sequence[LocalInput], norm: Tensor, proceed: Tensor | None) -> None:
    """Update the weights and the moments, but not the entries' counts.

    Where the boolean ``proceed`` is false, no value changes, and the host does not find out.
    """
    scale = clip_factor(rule, norm)
    if rule.base != "muon" and _kernels_serve([each.gradient for each in inputs], norm.device, rule):
        from lightning_demo.methods.mtdao.kernels.launch import step_in_kernels

        inputs = step_in_kernels(rule, inputs, scale, proceed)
    local.step_in_torch(rule, inputs, scale, proceed)


def _norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not _kernels_serve(tensors, device):
        return reductions.norm(tensors, device)
    from lightning_demo.methods.mtdao.kernels.launch import norm_in_kernels

    return norm_in_kernels(tensors, device)


def _kernels_serve(tensors: Sequence[Tensor], device: torch.device, rule: MTDAORule | None = None) -> bool:
    """For the step under ``rule``, or without one for the norm."""
    dtypes = [dtype for dtype in {tensor.dtype for tensor in tensors} if triton_support.suits(device, dtype)]
    return bool(dtypes) and all(_kernel_works(dtype, device, rule) for dtype in dtypes)


@cache
def _kernel_works(dtype: torch.dtype, device: torch.device, rule: MTDAORule | None) -> bool:
    """Each process decides alone, as a local step need not give the same bits on every rank."""

    def check() -> None:
        from lightning_demo.methods.mtdao.kernels import launch  # Triton may be missing, and loads slowly

        return launch.check_norm(dtype, device) if rule is None else launch.check_step(rule, dtype, device)

    failure = triton_support.failure_of(check, device)
    if failure:
        warnings.warn(f"MT-DAO's Triton kernels failed ({failure}), so it uses the slower torch path.", stacklevel=2)
    return failure is None
