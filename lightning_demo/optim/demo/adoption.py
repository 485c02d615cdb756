"""Carrying on from the state of a torch optimizer."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.shards import first_row, is_dtensor, local


def adopt(foreign: Mapping[Tensor, Mapping[str, Any]], rule: Rule) -> dict[Tensor, Any]:
    """Adam's second moment becomes ours. Its momentum does not: ours is only what is yet to be sent."""
    state = {
        param: _from_adam(param, entry, rule.options.chunk)
        for param, entry in foreign.items()
        if rule.has_second_moment and param.requires_grad and param.numel() and {"exp_avg_sq", "step"} <= entry.keys()
    }
    if state:
        steps = max(entry["step"] for entry in state.values())
        warnings.warn(
            f"DeMo carries on from Adam's state at step {steps}: it keeps the second moment of {len(state)}"
            " parameter(s), and its momentum starts from zero.",
            stacklevel=2,
        )
    elif any(foreign.values()):
        warnings.warn("This optimizer state was not saved by DeMo, whose momentum starts from zero.", stacklevel=2)
    return state


def _from_adam(param: Tensor, entry: Mapping[str, Any], chunk: int) -> dict[str, Any]:
    squares, shard, step = entry["exp_avg_sq"], local(param), int(entry["step"])
    if squares.shape != param.shape:
        raise ValueError(
            f"The optimizer state has a second moment of {list(squares.shape)} for a parameter of {list(param.shape)}."
            " Build the same model, and give the optimizer its parameters in the same order."
        )
    if not shard.numel():
        return {"step": step}
    if is_dtensor(param) and not is_dtensor(squares):
        squares = squares.narrow(0, first_row(param), len(shard))
    tiling = Tiling.of(shard.shape, chunk)
    # On the CPU: the next step copies this rank's tiles into buffers on the parameters' device.
    tiles = torch.empty(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32, device="cpu")
    tiling.cut(tiling.by_rows(local(squares).detach().cpu()), tiles, torch.empty_like(tiles).view(-1))
    return {"step": step, "momentum": torch.zeros_like(tiles), "second_moment": tiles}
