"""``lightning-demo doctor``."""

import os
from collections.abc import Iterable

from lightning_demo.cli import installation
from lightning_demo.cli.findings import Finding
from lightning_demo.cli.quantities import BadInput
from lightning_demo.distributed import slurm

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
# In which Open MPI, MPICH and Intel MPI, and MVAPICH say how many processes they started.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_HOW_TO_LAUNCH = (
    "Start it as you would the job: `torchrun ... --no-python lightning-demo doctor`, or `srun lightning-demo doctor`."
)


def doctor(device: str | None, timeout: float) -> int:
    try:
        slurm.export_torch_variables()
    except RuntimeError as error:
        raise BadInput(str(error)) from None
    if os.environ.get("WORLD_SIZE", "1") == "1":
        _refuse_unconnected_processes()
        note = Finding("note", "ranks", f"Only one process is running. {_HOW_TO_LAUNCH}")
        findings = [*installation.check_versions(), *installation.check_hook(), note]
        return _report(findings, speaks=True, success="The installation is sound. No link or device was tested.")
    missing = [name for name in _PLACE if not os.environ.get(name, "").isdecimal()]
    missing += ["MASTER_ADDR"] * (not os.environ.get("MASTER_ADDR"))
    if missing:
        raise BadInput(f"WORLD_SIZE is set, but there is no usable {', '.join(missing)}. {_HOW_TO_LAUNCH}")

    from lightning_demo.cli.across_ranks import examine

    local_rank = int(os.environ["LOCAL_RANK"])
    return _report(examine(device, local_rank, timeout), speaks=local_rank == 0, success="All checks passed.")


def _refuse_unconnected_processes() -> None:
    """Each would pass by itself, with the link between them untested."""
    if slurm.tasks() > 1:
        raise BadInput(
            f"srun started {slurm.tasks()} tasks, but this one is in a job of one rank, so no link would be tested."
            " Run `srun lightning-demo doctor` with RANK, LOCAL_RANK and WORLD_SIZE unset, or give torchrun --nnodes."
        )
    for name in _MPI_SIZES:
        if os.environ.get(name, "1") not in ("", "1"):
            raise BadInput(
                f"{name} says that {os.environ[name]} processes were started, but nothing connects them, so no link"
                " would be tested. Set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each."
            )


def _report(findings: Iterable[Finding], speaks: bool, success: str) -> int:
    """Print each as it comes, so that the last line shows where a hang is. Returns the exit status."""
    failures = 0
    for finding in findings:
        failures += finding.status == "FAIL"
        if speaks or finding.status == "FAIL":
            print(finding, flush=True)
    if speaks:
        print(f"{failures} check{'s' * (failures > 1)} failed." if failures else success, flush=True)
    return int(failures > 0)
