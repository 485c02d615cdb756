"""The product's tiles, top-k and Muon, on rows that each hold all of an optimizer's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_demo.compression.quantization import to_pulses
from lightning_demo.compression.selection import largest
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis


@dataclass(frozen=True)
class Bucket:
    height: int
    width: int
    k: int

    def basis(self, transform: str, step: int) -> Basis:
        return Basis.of(transform, self.height, self.width, step, torch.device("cpu"))

    def sent(self, coefficients: Tensor, value_bits: int) -> Tensor:
        """What a packet keeps of the tiles, with zeros for the rest."""
        rows = coefficients.view(-1, self.height * self.width)
        positions = largest(rows, self.k, rows.new_empty(rows.numel()))
        values = rows.gather(1, positions)
        if value_bits == 1:
            positions, values = to_pulses(positions, values)
        return torch.zeros_like(rows).scatter_add_(1, positions, values).view_as(coefficients)


def transformed_(transform: Callable[[Tensor, Tensor], Tensor], tiles: Tensor) -> Tensor:
    """Apply ``Basis.forward_`` or ``Basis.inverse_`` to tiles with any leading dimensions."""
    return transform(tiles.view(-1, *tiles.shape[-2:]), tiles.new_empty(tiles.numel())).view_as(tiles)


class Tiles:
    def __init__(self, shapes: Sequence[torch.Size], chunk: int, k_of: Callable[[Tiling], int]) -> None:
        sizes = [shape.numel() for shape in shapes]
        # Cut the elements' numbers, counting from 1, so that 0 is the padding.
        numbers = torch.arange(1, sum(sizes) + 1).split(sizes)
        cuts: dict[Bucket, list[Tensor]] = {}
        for shape, own in zip(shapes, numbers, strict=True):
            tiling = Tiling.of(shape, chunk)
            tiles = own.new_empty(tiling.tiles, tiling.height, tiling.width)
            tiling.cut(tiling.by_rows(own.view(shape)), tiles, tiles.new_empty(tiles.numel()))
            cuts.setdefault(Bucket(tiling.height, tiling.width, k_of(tiling)), []).append(tiles.flatten())
        self._numbers = {bucket: torch.cat(each) for bucket, each in cuts.items()}
        self._places = torch.cat(list(self._numbers.values())).argsort()[-sum(sizes) :]

    def cut(self, rows: Tensor) -> dict[Bucket, Tensor]:
        padded = F.pad(rows, (1, 0))
        return {
            bucket: padded[..., numbers].contiguous().unflatten(-1, (-1, bucket.height, bucket.width))
            for bucket, numbers in self._numbers.items()
        }

    def join(self, tiles: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.flatten(-3) for each in tiles], dim=-1)[..., self._places]


def orthogonalized(matrices: Tensor) -> Tensor:
    """Muon's five Newton-Schulz rounds on a stack of matrices."""
    is_tall = matrices.shape[-2] >= matrices.shape[-1]
    tall = matrices if is_tall else matrices.mT
    tall = tall / tall.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    for _ in range(5):
        gram = tall.mT @ tall
        tall = torch.baddbmm(tall, tall, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), beta=3.4445)
    return tall if is_tall else tall.mT
