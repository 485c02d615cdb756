"""The tables of docs/loss.md. Each asks for the runs that it shows, and so decides what is run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from losses.runs import Run
from losses.tables import Cells, Rows, as_code

SEEDS = 3
EXAMPLE = Run("shakespeare", steps=600, workers=2, batch=16, width=128, context=64)


class Study(NamedTuple):
    title: str
    run: Run  # on 4 workers
    rates: Sequence[float]  # at which DDP is tuned
    is_cheap: bool = True  # so it also runs on several seeds, at a tenth of the rate and at 8 times the batch

    def tuned(self, cells: Cells) -> Run | None:
        return cells.tuned(self.run, self.rates)


_PRETRAINED = Run(steps=100, batch=4, context=16)

TRANSFORMER = Study("Transformer", Run(), (3e-3, 6e-3, 12e-3, 24e-3))
CONVNET = Study("ConvNet, SGD", Run("convnet", steps=400, batch=32, optimizer="sgd"), (0.03, 0.06, 0.12))
DENOISING = Study("Diffusion", Run("denoising", steps=400, batch=32), (6e-3, 12e-3, 24e-3))
REGRESSION = Study("Regression", Run("regression", steps=320, batch=32), (1e-5,))  # too low, on purpose
_SKEWED = Run("classifier", steps=320, batch=64, split=True)
SKEWED = Study("Own classes, AdamW", _SKEWED, (3e-3, 6e-3, 12e-3, 24e-3))
SKEWED_SGD = Study("Own classes, SGD", _SKEWED.but(optimizer="sgd"), (0.06, 0.12, 0.24))
SKEWED_RMSPROP = Study("Own classes, RMSprop", _SKEWED.but(optimizer="rmsprop"), (1.5e-3, 3e-3, 6e-3))
WEIGHTED = Study("Own classes, unequal weights", _SKEWED.but(task="weighted"), SKEWED.rates)
RECOMMENDER = Study("Recommender", Run("recommender", steps=256, batch=256, clip=False), (0.02, 0.04, 0.08))
RARE_COSTS = Study("Rare large costs", Run("costs", steps=400, batch=32, clip=False), (1e-3, 3e-3, 1e-2))
CHOSEN_ON = (TRANSFORMER, CONVNET, DENOISING, REGRESSION)
HELD_OUT = (
    Study("Full fine-tune", _PRETRAINED.but(task="full"), (3e-5, 1e-4, 3e-4), is_cheap=False),
    Study("LoRA", _PRETRAINED.but(task="lora"), (1e-3, 3e-3, 1e-2), is_cheap=False),
    Study("DPO", _PRETRAINED.but(task="preference", steps=60), (3e-5, 1e-4, 3e-4), is_cheap=False),
    Study("Transformer, Adafactor", Run(optimizer="adafactor"), (0.025, 0.05, 0.1), is_cheap=False),
    Study("Transformer, 8-bit AdamW", Run(optimizer="adamw8bit"), TRANSFORMER.rates[:3], is_cheap=False),
)
LARGE = Study(
    "Transformer, 57M", Run(steps=1000, batch=16, width=768, layers=8, context=256), (5e-4, 1e-3, 2e-3), is_cheap=False
)


def under(run: Run | None, method: str, **options: Any) -> Run | None:
    return run and run.under(method, **options)


def _settings(cells: Cells, study: Study) -> Iterator[tuple[str, Run | None, int, int]]:
    """Each setting's title, its run under DDP, its workers and its seeds."""
    ddp, seeds = study.tuned(cells), SEEDS if study.is_cheap else 1
    yield "4 workers", ddp, 4, seeds
    yield "16 workers", ddp, 16, 1
    if study.is_cheap:
        yield "4 workers, a tenth of the rate", ddp and ddp.at(ddp.lr / 10), 4, 1
        large = ddp and cells.tuned(ddp.but(batch=8 * ddp.batch), (ddp.lr, 2 * ddp.lr))
        yield "16 workers, 8× the batch", large, 16, 1


def _demo_against_ddp(cells: Cells, studies: Iterable[Study]) -> Rows:
    yield "Task", "Setting", "Rate", "DDP", "Its spread", "DeMo"
    for study in studies:
        for title, ddp, workers, seeds in _settings(cells, study):
            gap = cells.gap(ddp and ddp.among(workers).under("demo"), ddp, seeds)
            spread = cells.spread(ddp, seeds) if seeds > 1 else ""
            yield study.title, title, cells.rate(ddp), cells.value(ddp, seeds, form="{:#.4g}"), spread, gap


def tuning(cells: Cells) -> Rows:
    """A part of the next table, for trying a change out in ten minutes."""
    yield "Task", "4 workers", "16 workers"
    for study in CHOSEN_ON:
        ddp = study.tuned(cells)
        yield study.title, *(cells.gap(ddp and ddp.among(workers).under("demo"), ddp) for workers in (4, 16))


def chosen_on(cells: Cells) -> Rows:
    return _demo_against_ddp(cells, CHOSEN_ON)


def held_out(cells: Cells) -> Rows:
    return _demo_against_ddp(cells, HELD_OUT)


def overlap(cells: Cells) -> Rows:
    yield "Task", "DeMo", "MT-DAO"
    for study in CHOSEN_ON:
        ddp = study.tuned(cells)
        demo, mtdao = ((under(ddp, name, overlap=True), under(ddp, name)) for name in ("demo", "mtdao"))
        yield study.title, cells.gap(*demo, SEEDS), cells.gap(*mtdao)


def local_muon(cells: Cells) -> Rows:
    yield "Task", "Setting", "Against AdamW under DDP"
    short = TRANSFORMER.tuned(cells)
    large = short and cells.tuned(short.but(batch=8 * short.batch), (short.lr, 2 * short.lr))
    for title, setting, ddp, workers, options in (
        ("Transformer", "4 workers", short, 4, {}),
        ("Transformer", "16 workers", short, 16, {}),
        ("Transformer", "4 workers, `topk=8`", short, 4, {"topk": 8}),
        ("Transformer", "16 workers, 8× the batch", large, 16, {}),
        ("Transformer", "4 workers, 4× as long", _long(cells, TRANSFORMER), 4, {}),
        ("Transformer", "16 workers, 4× as long", _long(cells, TRANSFORMER), 16, {}),
        *((study.title, "4 workers", study.tuned(cells), 4, {}) for study in (DENOISING, REGRESSION, *HELD_OUT[:3])),
    ):
        yield title, setting, cells.gap(ddp and ddp.among(workers).under("demo", update="local_muon", **options), ddp)


def many_workers(cells: Cells) -> Rows:
    yield "Setting", "Options", "Against AdamW under DDP", "Saving"
    short = TRANSFORMER.tuned(cells)
    large = short and cells.tuned(short.but(batch=8 * short.batch), (short.lr, 2 * short.lr))
    for setting, ddp, workers, options in (
        ("16 workers", short, 16, {}),
        ("16 workers", short, 16, {"exchange": "all_gather"}),
        ("64 workers, 8× the batch", large, 64, {}),
    ):
        run = ddp and ddp.among(workers).under("demo", **options)
        yield setting, as_code(options), cells.gap(run, ddp), cells.saving(run)


def other_optimizers(cells: Cells) -> Rows:
    yield "Optimizer", "Rate", "DDP", "DeMo", "MT-DAO"
    for title, name, lr in (
        ("Muon", "muon", 0.012),
        ("Lion", "lion", 1e-3),
        ("Schedule-free AdamW", "schedule_free", 0.012),
    ):
        ddp = Run(optimizer=name, lr=lr)
        yield title, cells.rate(ddp), cells.value(ddp), *(cells.gap(ddp.under(each), ddp) for each in ("demo", "mtdao"))


def _long(cells: Cells, study: Study) -> Run | None:
    """Four times as long, at the short run's best rate or half of it."""
    short = study.tuned(cells)
    return short and cells.tuned(short.but(steps=4 * short.steps), (short.lr / 2, short.lr))


def mtdao(cells: Cells) -> Rows:
    yield "Task", "Steps", "Rate", "DDP", "4 workers", "16 workers"
    for study in CHOSEN_ON:
        ddp = _long(cells, study)
        gaps = (cells.gap(ddp and ddp.among(workers).under("mtdao"), ddp) for workers in (4, 16))
        yield study.title, str(4 * study.run.steps), cells.rate(ddp), cells.value(ddp, form="{:#.4g}"), *gaps


def mtdao_settings(cells: Cells) -> Rows:
    yield "Options", "Against DDP", "Saving"
    ddp = _long(cells, TRANSFORMER)
    for options in (
        {},
        {"base": "muon"},
        {"weights_every": 8, "sync_every": 64, "wire": "bf16"},
        {"sync_every": 4, "wire": "compressed"},
        {"preset": "local_adam"},
    ):
        run = under(ddp, "mtdao", **options)
        yield as_code(options), cells.gap(run, ddp), cells.saving(run)


def example(cells: Cells) -> Rows:
    """On real ranks, under Fabric."""
    yield "Method", "Loss", "Against DDP", "Saving"
    ddp = EXAMPLE.but(real=True)
    yield "DDP", cells.value(ddp), "", ""
    for title, run in (("DeMo", ddp.under("demo")), ("MT-DAO", ddp.under("mtdao"))):
        yield title, cells.value(run), cells.gap(run, ddp), cells.saving(run)


def large(cells: Cells) -> Rows:
    """It needs a GPU, so it runs only when it is named."""
    return _demo_against_ddp(cells, [LARGE._replace(run=LARGE.run.but(device="cuda"))])


TABLES = (chosen_on, held_out, overlap, other_optimizers, local_muon, mtdao, mtdao_settings, many_workers)
ON_REQUEST = (tuning, large, example)
