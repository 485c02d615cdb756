"""Adam's state under torch's names, for the rules that take Adam's steps in the compressor."""

from collections.abc import Mapping, Sequence
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from lightning_demo.compression.inputs import Moments, moment_dtype
from lightning_demo.methods.demo.parameter_ops import FirstMoment
from lightning_demo.methods.demo.second_moments import shared_of
from lightning_demo.ops.shards import own_rows
from lightning_demo.sync.params import Entry, Param, State

FIRST, SECOND = "exp_avg", "exp_avg_sq"


def moments_of(param: Param, entry: Entry, is_orthogonalized: bool) -> Moments:
    """They are made if there are none, and taken in if the script has put in its own."""
    weights, dtype = param.weights, moment_dtype(param.tensor.dtype)
    for name in (FIRST,) if is_orthogonalized else (FIRST, SECOND):
        moment = entry.get(name)
        if moment is None:
            entry[name] = torch.zeros(weights.shape, dtype=dtype, device=weights.device)
        elif not _is_usable(moment, weights):
            shard = own_rows(moment, param.tensor) if moment.shape == param.tensor.shape else moment
            entry[name] = torch.empty(weights.shape, dtype=dtype, device=weights.device).copy_(shard)
    return Moments(entry[FIRST]) if is_orthogonalized else Moments(entry[FIRST], entry[SECOND], shared_of(param, entry))


def gain_for(gain: float, beta2: float, count: int, steps: int) -> float:
    """Of a parameter's ``count`` gradients, all but the last ``steps`` were DDP's, whose moment needs no gain.

    >>> gain_for(4.0, 0.5, count=3, steps=3), gain_for(4.0, 0.999, count=9000, steps=1) < 1.01
    (4.0, True)
    """
    if count <= steps:
        return gain
    return sqrt(1 + (gain**2 - 1) * (1 - beta2**steps) / (1 - beta2**count))


def first_moment(
    values: Tensor | None, betas: Sequence[float], count: int, gain: float, steps: int
) -> FirstMoment | None:
    if values is None or not count:
        return None
    return FirstMoment(values, 1 - float(betas[0]) ** count, gain_for(gain, float(betas[1]), count, steps))


def adopt(foreign: Mapping[Tensor, Mapping[str, Any]], params: Sequence[Param]) -> State:
    """From the state of torch's Adam."""
    state: State = {}
    for param in params:
        theirs = foreign.get(param.tensor, {})
        if not (param.tensor.requires_grad and {FIRST, SECOND, "step"} <= theirs.keys()):
            continue
        if theirs[SECOND].shape != param.tensor.shape:
            raise ValueError(
                f"The optimizer state has a second moment of {list(theirs[SECOND].shape)} for a parameter of"
                f" {list(param.tensor.shape)}. Build the same model, and give the optimizer its parameters in the same"
                " order."
            )
        moments = {name: own_rows(theirs[name], param.tensor).clone() for name in (FIRST, SECOND)}
        state[param.tensor] = {"step": int(theirs["step"]), **moments}
    return state


def have_first_moment_only(params: Sequence[Param], state: State) -> dict[int, bool]:
    """By index, for the parameters that have a moment."""
    entries = {param.index: state.get(param.tensor, {}) for param in params}
    return {index: SECOND not in entry for index, entry in entries.items() if FIRST in entry or SECOND in entry}


def exported(params: Sequence[Param], state: State) -> dict[int, dict[str, Tensor]]:
    """As torch's Adam saves it, so that a checkpoint also resumes under DDP. The moments are not copies."""
    entries = {param.index: state.get(param.tensor, {}) for param in params if not param.is_sharded}
    return {
        index: {"step": torch.tensor(float(entry["step"]), dtype=torch.float32, device="cpu")}
        | {name: entry[name] for name in (FIRST, SECOND)}
        for index, entry in entries.items()
        if FIRST in entry and SECOND in entry
    }


def _is_usable(moment: Tensor, weights: Tensor) -> bool:
    is_plain = type(moment) is Tensor and moment.is_contiguous() and moment.dtype == moment_dtype(weights.dtype)
    return is_plain and (moment.device, moment.shape) == (weights.device, weights.shape)
