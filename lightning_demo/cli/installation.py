"""Whether the versions fit, and whether a script that imports nothing of ours gets the flag."""

import os
import subprocess
import sys
from importlib import metadata

from packaging.version import Version

from lightning_demo.cli.findings import Finding, verdict
from lightning_demo.options.job import LAUNCH_VARIABLE
from lightning_demo.versions import SUPPORTED, VERSION

_OPTIONAL = ("transformers",)
_PATIENCE_SECONDS = 600  # a first import from a network disk is slow

_HOOK = "import sys; sys.exit('_lightning_demo_hook' not in sys.modules)"
_NO_HOOK = (
    f"{sys.executable} does not run lightning_demo_hook.pth when it starts. Install the package into that Python with"
    " pip (PYTHONPATH is not enough), or put `import lightning_demo` at the top of the script."
)
_FRONT_ENDS = {
    "Lightning": (
        'strategy="demo" and strategy="mtdao" are registered',
        """
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry
for registry in (StrategyRegistry, STRATEGY_REGISTRY):
    registry.get("demo"), registry.get("mtdao")
""",
    ),
    "Accelerate": (
        "accelerate launch takes --config and demo_config",
        """
from accelerate.commands.launch import launch_command_parser
launch_command_parser().parse_args(["--config=demo.yaml", "train.py"])
import accelerate_plugin.worker
""",
    ),
}


def versions() -> dict[str, str]:
    found = {"lightning-demo": VERSION}
    for package in SUPPORTED:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def check_versions() -> list[Finding]:
    found, findings = versions(), [Finding("ok", "lightning-demo", VERSION)]
    for package, (oldest, newest) in SUPPORTED.items():
        version, fix = found.get(package), f"pip install '{package}>={oldest},<={newest}'"
        if version is None:
            findings += [] if package in _OPTIONAL else [Finding("FAIL", package, f"It is not installed: {fix}")]
        elif _release(version) < _release(oldest):
            findings.append(
                Finding("note" if package in _OPTIONAL else "FAIL", package, f"{version} is too old: {fix}")
            )
        elif _release(version) > _release(newest):
            findings.append(Finding("note", package, f"{version} is newer than {newest}, the last that was tested"))
        else:
            findings.append(Finding("ok", package, version))
    return findings


def check_hook() -> list[Finding]:
    """In fresh interpreters: this one has imported the package, which installs the hook by itself."""
    if _failure_of(_HOOK):
        return [Finding("FAIL", "start-up hook", _NO_HOOK)]
    front_ends = [verdict(name, _failure_of(code), success) for name, (success, code) in _FRONT_ENDS.items()]
    return [Finding("ok", "start-up hook", "Python runs it"), *front_ends]


def _failure_of(code: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != LAUNCH_VARIABLE}
    try:
        result = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"Python did not get through the imports in {_PATIENCE_SECONDS} s."
    last_line = result.stderr.strip().rpartition("\n")[2]
    return (last_line or f"Python ended with status {result.returncode}.") if result.returncode else ""


def _release(version: str) -> Version:
    """Without a local or pre-release part, so that 2.13.0+cpu and 2.13.0a0 count as 2.13.0."""
    return Version(Version(version).base_version)
