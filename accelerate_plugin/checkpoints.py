"""Each rank's momentum in a checkpoint folder.

Accelerate and the Trainer write rank 0's optimizer alone. Every other rank adds a file beside it, with no
collective, so a script that saves on the main process only does not hang.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accelerate_plugin.private import prepared_optimizers
from accelerate_plugin.session import require_session
from lightning_demo.optim import checkpoint

_TOTALS_FILE = "demo_savings.pt"


def _worker_file(folder: str | Path, number: int, worker: int | str) -> Path:
    return Path(folder, f"demo_optimizer_{number}_worker_{worker}.pt")


def save_workers(accelerator: Any, folder: str | Path) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    if accelerator.is_local_main_process:
        _write(require_session(accelerator).savings.totals(), Path(folder, _TOTALS_FILE), accelerator)
    if accelerator.process_index:
        for number, optimizer in enumerate(prepared_optimizers(accelerator)):
            path = _worker_file(folder, number, accelerator.process_index)
            _write(optimizer.state_dict()[checkpoint.KEY], path, accelerator)


def _write(item: Any, path: Path, accelerator: Any) -> None:
    # A job that is killed while saving must not leave half a file under the real name.
    partial_path = path.with_name(f".{path.name}.{accelerator.process_index}.partial")
    torch.save(item, partial_path)
    os.replace(partial_path, path)


@contextmanager
def loading_workers(accelerator: Any, folder: Callable[[], str | Path]) -> Iterator[None]:
    """While the framework loads the optimizers, add the ranks' files to what it read."""

    def add_files(number: int, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        if (saved := state_dict.get(checkpoint.KEY)) is None:
            return state_dict
        # With another number of workers, each starts from the mean of them all.
        is_resized = saved["num_workers"] != accelerator.num_processes
        workers = dict(saved["workers"])
        for worker in range(saved["num_workers"]) if is_resized else [accelerator.process_index]:
            path = _worker_file(folder(), number, worker)
            if worker not in workers and path.exists():
                own = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                if (own["step"], own["num_workers"]) == (saved["step"], saved["num_workers"]):
                    workers |= own["workers"]
                else:
                    warnings.warn(
                        f"{path} is left over from another save (step {own['step']}, not {saved['step']}), and is"
                        " ignored. Call save_state on every rank.",
                        stacklevel=2,
                    )
        return {**state_dict, checkpoint.KEY: {**saved, "workers": workers}}

    with ExitStack() as hooks:
        for number, optimizer in enumerate(prepared_optimizers(accelerator)):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(partial(add_files, number)))
        yield
    if (totals := Path(folder(), _TOTALS_FILE)).exists():
        require_session(accelerator).savings.restore(torch.load(totals, weights_only=True))
