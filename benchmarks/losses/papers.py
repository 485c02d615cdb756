"""Tables that repeat the findings of the two papers on a small scale."""

from math import prod
from typing import Any

import torch

from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of
from losses.optimizers import NARROW
from losses.runs import Run
from losses.studies import TRANSFORMER, under
from losses.tables import Cells, Rows, as_code


def _olmo(width: int) -> list[tuple[int, int]]:
    """As in the DeMo authors' configs: 16 layers, SwiGLU, tied embeddings, and no vectors."""
    return [(50304, width), *[(3 * width, width), (width, width), (8 * width, width), (width, 4 * width)] * 16]


def _packet_bytes(shapes: list[tuple[int, int]], **options: Any) -> int:
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    return engine_of(DeMo(params, **options))._space.plan.worker_bytes


def olmo_bytes(cells: Cells) -> Rows:
    yield "Model", "`topk`", "The paper", "At 12 bytes a coefficient", '`preset="paper"`', "Our defaults' packet"
    published = {("300M", 1024): {1: 0.93, 8: 7.49, 64: None}, ("1B", 2048): {2: 6.89, 16: 55.16, 64: None}}
    for (name, width), sizes in published.items():
        shapes = _olmo(width)
        tiles = sum(map(prod, shapes)) / 64**2
        for topk, theirs in sizes.items():
            ours = [12 * topk * tiles, *(_packet_bytes(shapes, topk=topk, preset=each) for each in ("paper", None))]
            yield f"OLMo-{name}", str(topk), str(theirs or ""), *(f"{size / 1e6:.2f}" for size in ours)


def demo_ablations(cells: Cells) -> Rows:
    yield "Change", "Loss against DeMo's defaults", "Payload ratio"
    ddp = TRANSFORMER.tuned(cells)
    for options in (
        *({"topk": topk} for topk in (8, 256)),
        {"alpha": 0.2},
        {"beta": 0.9},
        {"chunk": 16, "topk": 4},
        *({"transform": transform} for transform in ("dct", "random")),
        *({"update": update} for update in ("sign", "muon")),
        {"value_bits": 32},
        {"preset": "paper"},
    ):
        run = under(ddp, "demo", **options)
        yield as_code(options), cells.gap(run, under(ddp, "demo")), cells.saving(run, "payload")


def equal_bytes(cells: Cells) -> Rows:
    yield "Method", "Saving", "Loss against DDP"
    ddp = TRANSFORMER.tuned(cells)
    pair = ddp and ddp.among(2)
    outer_steps = ({}, {"outer_lr": 1, "outer_momentum": 0.6}, {"outer_lr": 1, "outer_momentum": 0.3})

    def diloco(period: int) -> Run | None:
        return pair and cells.best([pair.under("mtdao", preset="diloco", sync_every=period, **o) for o in outer_steps])

    powersgd = pair and pair.under("powersgd", matrix_approximation_rank=1).but(real=True)
    for name, run in (
        ("DeMo", under(pair, "demo")),
        ("DiLoCo, every 200 steps", diloco(200)),
        ("DiLoCo, every 30 steps", diloco(30)),
        ("PowerSGD, rank 1", powersgd and cells.tuned(powersgd, (1.5e-3, 3e-3, 6e-3))),
    ):
        yield name, cells.saving(run), cells.gap(run, ddp)


def period_against_beta(cells: Cells) -> Rows:
    yield "β", "Loss at a period of 16", "Added at 128"
    ddp = TRANSFORMER.tuned(cells)
    for beta in (0.9, 0.99):
        options = {"preset": "paper", "betas": beta, "sync_every": 16}
        often = under(ddp, "mtdao", **options)
        yield str(beta), cells.value(often), cells.gap(under(ddp, "mtdao", **options, weights_every=128), often)


def two_momenta(cells: Cells) -> Rows:
    yield "One momentum", "Two"
    ddp = TRANSFORMER.tuned(cells)
    both = under(ddp, "mtdao", betas=(0.9, 0.999), omegas=(0.15, 0.8))
    yield cells.value(under(ddp, "mtdao")), cells.value(both)


def alignments(cells: Cells) -> Rows:
    yield "Method", "Loss", "Cosine with the mean change", "With the mean momentum"
    ddp = TRANSFORMER.tuned(cells)
    pair = ddp and ddp.among(2).but(real=True)
    for name, options in (
        ("Local ADOPT", {"preset": "local_adopt"}),
        ("Local ADOPT with Nesterov", {"preset": "local_adopt", "outer": "nesterov"}),
        ("MT-DAO", {"preset": "paper"}),
    ):
        run = under(pair, "mtdao", diagnostics=True, **options)
        cosines = [cells.value(run, 1, f"mtdao/cosine_{what}", "{:.2f}") for what in ("mean_change", "momentum")]
        yield name, cells.value(run), *cosines


def complete_p(cells: Cells) -> Rows:
    rates = (1.5e-3, 6e-3, 24e-3)
    yield "Model", *(f"{lr:g}" for lr in rates)
    wide = Run().under("mtdao")
    for name, run in (
        ("32 wide, 1 layer", wide.but(**NARROW)),
        ("64 wide, 2 layers, CompleteP", wide.but(optimizer="completep")),
        ("64 wide, 2 layers, one rate", wide),
    ):
        yield name, *(cells.value(run.at(lr)) for lr in rates)


TABLES = (olmo_bytes,)
ON_REQUEST = (demo_ablations, equal_bytes, period_against_beta, two_momenta, alignments, complete_p)
