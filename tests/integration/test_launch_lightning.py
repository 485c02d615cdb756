"""Whole scripts, with Lightning starting the ranks."""

import re
import sys

import pytest
from commands import EXAMPLES, SCRIPTS, python, succeed
from marks import mostly_slow, slow


@pytest.mark.parametrize(
    ("package", "strategy"),
    mostly_slow(
        [
            ("lightning.pytorch", "demo_spawn"),
            ("lightning.pytorch", "mtdao_notebook"),
            ("pytorch_lightning", "demo"),
            ("lightning.fabric", "mtdao"),
            ("lightning_fabric", "demo_spawn"),
        ],
        every=2,
    ),
)
def test_unmodified_script(warm_python, tmp_path, package, strategy):
    output = succeed(warm_python, SCRIPTS / "started_by_lightning.py", package, strategy, cwd=tmp_path)
    weights = dict(re.findall(r"rank (\w+) weights (\S+)", output))
    assert {"0", "1"} <= weights.keys()
    assert len(set(weights.values())) == 1
    assert (
        output.count(f"{'MT-DAO' if 'mtdao' in strategy else 'DeMo'} takes over AdamW")
        == output.count("4 steps, 2 workers")
        == 1
    )


@pytest.mark.parametrize(("devices", "is_fresh"), [(2, False), slow((2, True)), slow((1, False))])
def test_example(warm_python, tmp_path, devices, is_fresh):
    executable = sys.executable if is_fresh else warm_python
    output = succeed(executable, EXAMPLES / "train_lightning.py", "--steps=40", f"--devices={devices}", cwd=tmp_path)
    assert float(re.search(r"validation loss: (\S+)", output)[1]) < 3.3  # letter frequencies alone give 3.35
    assert "comm/savings" in output
    assert float(re.search(r"one packet\): (\S+)x", output)[1]) >= 100


def test_our_import_may_come_first_and_leaves_the_scripts_logger_alone(warm_python):
    python(
        "import lightning, lightning_utilities.core.rank_zero as messages\n"
        "from lightning_demo import CommSavings, DeMoStrategy\n"
        "assert messages.log.name.startswith('lightning.'), messages.log\n"
        "from pytorch_lightning import Trainer\n"
        "trainer = Trainer(strategy=DeMoStrategy(topk=3), callbacks=[CommSavings()], accelerator='cpu', logger=False)\n"
        "assert trainer.strategy._options.topk == 3",
        executable=warm_python,
    )


def test_the_environment_variable_replaces_ddp(warm_python, tmp_path):
    command = warm_python, SCRIPTS / "started_by_lightning.py", "lightning.pytorch", "auto"
    output = succeed(*command, cwd=tmp_path, env={"LIGHTNING_DEMO": "mtdao"})
    assert output.count("MT-DAO takes over AdamW") == output.count("4 steps, 2 workers") == 1
    assert "lightning-demo:" not in output
