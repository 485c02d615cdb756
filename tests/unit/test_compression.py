import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import identical
from reference_demo import basis, newton_schulz

from lightning_demo.compression.codec import TileCodec
from lightning_demo.compression.selection import _by_bidding, largest, to_pulses
from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis, exact_matmul, random_orthogonal
from lightning_demo.ops.muon import orthogonalize_
from lightning_demo.sync.header import CHECKSUM, FINITE, Header, HeaderFormat

CPU = torch.device("cpu")
seeds = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))
floats32 = st.floats(width=32, allow_nan=False)


@given(st.data(), st.integers(1, 5000), st.sampled_from([1, 32]), st.integers(0, 3), seeds)
def test_packet_round_trips_at_any_alignment(data, size, value_bits, offset, generator):
    k = data.draw(st.integers(1, size))
    codec = TileCodec(size, k, value_bits)
    scattered = torch.randperm(size, generator=generator)[:k].sort().values
    repeated = torch.randint(size, (k,), generator=generator).sort().values
    positions = torch.stack([scattered, repeated, torch.zeros(k).long(), torch.full((k,), size - 1)])
    values = torch.randn(4, k, generator=generator) * 10.0 ** data.draw(st.integers(-20, 20))
    if value_bits == 1:
        values = values[:, :1].bfloat16().float().copysign(values)
    wire = torch.full((offset + 4 * codec.tile_bytes,), 255, dtype=torch.uint8)[offset:].view(4, -1)

    codec.encode(positions, values, wire)

    assert identical(codec.decode(wire), [positions, values])
    assert torch.equal(codec._high_parts(wire), positions >> codec.low_bits)  # as a GPU finds them


@given(st.integers(1, 80), st.sampled_from([0.1, 1, 3]), seeds)
def test_pulses_are_sorted_and_leave_less_than_there_was(k, spread, generator):
    values = (spread * torch.randn(5, k, generator=generator)).exp().copysign(torch.randn(5, k, generator=generator))
    positions, pulses = to_pulses(torch.arange(k).expand(5, k), values)
    assert (positions.diff() >= 0).all()
    assert torch.equal(pulses.abs(), pulses[:, :1].abs().bfloat16().float().expand(5, k))
    error = values - torch.zeros(5, k).scatter_add(1, positions, pulses)
    assert (error.norm(dim=1) < 0.6 * values.norm(dim=1)).all()


@given(st.integers(1, 300), seeds)
def test_rows_of_like_sizes_get_the_pulses_that_bidding_gives(k, generator):
    ratios = torch.tensor([[1.0], [2.0], [3.0], [3.1], [50.0]])  # at three, a second bid ties with a first
    values = ratios ** torch.randint(3, (5, k), generator=generator).div(2) * torch.randn(5, 1, generator=generator)
    positions = torch.arange(k).expand(5, k)
    assert identical(to_pulses(positions, values), _by_bidding(positions, values))


def test_a_towering_coefficient_is_sent_whole():
    values = torch.full((1, 64), 1e-3).index_fill(1, torch.tensor([9]), -128.0)
    positions, pulses = to_pulses(torch.arange(64)[None], values)
    assert positions.eq(9).all()
    assert pulses.sum() == -128


@pytest.mark.parametrize("value_bits", [1, 32])
def test_zero_bytes_say_nothing(value_bits):
    codec = TileCodec(4096, 64, value_bits)
    positions, values = codec.decode(torch.zeros(2, codec.tile_bytes, dtype=torch.uint8))
    assert not positions.any()
    assert not values.any()


@given(
    st.builds(
        Header,
        fingerprint=st.integers(0, 2**32 - 1),
        step=st.integers(0, 2**32 - 1),
        rates=st.lists(floats32, max_size=10),
        flags=st.lists(st.booleans(), max_size=70),
        checksum=st.just(0),
        scaled=st.booleans(),
    ),
    st.sampled_from("fd"),
    st.integers(-(2**63), 2**63 - 1),
    st.booleans(),
)
def test_header_round_trips(header, rate_type, checksum, finite):
    form = HeaderFormat(len(header.rates), rate_type, len(header.flags))
    packet = torch.cat([form.pack(header), torch.zeros(3, dtype=torch.uint8)])
    packet[CHECKSUM], packet[FINITE] = torch.tensor([checksum]).view(torch.uint8), finite
    read = [each._replace(flags=each.flags.tolist()) for each in form.read(torch.stack([packet, packet]))]
    assert read == [header._replace(checksum=checksum, finite=finite)] * 2


@given(st.data(), st.integers(1, 300), st.sampled_from([1, 3, 10**6]), seeds)
def test_largest_agrees_with_a_stable_sort(data, size, levels, generator):
    k = data.draw(st.integers(1, size))
    values = torch.randint(-levels, levels, (4, size), generator=generator).float()
    values[3] = 0
    expected = values.abs().sort(descending=True, stable=True).indices[:, :k].sort().values
    assert torch.equal(largest(values, k, torch.empty(values.numel())), expected)


@pytest.mark.parametrize(("size", "k"), [(4096, 1), (4096, 64), (4096, 256), (4096, 1024), (3840, 60), (3150, 49)])
def test_largest_agrees_with_a_stable_sort_on_whole_tiles(size, k):
    values = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    values[1] = (4 * values[1]).round()
    values[2, ::256] *= 100  # which share their groups
    expected = values.abs().sort(descending=True, stable=True).indices[:, :k].sort().values
    assert torch.equal(largest(values, k, torch.empty(values.numel())), expected)


def test_the_accelerator_path_never_reads_a_value_on_the_host():
    # Meta tensors take the GPU's branches, and have no values to read.
    tiles, codec = torch.empty(5, 4096, device="meta"), TileCodec(4096, 64, 1)
    wire = torch.empty(5, codec.tile_bytes, dtype=torch.uint8, device="meta")
    positions = largest(tiles, 64, torch.empty_like(tiles).view(-1))
    codec.encode(*to_pulses(positions, tiles.gather(1, positions)), wire)
    assert [part.shape for part in codec.decode(wire)] == [(5, 64), (5, 64)]


def test_largest_never_hides_nan():
    assert largest(torch.tensor([[9.0, -math.nan, math.inf]]), 1, torch.empty(3)).tolist() == [[1]]


@given(st.lists(st.integers(1, 12), max_size=5), st.integers(2, 16), seeds)
def test_tiles_cover_any_shape(shape, chunk, generator):
    tensor = torch.randn(shape, generator=generator)
    tiling = Tiling.of(shape, chunk)
    tiles = torch.full((tiling.tiles, tiling.height, tiling.width), math.nan)
    scratch = torch.full((tiles.numel(),), math.nan)

    tiling.cut(tiling.by_rows(tensor), tiles, scratch)

    matrix = tensor.reshape(tiling.rows, tiling.cols)
    assert torch.equal(tiles[0], matrix[: tiling.height, : tiling.width])
    assert tiles.count_nonzero() == tensor.numel()
    assert torch.equal(tiling.join(tiles, tiling.rows, scratch), matrix)
    assert tiling.bands * tiling.height - tiling.rows < tiling.bands


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), (1, 1, 1, 1)),
        ((100,), (1, 100, 1, 50)),
        ((128, 1), (1, 128, 1, 64)),
        ((50257, 768), (50257, 768, 64, 64)),
        ((8, 4096), (8, 4096, 8, 256)),
        ((256, 128, 3, 3), (256, 1152, 64, 64)),
        ((8, 1024, 512), (8192, 512, 64, 64)),
    ],
)
def test_tiling_is_part_of_the_checkpoint_format(shape, expected):
    tiling = Tiling.of(shape, 64)
    assert (tiling.rows, tiling.cols, tiling.height, tiling.width) == expected


@pytest.mark.parametrize("transform", ["dct", "random", "identity"])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 7), (5, 1), (64, 60)])
def test_basis_is_the_orthonormal_one(transform, height, width):
    tiles = torch.randn(3, height, width, generator=torch.Generator().manual_seed(0))
    ours, scratch = Basis.of(transform, height, width, step=2, device=CPU), torch.empty(tiles.numel())
    coefficients = ours.forward_(tiles.clone(), scratch)
    expected = basis(transform, height, 4) @ tiles.double() @ basis(transform, width, 5).T
    torch.testing.assert_close(coefficients, expected.float())
    torch.testing.assert_close(ours.inverse_(coefficients, scratch), tiles)


def test_a_whole_slab_is_transformed_in_fp32_whatever_the_scripts_precision():
    tiles = torch.randn(64, 64, 60, generator=torch.Generator().manual_seed(0))
    ours, scratch = Basis.of("dct", 64, 60, step=0, device=CPU), torch.empty(tiles.numel())
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), exact_matmul(CPU):
            coefficients = ours.forward_(tiles.clone(), scratch)
            restored = ours.inverse_(coefficients.clone(), scratch)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(coefficients, (basis("dct", 64, 0) @ tiles.double() @ basis("dct", 60, 1).T).float())
    torch.testing.assert_close(restored, tiles)


def test_random_basis_changes_each_step_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    assert torch.equal(random_orthogonal(8, 1), random_orthogonal(8, 1))
    assert not torch.equal(random_orthogonal(8, 1), random_orthogonal(8, 2))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_muon_is_near_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    ours = orthogonalize_(matrix.clone(), block_size=100)
    torch.testing.assert_close(ours, newton_schulz(matrix.double()).float(), atol=1e-4, rtol=0)
    assert torch.linalg.matrix_norm(ours - u @ vh, 2) < 0.35
    assert not orthogonalize_(torch.zeros(shape), 100).any()


def test_exact_matmul_pins_and_restores():
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"), exact_matmul(CPU):
            assert torch.get_float32_matmul_precision() == "highest"
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has no per-backend precision")
def test_exact_matmul_with_the_per_backend_switch():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with exact_matmul(CPU):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
