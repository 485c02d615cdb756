"""The loss tables of docs/measurements.md. Each asks for the runs that it shows, and so decides what is run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from losses.runs import Run
from losses.tables import Cells, Rows

SEEDS = 3
EXAMPLE = Run("shakespeare", steps=600, workers=2, batch=16, width=128, context=64)


class Study(NamedTuple):
    title: str
    run: Run  # on 4 workers
    rates: Sequence[float]  # at which DDP is tuned
    is_cheap: bool = True  # so DDP runs on several seeds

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
CHOSEN_ON = (TRANSFORMER, CONVNET, DENOISING, SKEWED, SKEWED_SGD, SKEWED_RMSPROP, RECOMMENDER, RARE_COSTS)
HELD_OUT = (
    REGRESSION,
    WEIGHTED,
    Study("Full fine-tune", _PRETRAINED.but(task="full"), (3e-5, 1e-4, 3e-4)),
    Study("LoRA", _PRETRAINED.but(task="lora"), (1e-3, 3e-3, 1e-2), is_cheap=False),
    Study("DPO", _PRETRAINED.but(task="preference", steps=60), (3e-5, 1e-4, 3e-4)),
    Study("Transformer, Adafactor", Run(optimizer="adafactor"), (0.025, 0.05, 0.1), is_cheap=False),
    Study("Transformer, 8-bit AdamW", Run(optimizer="adamw8bit"), TRANSFORMER.rates[:3], is_cheap=False),
)
CURVES, TOPKS = (TRANSFORMER, CONVNET, DENOISING, SKEWED), (16, 64, 256, 1024)
EVERYTHING = {"topk": 4096, "value_bits": 32}
LARGE = Study(
    "Transformer, 57M", Run(steps=1000, batch=16, width=768, layers=8, context=256), (5e-4, 1e-3, 2e-3), is_cheap=False
)


def under(run: Run | None, method: str, **options: Any) -> Run | None:
    return run and run.under(method, **options)


def _against_ddp(cells: Cells, studies: Iterable[Study], method: str) -> Rows:
    yield "Task", "Rate", "DDP", "Its spread", "4 workers", "Saving", "16 workers", "Saving"
    for study in studies:
        ddp = study.tuned(cells)
        runs = [ddp and ddp.among(workers).under(method) for workers in (4, 16)]
        figures = [figure for run in runs for figure in (cells.gap(run, ddp), cells.saving(run))]
        spread = cells.spread(ddp, SEEDS) if study.is_cheap else ""
        yield study.title, cells.rate(ddp), cells.value(ddp, form="{:#.4g}"), spread, *figures


def tuning(cells: Cells) -> Rows:
    """A part of the next table, for trying a change out."""
    yield "Task", "4 workers"
    for study in CURVES:
        ddp = study.tuned(cells)
        yield study.title, cells.gap(under(ddp, "demo"), ddp)


def chosen_on(cells: Cells) -> Rows:
    return _against_ddp(cells, CHOSEN_ON, "demo")


def held_out(cells: Cells) -> Rows:
    return _against_ddp(cells, HELD_OUT, "demo")


def mtdao(cells: Cells) -> Rows:
    return _against_ddp(cells, (*CHOSEN_ON, *HELD_OUT), "mtdao")


def runs_on_curve(cells: Cells, study: Study) -> tuple[Run | None, list[Run | None]]:
    ddp = study.tuned(cells)
    return ddp, [*(under(ddp, "demo", topk=topk) for topk in TOPKS), under(ddp, "demo", **EVERYTHING)]


def topk(cells: Cells) -> Rows:
    yield "Task", *(f"`topk={each}`" for each in TOPKS), "Everything"
    for study in CURVES:
        ddp, runs = runs_on_curve(cells, study)
        yield study.title, *(cells.gap(run, ddp) for run in runs)


def overlap(cells: Cells) -> Rows:
    yield "Task", "DeMo", "MT-DAO"
    for study in CURVES[:3]:
        ddp = study.tuned(cells)
        yield study.title, *(cells.gap(under(ddp, name, overlap=True), ddp) for name in ("demo", "mtdao"))


def local_muon(cells: Cells) -> Rows:
    yield "Task", "Against AdamW under DDP"
    for study in (TRANSFORMER, DENOISING):
        ddp = study.tuned(cells)
        yield study.title, cells.gap(under(ddp, "demo", update="local_muon"), ddp)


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


def long_runs(cells: Cells) -> Rows:
    yield "Method", "Workers", "Against DDP", "Saving"
    ddp = _long(cells, TRANSFORMER)
    for title, method, workers in (("MT-DAO", "mtdao", 4), ("MT-DAO", "mtdao", 16), ("DeMo", "demo", 4)):
        run = ddp and ddp.among(workers).under(method)
        yield title, str(workers), cells.gap(run, ddp), cells.saving(run)


def example(cells: Cells) -> Rows:
    """On real ranks, under Fabric."""
    yield "Method", "Loss", "Against DDP", "Saving"
    ddp = EXAMPLE.but(real=True)
    yield "DDP", cells.value(ddp), "", ""
    for title, run in (("DeMo", ddp.under("demo")), ("MT-DAO", ddp.under("mtdao"))):
        yield title, cells.value(run), cells.gap(run, ddp), cells.saving(run)


def large(cells: Cells) -> Rows:
    """It needs a GPU, so it runs only when it is named."""
    return _against_ddp(cells, [LARGE._replace(run=LARGE.run.but(device="cuda"))], "demo")


TABLES = (chosen_on, held_out, topk, mtdao, long_runs, other_optimizers, overlap, local_muon)
ON_REQUEST = (tuning, large, example)
