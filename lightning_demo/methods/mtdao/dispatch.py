"""Running what a local step needs in the Triton kernels where they work, and otherwise in torch."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.mtdao import local
from lightning_demo.methods.mtdao.local import LocalInput
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.ops import reductions, stash, triton_support

_Task = MTDAORule | Literal["norm", "bits"]  # a rule stands for its step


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


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """A vector on the first tensor's device."""
    device = tensors[0].device
    if not _kernels_serve(tensors, device, "bits"):
        return stash.checksums(tensors)
    from lightning_demo.methods.mtdao.kernels.launch import checksums_in_kernels

    return checksums_in_kernels(tensors, device)


def copy_where_(flags: Tensor, pairs: stash.Pairs) -> None:
    """The kernel reads the flags on the device."""
    if _kernels_serve([target for target, _ in pairs.values()], flags.device, "bits"):
        from lightning_demo.methods.mtdao.kernels.launch import copy_where_in_kernels

        pairs = copy_where_in_kernels(flags, pairs)
    stash.copy_where_(flags, pairs)


def _norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not _kernels_serve(tensors, device, "norm"):
        return reductions.norm(tensors, device)
    from lightning_demo.methods.mtdao.kernels.launch import norm_in_kernels

    return norm_in_kernels(tensors, device)


def _kernels_serve(tensors: Sequence[Tensor], device: torch.device, task: _Task) -> bool:
    dtypes = [dtype for dtype in {tensor.dtype for tensor in tensors} if triton_support.suits(device, dtype)]
    return bool(dtypes) and all(triton_support.kernels_work("MT-DAO", _check, device, each, task) for each in dtypes)


def _check(device: torch.device, dtype: torch.dtype, task: _Task) -> None:
    from lightning_demo.methods.mtdao.kernels import launch  # Triton may be missing, and loads slowly

    if isinstance(task, MTDAORule):
        launch.check_step(task, dtype, device)
    else:
        (launch.check_norm if task == "norm" else launch.check_bits)(dtype, device)
