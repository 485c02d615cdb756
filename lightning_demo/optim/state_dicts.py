"""An optimizer's ``state_dict`` and ``load_state_dict``, with its engine's state in them."""

import io
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_demo.ops import shards
from lightning_demo.optim import rank_parameters
from lightning_demo.optim.job_parts import job_parts_of
from lightning_demo.optim.migrations import migrated
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import Engine, Loaded, engine_of
from lightning_demo.sync.params import tensors_of
from lightning_demo.torch_patches import is_called_by_distributed_checkpoint, is_dtensor

StateDict = dict[str, Any]

_OWN = "optimizers"  # in an entry: the state dicts of the script's own optimizer, by worker and shard
_PACKED = "demo_rank_{}"  # in the first group, for torch.distributed.checkpoint
_EDITABLE = ("lr", "initial_lr", "weight_decay")  # a script may change these in a checkpoint before it loads it

_inside_state_dict_of: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def own_entry(optimizer: Optimizer) -> dict[str, Any]:
    """This rank's part of the checkpoint entry."""
    engine = engine_of(optimizer)
    if "state_dict" not in vars(optimizer):
        return _entry(engine)
    with _inside_state_dict(engine):
        theirs = shards.with_plain_tensors(type(optimizer).state_dict(optimizer))
    # In a list, so that merging the ranks' entries does not look inside.
    return {**_entry(engine), _OWN: {engine.topology.worker: {_shard_number(engine): [theirs]}}}


def own_state_dict(optimizer: Optimizer) -> StateDict:
    """With this rank's part alone, and past any wrapper that would wait for the other ranks."""
    engine, entry = engine_of(optimizer), own_entry(optimizer)
    if _OWN in entry:
        (of_optimizer,) = entry[_OWN][engine.topology.worker][_shard_number(engine)]
    else:
        of_optimizer = {"state": {}, "param_groups": _numbered_groups(optimizer)}
    return {**of_optimizer, checkpoint.KEY: {**entry, "partial": True}}


def _numbered_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    numbers = count()
    return [{**group, "params": [next(numbers) for _ in group["params"]]} for group in optimizer.param_groups]


def _entry(engine: Engine) -> dict[str, Any]:
    entry, rank = checkpoint.save(engine, job_parts_of(engine).extras(engine.steps)), engine.topology.world.rank
    own = rank_parameters.rank_parameters_of(engine.optimizer)
    saved = own.state_dict(engine.optimizer) if own else {}
    if saved:
        entry["ranks"] = {rank: {**entry["ranks"][rank], rank_parameters.KEY: saved}}
    return entry


def consolidate(optimizer: Optimizer) -> None:
    """Gather every worker's state on rank 0, for its next ``state_dict``. Call it on every rank."""
    engine = engine_of(optimizer)
    add_to_next_entry(optimizer, checkpoint.merge(engine.topology.world.gather_state(own_entry(optimizer))))


def add_to_next_entry(optimizer: Optimizer, entry: Mapping[str, Any]) -> None:
    """Unless the optimizer steps before its next ``state_dict``."""
    engine = engine_of(optimizer)
    job_parts_of(engine).set_gathered(entry, engine.steps)


def with_entry(state_dict: StateDict, entry: Mapping[str, Any], engine: Engine) -> StateDict:
    saved = checkpoint.merge([entry, job_parts_of(engine).take_gathered(engine.steps)])
    saved["partial"] = len(saved["ranks"]) < saved["num_ranks"] and "save" not in saved  # or the rest is in files
    whole = {**state_dict, checkpoint.KEY: saved}
    if not is_called_by_distributed_checkpoint():
        return whole
    # It takes whatever has the same name on all ranks to be the same, and wants some state for every parameter.
    packed, groups = io.BytesIO(), Optimizer.state_dict(engine.optimizer)["param_groups"]
    torch.save(whole, packed)
    groups[0][_PACKED.format(engine.topology.world.rank)] = packed.getvalue()
    return {"state": {key: {"step": engine.steps} for each in groups for key in each["params"]}, "param_groups": groups}


def completed(state_dict: StateDict, engine: Engine) -> StateDict:
    """Unpacked if it went through torch.distributed.checkpoint, with its rank files, and in today's format."""
    first_group = (state_dict.get("param_groups") or [{}])[0]
    packed = first_group.get(_PACKED.format(engine.topology.world.rank))
    if packed:
        state_dict = torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
    elif _PACKED.format(0) in first_group:
        raise ValueError(
            f"This state from torch.distributed.checkpoint has nothing for rank {engine.topology.world.rank}, and each"
            " worker needs its own. Call get_state_dict on every rank, without full_state_dict or"
            " broadcast_from_rank0."
        )
    if checkpoint.KEY in state_dict:
        entry = job_parts_of(engine).add_rank_files(state_dict[checkpoint.KEY])
        state_dict = {**state_dict, checkpoint.KEY: migrated(entry, state_dict.get("param_groups", ()), engine)}
    own = rank_parameters.rank_parameters_of(engine.optimizer)
    if own is not None:
        world, entry = engine.topology.world, state_dict.get(checkpoint.KEY, {})
        own.expect(rank_parameters.saved_for(world.rank, world.size, state_dict, entry), is_resume=not engine.steps)
    return state_dict


def install(engine: Engine, loaded: Loaded, saved: Mapping[str, Any] | None) -> None:
    """The last part of a load, which cannot fail."""
    loaded.install()
    world = engine.topology.world
    is_same_size = saved is not None and saved["num_ranks"] == world.size
    job_parts_of(engine).after_load(saved["ranks"].get(world.rank) if saved and is_same_size else None)


def theirs_in(state_dict: StateDict, engine: Engine) -> StateDict:
    """What the script's own optimizer saved on this worker or, failing that, on another."""
    rest = {name: value for name, value in state_dict.items() if name != checkpoint.KEY}
    by_worker, shard = state_dict.get(checkpoint.KEY, {}).get(_OWN, {}), _shard_number(engine)
    found = {worker: each[shard][0] for worker, each in sorted(by_worker.items()) if shard in each}
    if not found:
        return shards.with_dtensors(rest, tensors_of(engine.groups))
    theirs = found.get(engine.topology.worker) or list(found.values())[engine.topology.worker % len(found)]
    theirs = shards.with_dtensors(theirs, tensors_of(engine.groups))
    for group, edited in zip(theirs.get("param_groups", ()), rest.get("param_groups", ()), strict=False):
        group.update({name: edited[name] for name in _EDITABLE if name in edited})
    return theirs


def extend_state_dicts(optimizer: Optimizer, on_load: Callable[[Optimizer, StateDict], bool]) -> None:
    """For an optimizer that keeps its class. ``on_load`` may load a state dict itself, and then returns true.

    These are attributes of the instance, as many classes override the methods and never run torch's hooks.
    """
    reference = weakref.ref(optimizer)  # a cycle would keep the state after the script has dropped it

    def state_dict() -> StateDict:
        optimizer = _alive(reference)
        engine = engine_of(optimizer)
        if is_inside_state_dict(engine):
            return type(optimizer).state_dict(optimizer)
        entry = own_entry(optimizer)
        return with_entry(entry[_OWN][engine.topology.worker][_shard_number(engine)][0], entry, engine)

    def load_state_dict(state_dict: StateDict, *args: Any, **kwargs: Any) -> None:
        optimizer = _alive(reference)
        engine = engine_of(optimizer)
        if is_inside_state_dict(engine):
            type(optimizer).load_state_dict(optimizer, state_dict, *args, **kwargs)
            return
        state_dict = completed(state_dict, engine)
        if not on_load(optimizer, state_dict):
            saved = state_dict.get(checkpoint.KEY)
            loaded = checkpoint.load(state_dict, engine) if saved else None
            with _inside_state_dict(engine, is_inside=saved is not None):
                type(optimizer).load_state_dict(optimizer, theirs_in(state_dict, engine), *args, **kwargs)
            if loaded is not None:
                install(engine, loaded, saved)
            own = rank_parameters.rank_parameters_of(engine.optimizer)
            if own is not None:
                own.install(engine.optimizer)

    vars(optimizer).update(state_dict=state_dict, load_state_dict=load_state_dict)
    vars(optimizer)["consolidate_state_dict"] = lambda: consolidate(_alive(reference))


def _alive(reference: "weakref.ref[Optimizer]") -> Optimizer:
    optimizer = reference()
    assert optimizer is not None
    return optimizer


def _shard_number(engine: Engine) -> int:
    """Without shards, a worker's ranks all have the same state."""
    return next((shards.shard_number(each) for each in tensors_of(engine.groups) if is_dtensor(each)), 0)


def is_inside_state_dict(engine: Engine) -> bool:
    """Of a wrapper, which may call the optimizer's."""
    return engine in _inside_state_dict_of


@contextmanager
def _inside_state_dict(engine: Engine, is_inside: bool = True) -> Iterator[None]:
    if is_inside:
        _inside_state_dict_of.add(engine)
    try:
        yield
    finally:
        _inside_state_dict_of.discard(engine)
