"""The tables of docs/loss.md. Each asks for the runs that it shows, and so decides what is run."""

from collections.abc import Sequence
from typing import Any

from losses.runs import Run
from losses.tables import Cells, Rows, as_code

SEEDS = 3
SHORT, LONG = 600, 2400
RATES = (3e-3, 6e-3, 12e-3, 24e-3)
METHODS = ("demo", "mtdao")
EXAMPLE = Run(workers=2, batch=16, width=128)

_MUON = {"base": "muon"}
_MTDAO_SETTINGS: tuple[dict[str, Any], ...] = (
    {},
    {"gain": 1},
    {"period_warmup": 512},
    {"gain": 1, "outer": "nesterov", "outer_lr": 0.8, "outer_momentum": 0.6},
    {"outer_lr": 1.3},
    {"weights_every": 16, "sync_every": 64},
    {"weights_every": 8, "sync_every": 64, "wire": "bf16"},
    {"sync_every": 4, "wire": "compressed"},
    {"preset": "local_adam"},
)


def under(run: Run | None, method: str, **options: Any) -> Run | None:
    return run and run.under(method, **options)


def but(run: Run | None, **fields: Any) -> Run | None:
    return run and run.but(**fields)


def baseline(cells: Cells, steps: int) -> Run | None:
    """The small GPT under DDP, at its best rate."""
    return cells.tuned(Run(steps=steps), RATES if steps == SHORT else [lr / 2 for lr in RATES])


def _against(cells: Cells, ddp: Run, variants: Sequence[tuple[str, str, dict[str, Any]]]) -> Rows:
    yield "Method", "Loss", "Against DDP", "Saving"
    yield "DDP", cells.value(ddp), "", ""
    for title, method, options in variants:
        run = ddp.under(method, **options)
        yield title, cells.value(run), cells.gap(run, ddp), cells.saving(run)


def real_ranks(cells: Cells) -> Rows:
    return _against(cells, EXAMPLE.but(real=True), [("DeMo", "demo", {}), ("MT-DAO", "mtdao", {})])


def example(cells: Cells) -> Rows:
    variants = [
        ("DeMo", "demo", {}),
        ("MT-DAO", "mtdao", {}),
        ('MT-DAO, `wire="compressed"`', "mtdao", {"wire": "compressed"}),
        ("Local Adam", "mtdao", {"preset": "local_adam"}),
    ]
    ddp = EXAMPLE.but(steps=LONG)
    yield from _against(cells, ddp, variants)
    for title, options in (("MT-DAO on 4 workers", {}), ('MT-DAO on 4 workers, `base="muon"`', _MUON)):
        run = ddp.among(4).under("mtdao", **options)
        yield title, cells.value(run), cells.gap(run, ddp), cells.saving(run)


def tuned_gpt(cells: Cells) -> Rows:
    yield "Steps", "Rate", "DDP", "Workers", "DeMo", "Its saving"
    for steps in (SHORT, LONG):
        ddp = baseline(cells, steps)
        for workers in (2, 4, 16):
            run = ddp and ddp.among(workers).under("demo")
            figures = str(workers), cells.gap(run, ddp, SEEDS), cells.saving(run)
            yield str(steps), cells.rate(ddp), cells.value(ddp, SEEDS), *figures


def mtdao_gpt(cells: Cells) -> Rows:
    yield "Steps", "Workers", "Options", "MT-DAO", "Its saving"
    for steps in (SHORT, LONG):
        ddp = baseline(cells, steps)
        for workers, options in ((2, {}), (4, {}), (16, {}), (4, _MUON), (16, _MUON)):
            run = ddp and ddp.among(workers).under("mtdao", **options)
            yield str(steps), str(workers), as_code(options), cells.gap(run, ddp, SEEDS), cells.saving(run)


def mtdao_settings(cells: Cells) -> Rows:
    yield "Options", "Against DDP", "Saving"
    ddp = baseline(cells, LONG)
    for options in _MTDAO_SETTINGS:
        run = under(ddp, "mtdao", **options)
        yield as_code(options), cells.gap(run, ddp), cells.saving(run)


def rates(cells: Cells) -> Rows:
    yield "Optimizer and method", *(f"{lr:g}" for lr in RATES)
    ddp, muon = Run(steps=SHORT), Run(steps=SHORT, optimizer="muon")
    for title, run in (
        ("AdamW under DDP", ddp),
        ("AdamW under DeMo", ddp.under("demo")),
        ('AdamW under DeMo with `update="muon"`', ddp.under("demo", update="muon")),
        ('AdamW under MT-DAO with `base="muon"`', ddp.under("mtdao", base="muon")),
        ("Muon under DDP", muon),
        ("Muon under DeMo", muon.under("demo")),
        ("Muon under MT-DAO", muon.under("mtdao")),
    ):
        yield title, *(cells.value(run.at(lr)) for lr in RATES)


def changes(cells: Cells) -> Rows:
    yield "Change", "DDP", "DeMo", 'DeMo, `update="muon"`', "MT-DAO"
    ddp = baseline(cells, SHORT)
    for title, run in (
        ("None", ddp),
        ("A third of the rate", ddp and ddp.at(ddp.lr / 3)),
        ("Three times the rate", ddp and ddp.at(ddp.lr * 3)),
        ("Each worker has its own quarter of the text", but(ddp, split=True)),
        ("Three times the batch", but(ddp, batch=24)),
        ("16 workers, and so four times the batch", but(ddp, workers=16)),
    ):
        variants = under(run, "demo"), under(run, "demo", update="muon"), under(run, "mtdao")
        yield title, cells.value(run, SEEDS), *(cells.gap(variant, run, SEEDS) for variant in variants)


def overlap(cells: Cells) -> Rows:
    yield "Steps", "DeMo", "MT-DAO"
    ddp = baseline(cells, SHORT)
    yield str(SHORT), *(cells.gap(under(ddp, name, overlap=True), under(ddp, name)) for name in METHODS)


def digits(cells: Cells) -> Rows:
    yield "Workers", "Rate", "DDP", "DeMo", "Its saving"
    ddp = cells.tuned(Run("digits", real=True, steps=320, workers=2, batch=32, optimizer="sgd"), (0.01, 0.03, 0.1, 0.3))
    for workers in (2, 4, 16):
        runs = [ddp and ddp.among(workers).but(real=workers < 16).under(method) for method in ("ddp", "demo")]
        accuracies = (cells.value(run, SEEDS, "accuracy", "{:.1%}") for run in runs)
        yield str(workers), cells.rate(ddp), *accuracies, cells.saving(runs[1])


def fine_tuning(cells: Cells) -> Rows:
    yield "Trained", "Rate", "Workers", "DDP", "DeMo", "DeMo on rare tokens", "Its saving"
    for name, task, lr in (("Adapters", "adapters", 1e-3), ("Everything", "distilgpt2", 5e-5)):
        pair = Run(task, real=True, steps=64, workers=2, batch=2, lr=lr)
        many = pair.but(real=False, steps=32, workers=16, batch=1)
        for ddp, run in ((pair, pair), (pair, pair.among(4).but(real=False)), (many, many)):
            run = run.under("demo")
            seeds = 1 if (task, run.workers) == ("distilgpt2", 16) else SEEDS  # each takes twenty minutes and 12 GB
            gaps = (cells.gap(run, ddp, seeds, score) for score in ("loss", "rare_loss"))
            yield name, cells.rate(ddp), str(run.workers), cells.value(ddp, seeds), *gaps, cells.saving(run)


TABLES = (real_ranks, example, tuned_gpt, mtdao_gpt, changes, rates, mtdao_settings, overlap, digits, fine_tuning)
