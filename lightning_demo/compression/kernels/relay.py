"""An owner's work in two hops, a tile a program. Both kernels work out the sum, so that it is never stored."""

import triton
import triton.language as tl

from lightning_demo.compression.kernels.compress import send
from lightning_demo.compression.kernels.tiles import positions_in_tile
from lightning_demo.compression.kernels.update import sum_packets


@triton.jit(do_not_specialize=["is_applied", "bodies", "stride", "workers"])
def relay_kernel(
    picks: tl.tensor,
    floats: tl.tensor,
    errors: tl.tensor,
    is_applied: tl.tensor,
    bodies: tl.tensor,
    stride: tl.int64,
    workers: tl.int32,
    weight: float,
    unit: float,
    ruler: tl.tensor,
    rounds: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """``picks`` and ``floats`` are as for ``compress_kernel``, with a row for each round and tile."""
    tile = tl.program_id(0).to(tl.int64)
    positions, inside = positions_in_tile(spec)
    received = sum_packets(bodies + tile * spec.codec.tile_bytes, stride, workers, ruler, spec)
    error = tl.load(errors + tile * spec.codec.size + positions, inside, other=0.0)
    total = tl.fma(weight, received, tl.where(tl.load(is_applied + tile) != 0, unit, 0.0) * error)
    for turn in range(rounds):
        total = send(picks, floats, turn * tl.num_programs(0) + tile, total, total, 1.0, spec)


@triton.jit(do_not_specialize=["rows", "rows_stride", "is_applied", "bodies", "stride", "workers"])
def settle_kernel(
    rows: tl.tensor,
    rows_stride: tl.int64,
    errors: tl.tensor,
    is_applied: tl.tensor,
    bodies: tl.tensor,
    stride: tl.int64,
    workers: tl.int32,
    weight: float,
    unit: float,
    ruler: tl.tensor,
    rounds: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    if tl.load(is_applied + tile) != 0:
        positions, inside = positions_in_tile(spec)
        pointers = errors + tile * spec.codec.size + positions
        received = sum_packets(bodies + tile * spec.codec.tile_bytes, stride, workers, ruler, spec)
        total = tl.fma(weight, received, unit * tl.load(pointers, inside, other=0.0))
        total -= sum_packets(rows + tile * spec.codec.tile_bytes, rows_stride, rounds, ruler, spec)
        tl.store(pointers, total * (1 / unit), inside)
