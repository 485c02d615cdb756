"""Orthonormal bases for tiles."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_demo.options import Transform
from lightning_demo.torch_patches import has_onednn, onednn_linear

_LEAST_FOR_ONEDNN = 1 << 17  # elements; it compiles a kernel for each new shape


@dataclass(frozen=True)
class Basis:
    """Maps a tile B to its coefficients ``left @ B @ right.T``. A side that is ``None`` is left alone.

    >>> basis = Basis.of("dct", 2, 2, step=0, device=torch.device("cpu"))
    >>> basis.forward_(torch.ones(1, 2, 2), scratch=torch.empty(4)).round().abs()
    tensor([[[2., 0.],
             [0., 0.]]])
    """

    left: Tensor | None
    right: Tensor | None

    @classmethod
    def of(cls, transform: Transform, height: int, width: int, step: int, device: torch.device) -> "Basis":
        def matrix(size: int, side: int) -> Tensor | None:
            if transform == "identity" or size == 1:
                return None
            if transform == "dct":
                return _dct(size, device)
            return random_orthogonal(size, seed=2 * step + side).to(device, torch.float32)

        return cls(matrix(height, 0), matrix(width, 1))

    def forward_(self, tiles: Tensor, scratch: Tensor) -> Tensor:
        """Replace tiles by their coefficients. ``scratch`` is flat, and at least as large."""
        return _multiply_(tiles, self.left, None if self.right is None else self.right.T, scratch)

    def inverse_(self, tiles: Tensor, scratch: Tensor) -> Tensor:
        return _multiply_(tiles, None if self.left is None else self.left.T, self.right, scratch)


def _multiply_(tiles: Tensor, left: Tensor | None, right: Tensor | None, scratch: Tensor) -> Tensor:
    if right is None:
        return tiles if left is None else tiles.copy_(left @ tiles)
    half = _times(tiles, right, scratch)
    if left is None:
        return tiles.copy_(half)
    return torch.bmm(left.expand(len(tiles), -1, -1), half, out=tiles)


def _times(tiles: Tensor, right: Tensor, scratch: Tensor) -> Tensor:
    if tiles.is_cpu and tiles.numel() >= _LEAST_FOR_ONEDNN and has_onednn():
        # torch.mm calls MKL, which leaves AVX-512 unused on AMD's processors and takes over twice as long there.
        return onednn_linear(tiles.flatten(0, 1), right.T.contiguous()).view_as(tiles)
    out = scratch[: tiles.numel()].view(-1, len(right))
    return torch.mm(tiles.flatten(0, 1), right, out=out).view_as(tiles)


@lru_cache(maxsize=256)
def _dct(size: int, device: torch.device) -> Tensor:
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    matrix = torch.cos(torch.outer(index, index + 0.5) * (math.pi / size)) * math.sqrt(2 / size)
    matrix[0] = math.sqrt(1 / size)
    return matrix.to(device, torch.float32)


@lru_cache(maxsize=256)
def signs(size: int, device: torch.device) -> Tensor:
    """Fixed random signs, of sizes near 1 that differ, so that no two elements of a row cancel exactly."""
    drawn = torch.rand(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") - 0.5
    return (drawn + 0.75 * drawn.sign()).to(device)


def random_orthogonal(size: int, seed: int) -> Tensor:
    """A uniformly drawn orthogonal matrix, the same on every rank, leaving the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    q, r = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=torch.float64, device="cpu"))
    return q * r.diagonal().sign()


@contextmanager
def exact_matmul(device: torch.device) -> Iterator[None]:
    """Multiply in true fp32 whatever the script chose for its model, so that all ranks get the same bits."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # the script used the per-backend switches, which torch forbids mixing with this
            backends: Any = torch.backends
            for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "ieee"
        else:
            if precision != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield
