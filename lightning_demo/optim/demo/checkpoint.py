"""DeMo's momentum in a checkpoint, by worker, parameter and tile. docs/checkpoints.md describes the format."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.state import buffer_names
from lightning_demo.optim.engine import OptimizerState


def save(rule: Rule, worker: int, params: Sequence[Tensor], state: OptimizerState) -> dict[str, Any]:
    entries = {index: state[param] for index, param in enumerate(params) if state.get(param)}
    own = {
        index: {"step": entry["step"], "tiles": {0: {name: entry[name] for name in buffer_names(rule)}}}
        for index, entry in entries.items()
    }
    return {"shapes": {index: list(params[index].shape) for index in entries}, "workers": {worker: own}}


def load(
    rule: Rule, indices: Sequence[int], sources: Sequence[Mapping[int, Any]], params: Sequence[Tensor]
) -> dict[Tensor, Any]:
    """The mean of the sources' state."""
    state = {}
    for index in indices:
        param, entries = params[index], [source[index] for source in sources]
        state[param] = {"step": max((entry["step"] for entry in entries), default=0)}
        tiling = Tiling.of(param.shape, rule.options.chunk)
        for name in buffer_names(rule):
            # On the CPU: the next step copies it into buffers on the parameters' device.
            mean = torch.zeros(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device="cpu")
            for entry in entries:
                mean += _join_runs(entry["tiles"], name, tiling, index).cpu()
            state[param][name] = mean.div_(max(len(entries), 1))
    return state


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


def check_settings(then: Mapping[str, Any], rule: Rule) -> None:
    now = rule.settings()
    changed = [name for name in ("chunk", "transform") if then[name] != now[name]]
    if (then["update"] == "adam") != rule.has_second_moment:
        changed.append("update")
    if changed:
        needed, given = (", ".join(f"{name}={side[name]!r}" for name in changed) for side in (then, now))
        raise ValueError(
            f"The DeMo checkpoint's momentum only makes sense with {needed}, but this run has {given}."
            " Use the checkpoint's settings, or load its weights alone."
        )
