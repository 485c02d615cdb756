import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(BENCHMARKS))

import loss  # noqa: E402
from losses import in_turn, optimizers, real, stacked, tasks  # noqa: E402
from losses.runs import Results, Run, record  # noqa: E402
from losses.tables import Cells, markdown  # noqa: E402
from losses.tasks import TASKS, ConvNet  # noqa: E402

SMALL = Run(steps=9, workers=2, batch=2, width=32, layers=2, lr=0.02)
RUNS = [
    SMALL,
    SMALL.but(split=True, seed=1, optimizer="lion"),
    SMALL.under("demo"),
    SMALL.under("demo", beta=0.9, alpha=0.5).at(0.01),
    SMALL.under("demo", update="muon", overlap=True),
    SMALL.under("demo", preset="paper", transform="random", chunk=16),
    SMALL.under("demo", transform="identity").but(optimizer="sgd"),
    SMALL.under("mtdao"),
    SMALL.under("mtdao", sync_every=8, period_warmup=8, gain=1),
    SMALL.under("mtdao", sync_every=4, gain=4).but(optimizer="completep"),
    SMALL.under("mtdao", sync_every=4, overlap=True, wire="bf16"),
    SMALL.under("mtdao", sync_every=8, wire="compressed"),
    SMALL.under("mtdao", sync_every=4, base="muon"),
    SMALL.under("mtdao", preset="diloco", sync_every=2),
    SMALL.under("mtdao", preset="paper", betas=[0.5, 0.9], omegas=[0.3, 0.6], weights_every=4, momenta_every=[2, 3]),
]
if hasattr(torch.optim, "Muon"):
    RUNS += [SMALL.but(optimizer="muon").under(method) for method in ("demo", "mtdao")]


# The keys' bias has a gradient of pure rounding error, which a sign or a tiny epsilon turns into whole steps.
EPS = 1e-4


def flat(model):
    return torch.cat([param.detach().flatten() for name, param in model.named_parameters() if "qkv.bias" not in name])


def on_real_ranks(run):
    optimizers.EPS = EPS
    model, scores = real.train(run)
    return flat(model), scores


@pytest.fixture(scope="module")
def simulated():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizers, "EPS", EPS)
        return {run: stacked.train(run) for run in RUNS}


def distance(run, weights, others):
    """As a share of the way that the weights have come."""
    return (weights - others).norm() / (weights - flat(TASKS[run.task].model(run))).norm()


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_the_simulation_equals_real_ranks(ranks, simulated, run):
    weights, scores = ranks(2).run(on_real_ranks, run)[0]
    model, simulated_scores = simulated[run]
    assert distance(run, weights, flat(model)) < (0.05 if run.method == "demo" else 0.002)  # rounding flips signs
    assert simulated_scores == pytest.approx(scores, rel=1e-3)
    assert all(distance(run, weights, flat(simulated[other][0])) > 0.1 for other in RUNS if other != run)


def test_the_compressed_wire_is_simulated_over_several_averagings(ranks, monkeypatch):
    """Rounding can flip a pulse, and two such runs then part for good. A mistake would show with every seed."""
    monkeypatch.setattr(optimizers, "EPS", EPS)
    runs = (SMALL.under("mtdao", sync_every=2, wire="compressed").but(steps=6, seed=seed) for seed in range(1, 9))
    assert any(
        distance(run, ranks(2).run(on_real_ranks, run)[0][0], flat(stacked.train(run)[0])) < 1e-4 for run in runs
    )


DIGITS = Run("digits", steps=6, workers=2, batch=8, optimizer="sgd", lr=0.03)
IN_TURN = [DIGITS, DIGITS.under("demo"), DIGITS.under("demo").but(workers=3, optimizer="adamw", lr=0.003)]


def random_digits():
    """Any images show the equality, and these need no scikit-learn."""
    generator = torch.Generator().manual_seed(0)
    return torch.column_stack([16 * torch.rand(1300, 64, generator=generator), torch.arange(1300) % 10])


def with_dropout(train, run):
    def build(run):
        model = ConvNet()
        model.layers.insert(3, torch.nn.Dropout(0.3))
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TASKS["digits"], "_build", build)
        patch.setattr(tasks, "_digits", random_digits)
        model, scores = train(run)
    return flat(model), scores


@pytest.mark.parametrize("run", IN_TURN, ids=str)
def test_workers_in_turn_equal_real_ranks(ranks, run):
    weights, scores = ranks(run.workers).run(with_dropout, real.train, run)[0]
    simulated_weights, simulated_scores = with_dropout(in_turn.train, run)
    assert distance(run, weights, simulated_weights) < 1e-4
    assert simulated_scores == pytest.approx(scores, rel=1e-4)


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
    assert [cells.gap(run.at(lr), run.at(0.1)) for lr in (0.03, 0.3, 1)] == ["+25.0%", "diverged", "not run"]


def test_the_docs_show_the_kept_results():
    cells = Cells(Results(BENCHMARKS / "results" / "loss.jsonl"))
    pages = "".join(page.read_text(encoding="utf-8") for page in loss.PAGES)
    drawn = {name: markdown(table(cells)) for name, table in loss.TABLES.items()}
    shown = dict(re.findall(r"<!-- table: (\w+) -->\n((?:\|.*\n)*)", pages))
    assert shown == {name: table for name, table in drawn.items() if table.count("\n") > 2}


def test_quick_mode_fills_tables_from_real_and_simulated_runs():
    command = [sys.executable, BENCHMARKS / "loss.py", "--quick", "--cores", "4"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=600).stdout
    assert re.findall(r"^\| ([\w-]+) \|.*\d% \|", output, re.MULTILINE) == ["DeMo", "MT-DAO", "600"]
    assert "not run" not in output
