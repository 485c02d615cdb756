"""The start-up hook, and the packaging that puts it in place."""

import shutil
import sys
import zipfile

import pytest
from commands import ROOT, python, succeed

import _lightning_demo_hook


def test_installed_hook_is_the_checkouts():
    installed = python("import _lightning_demo_hook as hook; print(open(hook.__file__).read(), end='')", cwd="/")
    assert installed == (ROOT / "_lightning_demo_hook.py").read_text(), "it is a copy: run `pip install -e .` again"


def test_hook_imports_nothing():
    python(
        "import os, sys\n"
        f"sys.path.append({str(ROOT)!r})\n"
        "before = set(sys.modules)\n"
        "import _lightning_demo_hook\n"
        "_lightning_demo_hook.install()\n"
        "assert set(sys.modules) - before == {'_lightning_demo_hook'}",
        "-S",
    )


def test_import_registers_the_names_without_the_pth_file():
    python(
        f"import sys; sys.path += {[str(ROOT), *sys.path]!r}\n"
        "from lightning.pytorch.strategies import StrategyRegistry\n"
        "assert 'demo' not in StrategyRegistry\n"
        "import lightning_demo\n"
        "assert 'lightning_demo.strategies' not in sys.modules\n"
        "from lightning_fabric.strategies import STRATEGY_REGISTRY\n"
        "assert 'demo' in StrategyRegistry and 'demo_notebook' in STRATEGY_REGISTRY",
        "-S",
    )


def test_unrelated_packages_with_the_same_names_still_import(tmp_path):
    for name in ("accelerate", "accelerate/commands", "lightning_fabric", "transformers"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    for name in ("accelerate/commands/launch", "lightning_fabric/strategies", "transformers/trainer"):
        (tmp_path / f"{name}.py").write_text("VALUE = 1")
    python(
        "import importlib, importlib.util, pickle, pkgutil\n"
        "assert importlib.util.find_spec('accelerate').loader.is_package('accelerate')\n"
        "for name in 'accelerate.commands.launch', 'lightning_fabric.strategies', 'transformers.trainer':\n"
        "    module = importlib.reload(importlib.import_module(name))\n"
        "    assert module.VALUE == 1\n"
        "    assert type(module.__loader__).__name__ == type(module.__spec__.loader).__name__ == 'SourceFileLoader'",
        "-Werror",
        cwd=tmp_path,
    )


@pytest.mark.parametrize("hook", [None, "raise RuntimeError", "not python at all"])
def test_pth_file_is_silent_when_the_hook_is_broken(tmp_path, hook):
    shutil.copy(ROOT / "lightning_demo_hook.pth", tmp_path)
    if hook:
        (tmp_path / "_lightning_demo_hook.py").write_text(hook)
    assert python("import site; site.addsitedir('.')", "-S", cwd=tmp_path) == ""


def test_a_relative_path_in_the_switch_outlasts_a_change_of_directory(tmp_path):
    (tmp_path / "options.yaml").touch()
    code = "import os; os.chdir('/'); assert os.path.isfile(os.environ['LIGHTNING_DEMO'])"
    python(code, cwd=tmp_path, env={"LIGHTNING_DEMO": "options.yaml"})


def test_installing_twice_adds_one_finder():
    _lightning_demo_hook.install()
    _lightning_demo_hook.install()
    assert sum(type(finder).__module__ == "_lightning_demo_hook" for finder in sys.meta_path) == 1


def test_wheel_built_from_the_sdist_is_whole(tmp_path):
    succeed(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=ROOT)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source")
    succeed(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        tmp_path,
        cwd=next((tmp_path / "source").iterdir()),
    )
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        names = set(wheel.namelist())
    sources = {
        str(path.relative_to(ROOT))
        for package in ("lightning_demo", "accelerate_plugin")
        for path in (ROOT / package).rglob("*.py")
    }
    assert names >= {*sources, "lightning_demo_hook.pth", "_lightning_demo_hook.py", "lightning_demo/py.typed"}
