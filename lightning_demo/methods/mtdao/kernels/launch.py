"""Launching MT-DAO's kernels, and comparing them with the torch path."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import triton.language as tl
from torch import Tensor

from lightning_demo.methods.mtdao.kernels.bits import BITS_BLOCK, checksum_kernel, copy_where_kernel
from lightning_demo.methods.mtdao.kernels.step import BLOCK, SQUARES_BLOCK, local_square_kernel, local_step_kernel
from lightning_demo.methods.mtdao.local import LocalInput, step_in_torch
from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, MTDAORule
from lightning_demo.methods.mtdao.state import buffer_of
from lightning_demo.ops import reductions
from lightning_demo.ops.transfers import upload
from lightning_demo.ops.triton_support import mark_changed, on_device, require_close
from lightning_demo.sync.params import Group, Param
from lightning_demo.torch_patches import is_addressable

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_WORDS = {torch.float32: tl.int32, torch.bfloat16: tl.int16, torch.float16: tl.int16}
_FORMATS = (torch.channels_last, torch.channels_last_3d)


@dataclass
class _Launch:
    """The work of one form of a kernel."""

    blocks: int = 0
    table: list[int] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)

    def add(self, tensor: Tensor, block: int, *columns: int) -> None:
        self.table += (self.blocks, tensor.numel(), *columns)
        self.blocks += -(-tensor.numel() // block)
        self.tensors.append(tensor)


def norm_in_kernels(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Like ``reductions.norm``, with a launch for each dtype."""
    launches: dict[torch.dtype, _Launch] = defaultdict(_Launch)
    others, block = [], SQUARES_BLOCK.value
    for tensor in tensors:
        if tensor.dtype in _DTYPES and tensor.numel() and _are_dense_and_alike([tensor]):
            launches[tensor.dtype].add(tensor, block, tensor.data_ptr())
        else:
            others.append(tensor)
    sums = [reductions.norm(others, device).square()] if others or not launches else []
    with on_device(device):
        for dtype, work in launches.items():
            squares = torch.empty(work.blocks, dtype=torch.float32, device=device)
            table = upload(work.table, torch.int64, device)
            local_square_kernel[(work.blocks,)](squares, table, len(work.tensors), _DTYPES[dtype])
            sums.append(squares.sum())
    return sum(sums[1:], sums[0]).sqrt()


def step_in_kernels(
    rule: MTDAORule, inputs: Sequence[LocalInput], scale: Tensor | None, proceed: Tensor | None
) -> list[LocalInput]:
    """Step the items whose tensors are dense and laid out alike, and return the others."""
    launches: dict[tuple[torch.dtype, int], _Launch] = defaultdict(_Launch)
    treatments: dict[tuple[int, int, int], tuple[int, tuple[str, ...]]] = {}
    factors: list[float] = []
    others, block = [], BLOCK.value
    for each in inputs:
        param, entry, gradient, measured_gain = each
        weights, key = param.weights, (id(param.group), entry["step"], param.fan_in)
        if key not in treatments:
            treatments[key] = len(factors), rule.moments(param.group)
            factors += _factors(rule, param, entry["step"] + 1, measured_gain)
        first_factor, names = treatments[key]
        tensors, dtype = [weights, gradient, *[buffer_of(param, entry, name) for name in names]], weights.dtype
        if dtype not in _DTYPES or gradient.dtype is not dtype or not _are_dense_and_alike(tensors):
            others.append(each)
        elif weights.numel():
            launches[dtype, len(names)].add(weights, block, first_factor, *map(Tensor.data_ptr, tensors))

    device = inputs[0].gradient.device
    with on_device(device):
        for (dtype, moments), work in launches.items():
            local_step_kernel[(work.blocks,)](
                *(upload(work.table, torch.int64, device), len(work.tensors), upload(factors, torch.float32, device)),
                *(scale, proceed, _DTYPES[dtype], rule.base, moments - (rule.base != "sgdm")),
            )
            mark_changed(work.tensors)
    return others


def checksums_in_kernels(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each tensor's ``reductions.checksum``, with a launch for each size of element."""
    launches: dict[tl.dtype, _Launch] = defaultdict(_Launch)
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    for place, tensor in enumerate(tensors):
        if not _have_words([tensor], device):
            sums[place] = reductions.checksum(tensor)
        elif tensor.numel():
            launches[_WORDS[tensor.dtype]].add(tensor, BITS_BLOCK.value, place, tensor.data_ptr())
    with on_device(device):
        for words, work in launches.items():
            checksum_kernel[(work.blocks,)](sums, upload(work.table, torch.int64, device), len(work.tensors), words)
    return sums


def copy_where_in_kernels(
    flags: Tensor, pairs: Mapping[int, tuple[Tensor, Tensor]]
) -> dict[int, tuple[Tensor, Tensor]]:
    """``pairs`` has a (target, source) for places in ``flags``. Returns those that are not dense and alike."""
    launches: dict[tl.dtype, _Launch] = defaultdict(_Launch)
    others, device = {}, flags.device
    for place, (target, source) in pairs.items():
        if not _have_words([target, source], device):
            others[place] = target, source
        elif target.numel():
            launches[_WORDS[target.dtype]].add(target, BITS_BLOCK.value, place, target.data_ptr(), source.data_ptr())
    with on_device(device):
        for words, work in launches.items():
            copy_where_kernel[(work.blocks,)](flags, upload(work.table, torch.int64, device), len(work.tensors), words)
            mark_changed(work.tensors)
    return others


def _have_words(tensors: Sequence[Tensor], device: torch.device) -> bool:
    dtype = tensors[0].dtype
    are_there = all(tensor.dtype is dtype and tensor.device == device for tensor in tensors)
    return are_there and dtype in _WORDS and _are_dense_and_alike(tensors)


def _are_dense_and_alike(tensors: Sequence[Tensor]) -> bool:
    if not all(map(is_addressable, tensors)):
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    return any(all(tensor.is_contiguous(memory_format=layout) for tensor in tensors) for layout in _FORMATS)


def _factors(rule: MTDAORule, param: Param, number: int, measured_gain: float) -> list[float]:
    """The gradient's sign, L2, 1 - weight decay, the step size, epsilon, ADOPT's limit, the gradient's weight in the
    update, the second moment's (decay, gain), and each momentum's (decay, gain, weight in the update).
    """
    group, (step_size, decay, l2) = param.group, rule.rates(param, number, measured_gain)
    if rule.base == "adopt" and number == 1:
        step_size = decay = 0.0
    direct, second, momenta = 1.0, 0.0, []
    if not rule.follows_sgd:
        direct, second = max(1 - sum(rule.omegas), 0), rule.decay(SECOND_MOMENT, group, number)
        for name, omega in zip(rule.momenta, rule.omegas, strict=True):
            beta = rule.decay(name, group, number)
            momenta += [beta, 1 - beta, omega]
    elif group.get("momentum"):
        momentum = float(group["momentum"])
        direct, weight = (1.0, momentum) if group.get("nesterov") else (0.0, 1.0)
        momenta = [0.0, 1.0, weight] if number == 1 else [momentum, 1 - group.get("dampening", 0), weight]
    sign, limit = -1.0 if group.get("maximize") else 1.0, (number - 1) ** 0.25
    return [sign, l2, 1 - decay, step_size, rule.eps(group), limit, direct, second, 1 - second, *momenta]


def check_norm(dtype: torch.dtype, device: torch.device) -> None:
    """Compile the kernel, and compare it with torch. Raises if the result is wrong."""
    samples = list(_samples(SQUARES_BLOCK.value + 8, dtype, device))
    require_close("the norm", norm_in_kernels(samples, device), reductions.norm(samples, device), 1e-5)


def check_bits(dtype: torch.dtype, device: torch.device) -> None:
    """Compile the kernels, and compare them with torch. Raises if a result is wrong."""
    before = _samples(BITS_BLOCK.value + 8, dtype, device)
    after = before.clone()
    copy_where_in_kernels(upload([False, True], torch.bool, device), {0: (after[0], after[2]), 1: (after[1], after[3])})
    require_close("a copy", after, before[[0, 3, 2, 3]], 0)
    expected = torch.stack(list(map(reductions.checksum, before)))
    require_close("a checksum", checksums_in_kernels(list(before), device), expected, 0)


def check_step(rule: MTDAORule, dtype: torch.dtype, device: torch.device) -> None:
    """Compile the kernel, and take a few steps both ways. Raises if a result is wrong."""
    scale = None if rule.options.clip is None else torch.full((), 0.5, dtype=torch.float32, device=device)
    proceed = torch.ones((), dtype=torch.bool, device=device)

    def after(step: Callable[..., object], group: Group) -> dict[str, Tensor]:
        weights, *grads = _samples(BLOCK.value + 8, dtype, device)
        param, entry = Param(weights, 0, group), {"step": 0}
        for gradient in grads:
            step(rule, [LocalInput(param, entry, gradient)], scale, proceed)
            entry["step"] += 1
        return {name: buffer_of(param, entry, name).float() for name in rule.quantities(group)}

    for momentum in (0.0, 0.5) if rule.follows_sgd else (0.5,):
        group = {"lr": 0.125, "weight_decay": 0.125, "betas": (0.5, 0.9), "momentum": momentum}
        expected, actual = after(step_in_torch, group), after(step_in_kernels, group)
        for name in expected:
            require_close(repr(name), actual[name], expected[name], max(2 * torch.finfo(dtype).eps, 1e-5))


def _samples(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4, length, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)
