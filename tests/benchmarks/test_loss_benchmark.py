"""benchmarks/loss.py: its simulated workers equal real ranks, and the docs show its results."""

import re

import loss
import pytest
import torch
from benchmark_scripts import BENCHMARKS, run_benchmark
from losses import real, simulated, tasks
from losses.runs import Results, Run, record
from losses.tables import NOT_RUN, Cells, markdown
from marks import mostly_slow
from torch.nn.utils import parameters_to_vector

SMALL = Run("shakespeare", steps=7, workers=2, batch=2, width=32, layers=1, lr=0.02)
IMAGES = Run("convnet", steps=5, workers=2, batch=4, optimizer="sgd", lr=0.03)
MUON = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch.optim.Muon")

PAIRS = [
    SMALL,
    SMALL.but(split=True, seed=1, optimizer="lion"),
    SMALL.under("demo"),
    SMALL.under("demo", beta=0.9, alpha=0.5, diagnostics=True),
    SMALL.under("demo", update="muon", overlap=True),
    SMALL.under("demo", preset="paper", transform="random", chunk=16),
    SMALL.under("demo", transform="identity").but(optimizer="sgd"),
    pytest.param(SMALL.under("demo").but(optimizer="muon"), marks=MUON),
    SMALL.under("mtdao", sync_every=3),
    SMALL.under("mtdao", sync_every=4, period_warmup=4, gain=1),
    SMALL.under("mtdao", sync_every=4, gain=4).but(optimizer="completep", width=64, layers=2),
    SMALL.under("mtdao", sync_every=3, overlap=True, wire="bf16"),
    SMALL.under("mtdao", sync_every=2, wire="compressed"),
    SMALL.under("mtdao", sync_every=4, base="muon"),
    SMALL.under("mtdao", preset="diloco", sync_every=2, diagnostics=True),
    SMALL.under("mtdao", preset="paper", betas=[0.5, 0.9], omegas=[0.3, 0.6], weights_every=4, momenta_every=[2, 3]),
    pytest.param(SMALL.under("mtdao", sync_every=3).but(optimizer="muon"), marks=MUON),
    IMAGES,
    IMAGES.under("demo"),
    IMAGES.under("mtdao", sync_every=2),
]


def random_images(part):
    """Any images show the equality, and these need no data set."""
    generator = torch.Generator().manual_seed(0)
    return torch.column_stack([torch.rand(500, 196, generator=generator), torch.arange(500) % 10])


def net_with_dropout(run):
    """Each worker then has random numbers of its own."""
    model = tasks.ConvNet()
    model.layers.insert(3, torch.nn.Dropout(0.3))
    return model


def trained(train, run):
    """How far each weight has moved, and the scores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as on a rank, since the number of threads changes the rounding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks.TASKS["convnet"], "_build", net_with_dropout)
        patch.setattr(tasks, "_labelled", random_images)
        initial, (model, scores) = tasks.TASKS[run.task].model(run), train(run)
    torch.set_num_threads(threads)
    return (parameters_to_vector(model.parameters()) - parameters_to_vector(initial.parameters())).detach(), scores


def on_real_ranks_and_simulated(ranks, run):
    return ranks(run.workers).run(trained, real.train, run)[0], trained(simulated.train, run)


@pytest.mark.parametrize("run", mostly_slow(PAIRS, every=3), ids=str)
def test_two_simulated_workers_equal_real_ranks_bit_for_bit(ranks, run):
    (real_change, real_scores), (change, scores) = on_real_ranks_and_simulated(ranks, run)
    assert change.norm() > 0
    assert torch.equal(change, real_change)
    assert scores == real_scores


@pytest.mark.parametrize("run", [IMAGES, IMAGES.under("demo"), IMAGES.under("mtdao", sync_every=2)], ids=str)
def test_three_simulated_workers_equal_real_ranks_but_for_the_order_of_a_sum(ranks, run):
    (real_change, real_scores), (change, scores) = on_real_ranks_and_simulated(ranks, run.but(workers=3))
    assert (change - real_change).norm() < 1e-4 * real_change.norm()
    assert scores == pytest.approx(real_scores, rel=1e-4)


def test_a_saving_counts_every_averaging_and_the_diagnostics_are_reported():
    scores = simulated.train(SMALL.under("mtdao", sync_every=3, diagnostics=True).but(clip=False))[1]
    # Seven gradients, against two averagings of the weights and both moments, and a last one of the weights.
    assert scores["saving"] == pytest.approx(7 / (2 * 3 + 1), rel=1e-3)
    assert 0 < scores["mtdao/cosine_mean_change"] < 1


def test_results_are_kept_and_a_tuned_run_waits_for_its_whole_grid(tmp_path):
    path, run = tmp_path / "results.jsonl", SMALL.under("mtdao", betas=(0.5, 0.9), omegas=(0.1, 0.2))
    record(path, run.at(0.1), {"loss": 2.0})
    record(path, run.at(0.3), {"loss": float("nan")})
    results = Results(path)
    assert results.tuned(run, (0.03, 0.1, 0.3)) is None
    assert list(results.missing) == [run.at(0.03)]
    record(path, run.at(0.03), {"loss": 2.5})
    cells = Cells(Results(path))
    assert cells.tuned(run, (0.3, 0.1, 0.03)) == run.at(0.1)
    assert [cells.gap(run.at(lr), run.at(0.1)) for lr in (0.03, 0.3, 1)] == ["+25.0%", "diverged", NOT_RUN]


def test_the_docs_show_the_kept_results():
    cells = Cells(Results(BENCHMARKS / "results" / "loss.jsonl"))
    pages = "".join(page.read_text(encoding="utf-8") for page in loss.PAGES)
    drawn = {name: markdown(table(cells)) for name, table in loss.TABLES.items() if name in loss.BY_DEFAULT}
    shown = dict(re.findall(r"<!-- table: (\w+) -->\n((?:\|.*\n)*)", pages))
    assert shown == {name: table for name, table in drawn.items() if table.count("\n") > 2}


@pytest.mark.slow
def test_quick_mode_fills_tables_from_real_and_simulated_runs():
    output = run_benchmark("loss", "--quick", "--cores", 4)
    assert re.findall(r"^\| ([\w-]+) \|.*\d% \|", output, re.MULTILINE) == [
        "DeMo",
        "MT-DAO",
        "Transformer",
        "Diffusion",
    ]
    assert NOT_RUN not in output


def test_every_class_is_scored(monkeypatch):
    labels = torch.arange(10000.0).div(1000, rounding_mode="floor").unsqueeze(1)
    monkeypatch.setattr(tasks, "_labelled", lambda part: labels)
    assert tasks.TASKS["convnet"].scores(torch.mean, Run("convnet", steps=400))["loss"] == pytest.approx(4.5)
