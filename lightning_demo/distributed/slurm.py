"""``srun python train.py``, with no other launcher: SLURM's variables, turned into those that torch reads."""

import os
import re

_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself
_STEPS_PER_JOB = 10  # so that the first steps of neighbouring jobs get different ports too


def tasks() -> int:
    """How many processes ``srun`` started together with this one. It is 1 outside of ``srun``."""
    # A batch script and an interactive shell have a task's variables too, and are each a single process.
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and not _first_set(
        "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"
    )
    is_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    count = _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if is_batch_script or is_shell or not count or not _first_set("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"):
        return 1
    return _number(count)


def export_torch_variables() -> bool:
    """Set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for a task of ``srun``. Returns whether it is one.

    It leaves a process alone that has its place from a launcher, and keeps an address and a port that the user chose.

    Raises:
        RuntimeError: If SLURM's variables do not say enough. The message says what to set.
    """
    if (os.environ.get("RANK") and os.environ.get("LOCAL_RANK")) or tasks() == 1:
        return False
    place = {"RANK": _number("SLURM_PROCID"), "LOCAL_RANK": _number("SLURM_LOCALID"), "WORLD_SIZE": tasks()}
    for name, value in place.items():
        if os.environ.get(name, "").strip() not in ("", str(value)):
            raise RuntimeError(
                f"{name} is {os.environ[name]}, but srun's variables make it {value} for this task. Do not export"
                f" {name} in the batch script, where it is the same for all tasks."
            )
    found = {
        **place,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _first_node(),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or _port(),
    }
    if _first_set("SLURM_STEP_TASKS_PER_NODE"):
        found["LOCAL_WORLD_SIZE"] = _tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])[_number("SLURM_NODEID")]
    os.environ.update({name: str(value) for name, value in found.items()})
    return True


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _number(name: str) -> int:
    if not os.environ.get(name, "").strip().isdecimal():
        raise RuntimeError(
            f"srun started this process, but {name} does not hold a number. Pass SLURM's variables on to the script, or"
            " set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each task."
        )
    return int(os.environ[name])


def _first_node() -> str:
    """Task 0 runs there. A list looks like ``gpu[07-09,12],login1``."""
    name = _first_set("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if name is None:
        raise RuntimeError(
            "srun started this process, but SLURM_STEP_NODELIST does not say on which nodes. Set MASTER_ADDR to the"
            " name of the node that runs task 0."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ[name]).partition(",")[0]


def _port() -> int:
    """All tasks work out the same one, and jobs that share a node get different ones."""
    job, step = (_number(name) if _first_set(name) else 0 for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return _PORTS[(job * _STEPS_PER_JOB + step) % len(_PORTS)]


def _tasks_per_node(counts: str) -> list[int]:
    """
    >>> _tasks_per_node("8(x2),4")
    [8, 8, 4]
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
