"""The tables of docs/papers.md."""

from math import prod

from losses.optimizers import NARROW
from losses.runs import Run
from losses.studies import LONG, SHORT, baseline, but, under
from losses.tables import Cells, Rows, as_code
from losses.traffic import packet_bytes


def _olmo(width: int) -> list[tuple[int, int]]:
    """As in the DeMo authors' configs: 16 layers, SwiGLU, tied embeddings, and no vectors."""
    return [(50304, width), *[(3 * width, width), (width, width), (8 * width, width), (width, 4 * width)] * 16]


def olmo_bytes(cells: Cells) -> Rows:
    yield "Model", "`topk`", "The paper", "At 12 bytes a coefficient", '`preset="paper"`', "Our defaults' packet"
    published = {("300M", 1024): {1: 0.93, 8: 7.49, 64: None}, ("1B", 2048): {2: 6.89, 16: 55.16, 64: None}}
    for (name, width), sizes in published.items():
        shapes = _olmo(width)
        tiles = sum(map(prod, shapes)) / 64**2
        for topk, theirs in sizes.items():
            ours = [12 * topk * tiles, packet_bytes(shapes, preset="paper", topk=topk), packet_bytes(shapes, topk=topk)]
            yield f"OLMo-{name}", str(topk), str(theirs or ""), *(f"{size / 1e6:.2f}" for size in ours)


def demo_ablations(cells: Cells) -> Rows:
    yield "Change", "Loss against DeMo's defaults", "Payload ratio"
    ddp = baseline(cells, SHORT)
    for options in (
        *({"topk": topk} for topk in (8, 32, 256)),
        *({"alpha": alpha} for alpha in (0.2, 0.5, 0.8)),
        *({"beta": beta} for beta in (0.9, 0.99, 0.999)),
        {"chunk": 32, "topk": 16},
        {"chunk": 128, "topk": 256},
        *({"transform": transform} for transform in ("identity", "random")),
        *({"update": update} for update in ("sign", "muon", "identity")),
        {"value_bits": 32},
        {"preset": "paper"},
    ):
        run = under(ddp, "demo", **options)
        if "identity" in options.get("update", ""):  # AdamW's rate means nothing to it
            run = run and cells.tuned(run, (0.3, 1, 3))
        yield as_code(options), cells.gap(run, under(ddp, "demo")), cells.saving(run, "payload")


def equal_bytes(cells: Cells) -> Rows:
    yield "Method", "Saving", "Loss against DDP"
    ddp = baseline(cells, SHORT, workers=2)
    for name, run in (
        ("DeMo", under(ddp, "demo")),
        ("DiLoCo, every 200 steps", under(ddp, "mtdao", preset="diloco", sync_every=200)),
        ("DeMo, `topk=384`", under(ddp, "demo", topk=384)),
        ("DiLoCo, every 50 steps", under(ddp, "mtdao", preset="diloco", sync_every=50)),
        ("PowerSGD, rank 1", but(under(ddp, "powersgd", matrix_approximation_rank=1), real=True)),
    ):
        yield name, cells.saving(run), cells.gap(run, ddp)


def period_against_beta(cells: Cells) -> Rows:
    yield "β", "Loss at 16 steps", "Added at 128", "Added at 512"
    ddp = baseline(cells, LONG)
    for beta in (0.9, 0.99, 0.995):
        options = {"preset": "paper", "betas": beta, "sync_every": 16}
        often = under(ddp, "mtdao", **options)
        added = [cells.gap(under(ddp, "mtdao", **options, weights_every=period), often) for period in (128, 512)]
        yield str(beta), cells.value(often), *added


def two_momenta(cells: Cells) -> Rows:
    yield "Settings", "One momentum", "Two"
    ddp = baseline(cells, LONG)
    for options in ({}, {"preset": "paper"}):
        both = under(ddp, "mtdao", **options, betas=(0.9, 0.999), omegas=(0.15, 0.8))
        yield as_code(options), cells.value(under(ddp, "mtdao", **options)), cells.value(both)


def alignments(cells: Cells) -> Rows:
    yield "Method", "Loss", "Cosine with the mean change", "With the mean momentum"
    ddp = but(baseline(cells, SHORT, workers=2), workers=4, batch=8, real=True)
    for name, options in (
        ("Local ADOPT", {"preset": "local_adopt"}),
        ("Local ADOPT with Nesterov", {"preset": "local_adopt", "outer": "nesterov"}),
        ("MT-DAO", {"preset": "paper"}),
    ):
        run = under(ddp, "mtdao", diagnostics=True, **options)
        cosines = [cells.value(run, 1, f"mtdao/cosine_{what}", "{:.2f}") for what in ("mean_change", "momentum")]
        yield name, cells.value(run), *cosines


def complete_p(cells: Cells) -> Rows:
    rates = (3e-3, 6e-3, 12e-3, 24e-3, 48e-3)
    yield "Model", *(f"{lr:g}" for lr in rates)
    wide = Run(steps=SHORT, layers=4).under("mtdao")
    for name, run in (
        ("32 wide, 1 layer", wide.but(**NARROW)),
        ("128 wide, 4 layers, CompleteP", wide.but(optimizer="completep")),
        ("128 wide, 4 layers, one rate", wide),
    ):
        yield name, *(cells.value(run.at(lr)) for lr in rates)


TABLES = (olmo_bytes, demo_ablations, equal_bytes, period_against_beta, two_momenta, alignments, complete_p)
