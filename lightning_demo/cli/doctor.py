"""``lightning-demo doctor``."""

import os
from collections.abc import Iterable

from lightning_demo.cli import installation
from lightning_demo.cli.findings import Finding
from lightning_demo.cli.quantities import BadInput

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
_HOW_TO_LAUNCH = "Start it as you would the job: torchrun ... --no-python lightning-demo doctor"


def doctor(device: str | None, timeout: float) -> int:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        alone = Finding(
            "note", "ranks", f"Only one process is running, so no link or device was tried. {_HOW_TO_LAUNCH}"
        )
        return _report([*installation.check_versions(), *installation.check_hook(), alone], speaks=True)
    missing = [name for name in _PLACE if not os.environ.get(name, "").isdecimal()]
    if missing := missing + ["MASTER_ADDR"] * (not os.environ.get("MASTER_ADDR")):
        raise BadInput(f"WORLD_SIZE is set, but there is no usable {', '.join(missing)}. {_HOW_TO_LAUNCH}")

    from lightning_demo.cli.across_ranks import examine

    local_rank = int(os.environ["LOCAL_RANK"])
    return _report(examine(device, local_rank, timeout), speaks=local_rank == 0)


def _report(findings: Iterable[Finding], speaks: bool) -> int:
    """Print each as it comes, so that the last line shows where a hang is. Returns the exit status."""
    failures = 0
    for finding in findings:
        failures += finding.status == "FAIL"
        if speaks or finding.status == "FAIL":
            print(finding, flush=True)
    if speaks:
        print(f"{failures} check{'s' * (failures > 1)} failed." if failures else "All checks passed.", flush=True)
    return int(failures > 0)
