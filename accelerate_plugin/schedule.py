"""The schedulers of a hand-written loop that resumes on another number of processes.

A prepared scheduler moves once for each process at every step. That suits a loop over epochs on any number of
processes. A loop that counts steps multiplies its scheduler's length by that number, and then the saved position or
length is in other units than the run's. Where that can be seen, the units are made to match.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

from accelerate_plugin import patches
from accelerate_plugin.session import job_of
from lightning_demo.checkpoint.folders import write_atomically
from lightning_demo.job import schedules

_FILE = "demo_schedule.json"


class _PacedScheduler(AcceleratedScheduler):
    """It moves as often at each step as in the run that it was saved by."""

    pace: int

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not self.gradient_state.sync_gradients or any(each.step_was_skipped for each in self.optimizers):
            super().step(*args, **kwargs)  # which does not move it
            return
        for _ in range(self.pace):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):  # OneCycleLR raises
                self.scheduler.step(*args, **kwargs)


def write_plan(folder: str | Path, plan: dict[str, Any]) -> None:
    write_atomically(Path(folder, _FILE), lambda path: path.write_text(json.dumps(plan)))


def read_plan(folder: str | Path) -> dict[str, Any]:
    """Empty for a checkpoint of DDP or of an earlier release."""
    path = Path(folder, _FILE)
    return json.loads(path.read_text()) if path.exists() else {}


def loop_plan(accelerator: Any) -> dict[str, Any]:
    paces = [getattr(each, "pace", accelerator.num_processes) for each in _moved_by_each_process(accelerator)]
    return {"world_size": accelerator.num_processes, "paces": paces}


@contextmanager
def keeping_schedulers(accelerator: Any, folder: Callable[[], str | Path]) -> Iterator[None]:
    """Wrap the loading of a checkpoint."""
    prepared, now = _moved_by_each_process(accelerator), accelerator.num_processes
    built = [dict(_counts(each.state_dict())) for each in prepared]
    yield
    plan = read_plan(folder())
    before = plan["world_size"] if plan else _processes_seen(accelerator, folder())
    paces = plan.get("paces") or [before] * len(prepared)
    if before == now and all(pace == now for pace in paces):
        return
    kept = [_keep(*each, now) for each in zip(prepared, built, paces, strict=False)]
    is_scheduled = any("initial_lr" in each.param_groups[0] for each in patches.prepared_optimizers(accelerator))
    cause = f"The checkpoint comes from {before} processes and this run has {now}"
    if kept and all(kept):
        accelerator.print(
            f"On {now} processes, the scheduler keeps the learning rates that were planned for each step."
        )
    elif accelerator.is_main_process and kept:
        warnings.warn(
            f"{cause}, and a prepared scheduler moves once for each process at every step. The schedule now goes by"
            " samples, which is right if the loop counts epochs and the scheduler's length comes from the data loader"
            " before prepare(). Otherwise the learning rates leave their plan. To keep it, resume on as many processes"
            " as before. For later runs, count steps, and pass step_scheduler_with_optimizer=False to the Accelerator.",
            stacklevel=2,
        )
    elif accelerator.is_main_process and is_scheduled:
        warnings.warn(
            f"{cause}, which changes the number of steps in an epoch. If the loop or the scheduler goes by epochs, the"
            " learning rates leave their plan. To keep it, build the scheduler for the first run's number of steps,"
            " and end the loop at that step.",
            stacklevel=2,
        )


def _keep(prepared: Any, built: dict[str, int], pace: int, processes: int) -> bool:
    """If the script has built the scheduler for this number of processes, have it go on with the saved rates."""
    scheduler = prepared.scheduler
    if pace == getattr(prepared, "pace", processes):
        return True
    if isinstance(scheduler, LambdaLR):  # its length is this run's, and its position the saved run's
        steps, rest = divmod(scheduler.last_epoch, pace)
        if rest or schedules.gives_saved_rates(scheduler, steps * pace):
            return False
        if not schedules.gives_saved_rates(scheduler, steps * processes):
            return False
        scheduler.last_epoch = steps * processes
        return True
    saved = dict(_counts(scheduler.state_dict()))
    is_scaled = any(count > 1 and count * pace == saved.get(name, 0) * processes for name, count in built.items())
    if not is_scaled or any(schedules.lambda_schedulers([scheduler])):
        return False
    patches.change_class(prepared, _PacedScheduler)  # its length and its position are both the saved run's
    prepared.pace = pace
    return True


def _moved_by_each_process(accelerator: Any) -> list[Any]:
    return [
        each for each in patches.prepared_schedulers(accelerator) if each.step_with_optimizer and not each.split_batches
    ]


def _counts(state: Any, name: str = "") -> Iterator[tuple[str, int]]:
    """The integers in a scheduler's state. ``MultiStepLR`` has its milestones as keys."""
    if type(state) is int:
        yield name, state
    elif isinstance(state, Mapping):
        yield from _counts(list(state), f"{name}.keys")
        for key, value in state.items():
            yield from _counts(value, f"{name}.{key}")
    elif isinstance(state, list | tuple):
        for place, value in enumerate(state):
            yield from _counts(value, f"{name}.{place}")


def _processes_seen(accelerator: Any, folder: str | Path) -> int:
    """Each process leaves a file with its random state, though perhaps on its own node's disk."""
    numbers = [int(path.stem.rpartition("_")[2]) for path in Path(folder).glob("random_states_*.pkl")]
    job = job_of(accelerator)
    found = job.gather_if_all_arrive("a load", numbers) if job else [numbers]
    return max((number + 1 for each in found for number in each), default=accelerator.num_processes)
