"""DeMo's entry in an optimizer's ``state_dict``. docs/checkpoints.md describes the format."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo.engine import Engine
from lightning_demo.optim.demo.state import OptimizerState, buffer_names

KEY = "demo"
VERSION = 1
# Left in the first parameter group, which is all that another optimizer keeps of our checkpoint.
MARK = "saved_by_demo"


def save(engine: Engine, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
    """The entry with this worker's state alone. As in torch's own state dicts, the tensors are not copies."""
    engine.settle()
    entries = {index: state[param] for index, param in enumerate(params) if state.get(param)}
    names = buffer_names(engine.rule)
    own = {
        index: {"step": entry["step"], "tiles": {0: {name: entry[name] for name in names}}}
        for index, entry in entries.items()
    }
    return {
        "version": VERSION,
        "step": engine.steps,
        "settings": engine.rule.settings(),
        "shapes": {index: list(params[index].shape) for index in entries},
        "num_workers": engine.link.workers,
        "workers": {engine.link.worker: own},
    }


def load(state_dict: Mapping[str, Any], engine: Engine, params: Sequence[Tensor]) -> tuple[int, dict[Tensor, Any]]:
    """The step and this worker's ``optimizer.state``. Changes nothing, so a refusal leaves the optimizer whole."""
    if (saved := state_dict.get(KEY)) is None:
        if state_dict["state"]:
            warnings.warn(
                "This optimizer state was not saved by DeMo. Its learning rates are restored, and DeMo's momentum"
                " starts from zero.",
                stacklevel=2,
            )
        return 0, {}
    _check_compatible(saved, engine, params)
    sources = _choose_sources(saved, engine) if saved["shapes"] else []
    state = {}
    for index in saved["shapes"]:
        param, entries = params[index], [source[index] for source in sources]
        state[param] = {"step": max((entry["step"] for entry in entries), default=0)}
        tiling = Tiling.of(param.shape, engine.rule.options.chunk)
        for name in buffer_names(engine.rule):
            # On the CPU: the next step copies it into buffers on the parameters' device.
            mean = torch.zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device="cpu")
            for entry in entries:
                mean += _join_runs(entry["tiles"], name, tiling, index).cpu()
            state[param][name] = mean.div_(max(len(entries), 1))
    return saved["step"], state


def _join_runs(runs: Mapping[int, Mapping[str, Tensor]], name: str, tiling: Tiling, index: int) -> Tensor:
    parts, next_tile = [], 0
    for first_tile in sorted(runs):
        if first_tile == next_tile:
            parts.append(runs[first_tile][name])
            next_tile += len(parts[-1])
    if next_tile != tiling.tiles:
        raise ValueError(
            f"The DeMo checkpoint is incomplete: it has tiles up to {next_tile} of parameter {index}'s"
            f" {tiling.tiles}. Resume from another checkpoint."
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _choose_sources(saved: Mapping[str, Any], engine: Engine) -> list[Mapping[int, Any]]:
    """The saved workers whose mean this worker starts from."""
    workers, link = saved["workers"], engine.link
    if saved["num_workers"] != link.workers:
        warnings.warn(
            f"The DeMo checkpoint comes from {saved['num_workers']} workers and this run has {link.workers}. Each"
            f" starts from the mean momentum of the {len(workers)} that were saved.",
            stacklevel=2,
        )
        return [workers[worker] for worker in sorted(workers)]
    if link.worker not in workers:
        warnings.warn(
            f"The DeMo checkpoint has no momentum for rank {link.worker}, which starts from zero: training goes on,"
            " but not bit-exactly. To keep it, save on every rank (with a plain DeMo optimizer, call"
            " consolidate_state_dict() on every rank before state_dict()).",
            stacklevel=2,
        )
        return []
    return [workers[link.worker]]


def _check_compatible(saved: Mapping[str, Any], engine: Engine, params: Sequence[Tensor]) -> None:
    if saved["version"] > VERSION:
        raise ValueError(
            f"The DeMo checkpoint has format version {saved['version']}, and this release reads up to {VERSION}."
            " Upgrade lightning-demo."
        )
    then, now = saved["settings"], engine.rule.settings()
    changed = [name for name in ("chunk", "transform") if then[name] != now[name]]
    if (then["update"] == "adam") != engine.rule.has_second_moment:
        changed.append("update")
    if changed:
        needed, given = (", ".join(f"{name}={side[name]!r}" for name in changed) for side in (then, now))
        raise ValueError(
            f"The DeMo checkpoint's momentum only makes sense with {needed}, but this run has {given}."
            " Use the checkpoint's settings, or load its weights alone."
        )
    for index, shape in saved["shapes"].items():
        found = list(params[index].shape) if index < len(params) else "absent"
        if found != list(shape):
            raise ValueError(
                f"Parameter {index} is {list(shape)} in the DeMo checkpoint but {found} in this optimizer."
                " Build the same model, and give the optimizer its parameters in the same order."
            )
