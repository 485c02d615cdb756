"""MT-DAO's state in a checkpoint, by worker, parameter and first row. docs/contributing.md describes the format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.rules import WEIGHTS, MTDAORule
from lightning_demo.methods.mtdao.state import ANCHOR, OUTER_STATE, SENT, new_buffer
from lightning_demo.ops import shards
from lightning_demo.ops.reductions import checksum
from lightning_demo.sync.checkpoint import require_same_settings
from lightning_demo.sync.params import Entry, Param, State

Worker = Mapping[int, Any]  # one worker's saved entries, by parameter

_SHARED = (ANCHOR, *OUTER_STATE)  # the same on every worker
_WEIGHTS = (WEIGHTS, SENT + WEIGHTS)


class LoadedWeights(NamedTuple):
    """A worker's own weights from a checkpoint that was saved between two averagings."""

    own: Tensor
    stand_ins: frozenset[int]  # checksums. A parameter with any other has been overwritten on purpose

    def are_replaced_by(self, weights: Tensor) -> bool:
        return int(checksum(weights)) in self.stand_ins


def save(params: Sequence[Param], state: State, set_aside: Mapping[int, Tensor], with_weights: bool) -> dict[int, Any]:
    """This rank's part of its worker's entries. ``set_aside`` has its own weights where the model holds others."""
    saved = {}
    for param in params:
        entry = state.get(param.tensor)
        if not entry:
            continue
        if ANCHOR not in entry:  # adopted state has none until it is used, as the model may be loaded after it
            entry = {**entry, ANCHOR: param.weights.clone()}
        run: dict[str, Any] = {name: value for name, value in entry.items() if isinstance(value, Tensor)}
        if with_weights:
            run[WEIGHTS] = set_aside.get(param.index, param.weights).to("cpu", copy=True)
            run["checksum"] = int(checksum(param.weights))
        counts = {name: value for name, value in entry.items() if name not in run}
        saved[param.index] = {**counts, "rows": {shards.first_row(param.tensor): run} if param.weights.numel() else {}}
    return saved


def load(params: Sequence[Param], workers: Mapping[int, Worker], sources: Sequence[Worker]) -> State:
    """The mean of the sources' state. An entry holds the worker's own weights too, until :func:`take_weights`."""
    state = {}
    for param in params:
        known = [workers[worker][param.index] for worker in sorted(workers) if param.index in workers[worker]]
        if known:
            state[param.tensor] = _load_entry(param, known[0], [source.get(param.index) for source in sources])
    return state


def take_weights(
    params: Sequence[Param], workers: Mapping[int, Worker], state: State, is_fresh: bool
) -> dict[int, LoadedWeights]:
    """The model may be loaded before or after the optimizer, from any worker's weights.

    In mid-run the script may also load the optimizer alone. The weights that it has then are not replaced.
    """
    loaded = {}
    for param in params:
        if WEIGHTS in state.get(param.tensor, ()):
            runs = [run for each in workers.values() for run in each.get(param.index, {"rows": {}})["rows"].values()]
            stand_ins = {run["checksum"] for run in runs if "checksum" in run}
            stand_ins.add(int(checksum(state[param.tensor][ANCHOR])))
            stand_ins |= {int(checksum(param.weights))} if is_fresh else set()
            loaded[param.index] = LoadedWeights(state[param.tensor].pop(WEIGHTS), frozenset(stand_ins))
    return loaded


def check_settings(then: Mapping[str, Any], rule: MTDAORule) -> None:
    def meaning(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"base": settings["base"], "len(betas)": settings["betas"] and len(settings["betas"])}

    require_same_settings("MT-DAO", meaning(then), meaning(rule.settings()))


def _load_entry(param: Param, first: Mapping[str, Any], sources: Sequence[Mapping[str, Any] | None]) -> Entry:
    """A source is ``None`` if that worker never had a gradient, and so is still at the anchor."""
    present = [source for source in sources if source is not None]
    entry: Entry = {"step": 0, "unshared": ()}
    for source in present:
        for name in source.keys() & {"step", "sent_step"}:
            entry[name] = max(entry.get(name, 0), source[name])
        for name in source.keys() & {"unshared", "sending"}:
            entry[name] = tuple(sorted({*entry.get(name, ()), *source[name]}))

    for name in dict.fromkeys([ANCHOR, *(name for source in (first, *present) for name in _names(source))]):
        holders = [source for source in present if name in _names(source)]
        if name in _SHARED:
            terms = [_own_rows(param, (holders or [first])[0], name)]
        else:
            terms = [_own_rows(param, holder, name) for holder in holders]
        if name in _WEIGHTS and len(holders) < len(sources):
            terms += [_own_rows(param, first, ANCHOR)] * (len(sources) - len(holders))
        if terms:
            mean = (
                terms[0]
                if len(terms) == 1
                else sum(t.to(torch.promote_types(t.dtype, torch.float32)) for t in terms) / len(terms)
            )
            target = torch.empty_like(param.weights, device="cpu") if name == WEIGHTS else new_buffer(param, name)
            entry[name] = target.copy_(torch.as_tensor(mean))
    return entry


def _names(source: Mapping[str, Any]) -> list[str]:
    return [name for run in source["rows"].values() for name in run if name != "checksum"]


def _own_rows(param: Param, source: Mapping[str, Any], name: str) -> Tensor:
    """This rank's shard, from runs of rows that may have been cut elsewhere."""
    if not param.weights.numel():
        return param.weights.cpu()
    row = shards.first_row(param.tensor)
    stop, parts = row + len(torch.atleast_1d(param.weights)), []
    for start, run in sorted(source["rows"].items()):
        rows = torch.atleast_1d(run[name])
        if start <= row < min(start + len(rows), stop):
            parts.append(rows[row - start : stop - start].cpu())
            row += len(parts[-1])
    if row != stop:
        raise ValueError(
            f"The MT-DAO checkpoint is incomplete: it lacks row {row} of parameter {param.index}. A sharded model must"
            " be saved on every rank. Resume from another checkpoint, or load the weights alone."
        )
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).reshape(param.weights.shape)
