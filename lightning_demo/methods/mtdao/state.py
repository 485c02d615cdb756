"""A parameter's entry in the engine's ``state``.

An entry appears with the first gradient on any worker. Its tensors are shaped like this rank's shard:

- ``anchor``: the weights after the last averaging, the same on every worker;
- ``momentum_<j>`` and ``second_moment``;
- ``outer_momentum`` and ``error``, for the Nesterov outer step and the compressed wire;
- ``applied``: under an outer step, the part of this period's mean change that extra averagings have already applied;
- ``sent_<name>``: a quantity as it was when its averaging began, while that runs in the background.

``step`` counts this worker's gradients. ``unshared`` names the quantities that they changed since each was last
averaged. ``sending`` and ``sent_step`` are the same two, as of the start of a background averaging.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.rules import SECOND_MOMENT, WEIGHTS, MTDAORule
from lightning_demo.ops.shards import own_rows
from lightning_demo.sync.moments import FIRST_MOMENTS, SECOND_MOMENTS, EntryWithAliases, take_aliases
from lightning_demo.sync.params import Entry, Param, State

ANCHOR, OUTER_MOMENTUM, APPLIED, ERROR, SENT = "anchor", "outer_momentum", "applied", "error", "sent_"
OUTER_STATE = (OUTER_MOMENTUM, APPLIED)


class _Entry(EntryWithAliases):
    @property
    def readers(self) -> Mapping[str, Callable[[Entry], Tensor]]:  # type: ignore[override]
        names = dict.fromkeys(FIRST_MOMENTS, "momentum_0") | dict.fromkeys(SECOND_MOMENTS, SECOND_MOMENT)
        return {alias: partial(_copy_of, name) for alias, name in names.items() if dict.__contains__(self, name)}

    def __contains__(self, name: object) -> bool:
        is_alias = name in FIRST_MOMENTS or name in SECOND_MOMENTS
        return dict.__contains__(self, name) or (is_alias and name in self.readers)


def _copy_of(name: str, entry: Entry) -> Tensor:
    return entry[name].clone()


def absorb_aliases(rule: MTDAORule, param: Param, entry: Entry) -> None:
    """Take in the moments that the script has changed under torch's names."""
    for is_first, value in take_aliases(param.tensor, entry):
        names = [name for name in rule.moments(param.group) if is_first != (name == SECOND_MOMENT)]
        buffers = [buffer_of(param, entry, name) for name in names]
        for buffer in buffers if buffers and not torch.equal(buffers[0], value.to(buffers[0])) else ():
            buffer.copy_(value)


def sync_state(entry: Entry) -> Entry:
    """What keeps the workers together, and so must outlive a script's reset of the optimizer."""
    return {
        name: value for name, value in entry.items() if name.startswith((ANCHOR, *OUTER_STATE, ERROR, SENT, "sending"))
    }


def entry_of(param: Param, state: State) -> Entry:
    """It is made if there is none, and follows a parameter that has been moved or cast."""
    entry, weights = state.get(param.tensor, {}), param.weights
    if not isinstance(entry, _Entry):
        state[param.tensor] = entry = _Entry(entry)
    if ANCHOR not in entry:
        entry.update({"step": 0, "unshared": (), **entry, ANCHOR: weights.clone()})
    elif (entry[ANCHOR].device, entry[ANCHOR].dtype) == (weights.device, weights.dtype):
        return entry
    for name, value in entry.items():
        if isinstance(value, Tensor):
            entry[name] = value.to(weights.device, _dtype_of(param, name))
    return entry


def buffer_of(param: Param, entry: Entry, name: str) -> Tensor:
    """The weights, or a tensor of the entry that starts from zero."""
    if name == WEIGHTS:
        return param.weights
    if name not in entry:
        entry[name] = new_buffer(param, name)
    return entry[name]


def new_buffer(param: Param, name: str) -> Tensor:
    return torch.zeros_like(param.weights, dtype=_dtype_of(param, name))


def anchors_of(params: Sequence[Param], state: State) -> dict[Param, Tensor]:
    return {param: entry_of(param, state)[ANCHOR] for param in params if ANCHOR in state.get(param.tensor, ())}


def drop_pending(entry: Entry) -> None:
    """The script has written the weights, so nothing that was still to arrive may be added to them."""
    for name in (*OUTER_STATE, ERROR):
        entry.pop(name, None)


def last_average(param: Param, state: State) -> Tensor:
    """A worker that has not stepped the parameter since its last averaging still holds it in the weights."""
    has_moved = WEIGHTS in state.get(param.tensor, {}).get("unshared", ())
    return entry_of(param, state)[ANCHOR] if has_moved else param.weights


def adopt(rule: MTDAORule, param: Param, foreign: Mapping[str, Any]) -> Entry | None:
    """The moments and their count from the state of torch's Adam, SGD or Muon, or ``None`` if it is of no use."""

    def read(name: str) -> Tensor | None:
        value = foreign.get(name)
        is_usable = isinstance(value, Tensor) and value.is_floating_point() and value.shape == param.tensor.shape
        return new_buffer(param, name).copy_(own_rows(foreign[name], param.tensor)) if is_usable else None

    def momenta(average: Tensor, beta: float, count: int) -> Entry:
        """A short average is only the latest part of a long one. At full weight, its noise would last as long."""
        shares = ((1 - rule.decay(name, param.group, count + 1)) / max(1 - beta, 1e-12) for name in rule.momenta)
        return {"step": count} | {
            name: average * min(share, 1) for name, share in zip(rule.momenta, shares, strict=True)
        }

    if rule.base == "sgdm" or (rule.base == "muon" and "momentum_buffer" in foreign):
        buffer = read("momentum_buffer")
        if buffer is None:
            return None
        if rule.follows_sgd:
            return {"step": 1, rule.momenta[0]: buffer}
        beta = float(param.group.get("momentum", 0.9))
        count = round(1 / max(1 - beta, 1e-3))  # these keep no count, so take the length of their memory
        return momenta(buffer if rule.family == "muon" else buffer * (1 - beta), beta, count)  # SGD's is a sum

    first, second = read("exp_avg"), read("exp_avg_sq")
    count = int(foreign.get("step", 0))
    if first is None or second is None or not count:
        return None
    beta1, beta2 = map(float, param.group.get("betas", (0.9, 0.999)))
    first /= 1 - beta1**count
    second /= 1 - beta2**count
    if rule.base == "adopt":
        first /= second.sqrt().clamp_(min=rule.eps(param.group))
    return momenta(first, beta1, count) | ({SECOND_MOMENT: second} if rule.has_second_moment else {})


def _dtype_of(param: Param, name: str) -> torch.dtype:
    return param.tensor.dtype if name in (ANCHOR, SENT + WEIGHTS) else param.working_dtype
