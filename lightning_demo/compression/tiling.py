"""How a parameter of any shape is cut into equal tiles.

Checkpoints store momentum by tile, so a change to these rules needs a new checkpoint version.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from torch import Tensor

# A thin matrix gets longer tiles, so that a tile's fixed bytes are spread over enough elements.
_MAX_STRETCH = 4


@dataclass(frozen=True)
class Tiling:
    """A parameter seen as a ``rows`` x ``cols`` matrix and covered by ``height`` x ``width`` tiles.

    Tiles are numbered row by row; a row of tiles is a *band*. Ragged edges are padded with zeros, and tiles
    shrink to keep that padding small.

    >>> Tiling.of((1009, 769), chunk=64)
    Tiling(rows=1009, cols=769, height=64, width=60, row_dims=1)
    >>> Tiling.of((1, 197, 768), chunk=64)
    Tiling(rows=197, cols=768, height=50, width=64, row_dims=2)
    """

    rows: int
    cols: int
    height: int
    width: int
    row_dims: int  # how many of the leading dimensions make up the rows

    @classmethod
    def of(cls, shape: Sequence[int], chunk: int) -> "Tiling":
        size = prod(shape)
        if size == max(shape, default=1):
            return cls(1, size, 1, _even_side(size, chunk), row_dims=0)
        # The squarest view: (out, in * kernel) for a convolution, (experts * out, in) for a stack of experts.
        row_dims = min(range(1, len(shape)), key=lambda at: max(prod(shape[:at]), prod(shape[at:])))
        rows, cols = prod(shape[:row_dims]), prod(shape[row_dims:])
        longest = chunk * min(max(chunk // min(rows, cols), 1), _MAX_STRETCH)
        return cls(rows, cols, _even_side(rows, longest), _even_side(cols, longest), row_dims)

    @property
    def is_vector(self) -> bool:
        return self.height == 1

    @property
    def bands(self) -> int:
        return -(-self.rows // self.height)

    @property
    def tiles_per_band(self) -> int:
        return -(-self.cols // self.width)

    @property
    def tiles(self) -> int:
        return self.bands * self.tiles_per_band

    def part(self, tiles: range) -> tuple[slice, "Tiling"]:
        """For a run of whole bands: its slice of :meth:`by_rows`, and the tiling of that slice.

        >>> Tiling.of((20, 16), chunk=8).part(range(2, 6))
        (slice(7, 20, None), Tiling(rows=13, cols=16, height=7, width=8, row_dims=1))
        """
        start, stop = (min(tile // self.tiles_per_band * self.height, self.rows) for tile in (tiles.start, tiles.stop))
        return slice(start, stop), replace(self, rows=stop - start, row_dims=1)

    def by_rows(self, tensor: Tensor) -> Tensor:
        """The tensor with the matrix's rows as its first dimension: a view, unless the strides forbid it."""
        return tensor.flatten(0, self.row_dims - 1) if self.row_dims else tensor.unsqueeze(0)

    def cut(self, rows: Tensor, out: Tensor, scratch: Tensor) -> None:
        """Copy whole bands, a slice of :meth:`by_rows`, into the tiles ``out``."""
        matrix = rows.reshape(len(rows), self.cols)
        if matrix.numel() != out.numel():
            padded = self._padded(scratch, out).zero_()
            padded[: len(rows), : self.cols] = matrix
            matrix = padded
        self._as_grid(out).copy_(self._tile_view(matrix))

    def join(self, tiles: Tensor, rows: int, scratch: Tensor) -> Tensor:
        """The inverse of :meth:`cut`: a matrix that lives in ``scratch``."""
        padded = self._padded(scratch, tiles)
        self._tile_view(padded).copy_(self._as_grid(tiles))
        return padded[:rows, : self.cols]

    def _padded(self, scratch: Tensor, tiles: Tensor) -> Tensor:
        return scratch[: tiles.numel()].view(-1, self.tiles_per_band * self.width)

    def _as_grid(self, tiles: Tensor) -> Tensor:
        return tiles.view(-1, self.tiles_per_band, self.height, self.width)

    def _tile_view(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (-1, self.width)).unflatten(0, (-1, self.height)).transpose(1, 2)


def _even_side(length: int, longest: int) -> int:
    count = -(-length // longest)
    return -(-length // count)
