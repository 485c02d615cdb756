"""Giving every worker the first one's values, where the headers show that they differ. All of it is collective."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.methods.mtdao.dispatch import checksums
from lightning_demo.methods.mtdao.state import ANCHOR, OUTER_STATE, buffer_of, entry_of, last_average
from lightning_demo.sync.params import Param, State


def shared_checksum(params: Sequence[Param], state: State) -> int:
    """Of what must be the same on every worker. Local."""
    shared = [last_average(param, state) for param in params]
    entries = [state.get(param.tensor, {}) for param in params]
    shared += [entry[name] for entry in entries for name in OUTER_STATE if name in entry]
    return int(checksums(shared).sum()) if shared else 0


def copy_rates(groups: Sequence[Any], rates: Sequence[float]) -> None:
    for group, lr in zip(groups, rates, strict=True):
        if group.get("lr") is not None:
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


def copy_anchors(params: Sequence[Param], state: State, topology: Topology) -> None:
    """Weights that have moved since the last averaging stay, and count as the worker's change."""
    copy_from_first_worker({param: last_average(param, state) for param in params}, topology, if_changed=True)
    for param in params:
        if state.get(param.tensor):
            entry_of(param, state)[ANCHOR].copy_(last_average(param, state))


def copy_outer_state(params: Sequence[Param], state: State, topology: Topology) -> None:
    for name in OUTER_STATE:
        tensors = {param: buffer_of(param, entry_of(param, state), name) for param in params}
        copy_from_first_worker(tensors, topology, if_changed=True)


def copy_writes(written: Sequence[Param], state: State, topology: Topology) -> bool:
    """Returns whether the script wrote different values on different workers. Each keeps its steps since then."""
    have_differed = False
    for is_sharded in (False, True):
        anchors = {param: entry_of(param, state)[ANCHOR] for param in written if param.is_sharded == is_sharded}
        if not anchors:
            continue
        replicas = topology.replicas_of(is_sharded)
        sums = replicas.all_gather(checksums(list(anchors.values())))
        for (param, anchor), differs in zip(anchors.items(), (sums != sums[0]).any(dim=0).tolist(), strict=True):
            if differs:
                param.weights.sub_(anchor)
                replicas.broadcast([anchor])
                param.weights.add_(anchor)
                have_differed = True
    return have_differed


def copy_from_first_worker(tensors: Mapping[Param, Tensor], topology: Topology, if_changed: bool = False) -> None:
    for is_sharded in (False, True):
        replicas = topology.replicas_of(is_sharded)
        alike = [tensor for param, tensor in tensors.items() if param.is_sharded == is_sharded and tensor.numel()]
        (replicas.broadcast_changed if if_changed else replicas.broadcast)(alike)
