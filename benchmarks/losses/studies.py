"""The tables of docs/loss.md. Each asks for the runs that it shows, and so decides what is run."""

from typing import Any

from losses.runs import Run
from losses.tables import Cells, Rows, as_code

SEEDS = 3
SHORT, LONG = 600, 2400
RATES = (1.5e-3, 3e-3, 6e-3, 12e-3, 24e-3)
METHODS = ("demo", "mtdao")

_GAPS = ("Rate", "DDP", "DeMo", "MT-DAO")
_LOCAL_MOMENTS = {"momenta_every": "never", "second_moment_every": "never"}
_NESTEROV = {"outer": "nesterov", "outer_lr": 0.8, "outer_momentum": 0.6}
_WARM = {"period_warmup": 512}
_AT_PERIOD_32: tuple[dict[str, Any], ...] = (
    {},
    {"gain": 1},
    {"gain": 3},
    {"omegas": 0.7},
    {"momentum_warmup": 0.03},
    {"momentum_warmup": 0.3},
    {"gain": 1, **_NESTEROV},
    {"period_warmup": 256},
    _WARM,
    {**_WARM, "gain": 1},
    {**_WARM, "gain": 3},
    {**_WARM, "omegas": 0.7},
    {**_WARM, "momentum_warmup": 0.03},
    {**_WARM, "momentum_warmup": 0.3},
    {**_WARM, "gain": 1, **_NESTEROV},
    {**_WARM, **_LOCAL_MOMENTS},
    {"period_warmup": 1024, "wire": "bf16"},
)
_AT_SHORTER_PERIODS: tuple[dict[str, Any], ...] = (
    {"sync_every": 16, "wire": "bf16"},
    {"weights_every": 12, **_LOCAL_MOMENTS},
    {"weights_every": 8, "sync_every": 64, "wire": "bf16"},
    {"weights_every": 8, "sync_every": 64, "wire": "bf16", "gain": 1},
    {"weights_every": 8, "wire": "bf16", **_LOCAL_MOMENTS, **_WARM},
    {"sync_every": 4, "wire": "compressed"},
)


def under(run: Run | None, method: str, **options: Any) -> Run | None:
    return run and run.under(method, **options)


def but(run: Run | None, **fields: Any) -> Run | None:
    return run and run.but(**fields)


def baseline(cells: Cells, steps: int, workers: int = 4) -> Run | None:
    """The example's GPT under DDP, at its best rate."""
    return cells.tuned(Run(steps=steps, workers=workers, batch=8 if workers > 4 else 16), RATES)


def _gaps(cells: Cells, ddp: Run | None, seeds: int = 1) -> list[str]:
    return [cells.rate(ddp), cells.value(ddp, seeds), *(cells.gap(under(ddp, name), ddp, seeds) for name in METHODS)]


def example(cells: Cells) -> Rows:
    yield "Method", "Options", "Loss", "Against DDP", "Saving"
    ddp = Run(steps=LONG, workers=2)
    yield "DDP", "", cells.value(ddp), "", ""
    for title, method, options in (
        ("DeMo", "demo", {}),
        ("MT-DAO", "mtdao", {}),
        ("MT-DAO", "mtdao", {"wire": "bf16"}),
        ("MT-DAO", "mtdao", {"wire": "compressed"}),
        ("Local Adam", "mtdao", {"preset": "local_adam"}),
    ):
        run = ddp.under(method, **options)
        yield title, as_code(options), cells.value(run), cells.gap(run, ddp), cells.saving(run)


def tuned_gpt(cells: Cells) -> Rows:
    yield "Steps", "Workers", *_GAPS, "DeMo's saving"
    for steps in (SHORT, LONG):
        for workers in (2, 4, 16):
            ddp = baseline(cells, steps, workers)
            yield str(steps), str(workers), *_gaps(cells, ddp, SEEDS), cells.saving(under(ddp, "demo"))


def mtdao_settings(cells: Cells) -> Rows:
    yield "Options", "Against DDP", "Saving"
    ddp = baseline(cells, LONG)
    for options in (*_AT_PERIOD_32, *_AT_SHORTER_PERIODS, {"preset": "local_adam"}, {"preset": "diloco"}):
        run = under(ddp, "mtdao", **options)
        yield as_code(options), cells.gap(run, ddp), cells.saving(run)


def mtdao_best(cells: Cells) -> Rows:
    yield "Options", "2 workers", "4 workers", "16 workers"
    tuned_on = baseline(cells, LONG)
    for candidates in (_AT_PERIOD_32, _AT_SHORTER_PERIODS[:-1]):
        losses = [cells.mean(under(tuned_on, "mtdao", **options)) for options in candidates]
        if None not in losses:
            best = candidates[losses.index(min(losses))]
            baselines = [baseline(cells, LONG, workers) for workers in (2, 4, 16)]
            yield as_code(best), *(cells.gap(under(ddp, "mtdao", **best), ddp, SEEDS) for ddp in baselines)


def rates(cells: Cells) -> Rows:
    yield "Steps", "Optimizer and method", *(f"{lr:g}" for lr in RATES)
    for steps in (SHORT, LONG):
        ddp = baseline(cells, steps)
        for title, run in (
            ("AdamW under DDP", ddp),
            ("AdamW under DeMo", under(ddp, "demo")),
            ('AdamW under DeMo with `update="muon"`', under(ddp, "demo", update="muon")),
            ("Muon under DDP", but(ddp, optimizer="muon")),
        ):
            yield str(steps), title, *(cells.value(run and run.at(lr)) for lr in RATES)


def changes(cells: Cells) -> Rows:
    yield "Steps", "Change", *_GAPS
    for steps, seeds in ((SHORT, SEEDS), (LONG, 1)):
        ddp = baseline(cells, steps)
        for title, run in (
            ("A third of the rate", ddp and ddp.at(ddp.lr / 3)),
            ("Three times the rate", ddp and ddp.at(ddp.lr * 3)),
            ("Each worker has its own quarter of the text", but(ddp, split=True)),
            ("Four times the batch", but(ddp, batch=64)),
        ):
            yield str(steps), title, *_gaps(cells, run, seeds)


def overlap(cells: Cells) -> Rows:
    yield "Steps", "DeMo", "MT-DAO"
    for steps in (SHORT, LONG):
        ddp = baseline(cells, steps)
        yield str(steps), *(cells.gap(under(ddp, name, overlap=True), under(ddp, name)) for name in METHODS)


def real_ranks(cells: Cells) -> Rows:
    yield "Method", "Real ranks", "Simulated"
    ddp = baseline(cells, SHORT, workers=2)
    for title, method in (("DDP", "ddp"), ("DeMo", "demo"), ("MT-DAO", "mtdao")):
        yield title, cells.value(but(under(ddp, method), real=True)), cells.value(under(ddp, method))


def torch_muon(cells: Cells) -> Rows:
    yield "Rate", "DDP", "DeMo"
    ddp = but(baseline(cells, SHORT, workers=2), optimizer="muon", real=True)
    yield cells.rate(ddp), cells.value(ddp), cells.gap(under(ddp, "demo"), ddp)


def digits(cells: Cells) -> Rows:
    yield "Workers", "Seeds", "Rate", "DDP", "DeMo", "MT-DAO"
    ddp = cells.tuned(Run("digits", real=True, steps=320, workers=2, optimizer="sgd"), (0.01, 0.03, 0.1, 0.3))
    for workers, seeds in ((2, SEEDS), (4, SEEDS), (16, 1)):
        runs = [under(but(ddp, workers=workers), method) for method in ("ddp", *METHODS)]
        accuracies = [cells.value(run, seeds, "accuracy", "{:.1%}") for run in runs]
        yield str(workers), str(seeds), cells.rate(ddp), *accuracies


def fine_tuning(cells: Cells) -> Rows:
    yield "Trained", "Tokens", *_GAPS
    for name, task, lr in (("Adapters", "adapters", 1e-3), ("Everything", "distilgpt2", 5e-5)):
        ddp = Run(task, real=True, steps=96, workers=2, batch=2, lr=lr)
        for tokens, score in (("All", "loss"), ("Rare", "rare_loss")):
            gaps = [cells.gap(ddp.under(method), ddp, name=score) for method in METHODS]
            yield name, tokens, cells.rate(ddp), cells.value(ddp, name=score), *gaps


TABLES = (
    *(tuned_gpt, example, mtdao_settings, mtdao_best, rates, changes, overlap),
    *(real_ranks, torch_muon, digits, fine_tuning),
)
