"""The part of a job's state that a joining rank takes from the rank in its place of another worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.distributed.elastic.communicator import ElasticCommunicator
from lightning_demo.distributed.serialization import Keys, to_tree
from lightning_demo.distributed.topology import Topology
from lightning_demo.membership.offers import Need, digest, filled, has_unsent
from lightning_demo.ops.shards import local
from lightning_demo.optim.state_dicts import own_state_dict
from lightning_demo.sync.checkpoint import KEY
from lightning_demo.sync.engine import Engine, engine_of
from lightning_demo.sync.params import tensors_of
from lightning_demo.torch_patches import persistent_buffers

_MOST_ELEMENTS_OF_A_COUNT = 8  # a tensor this small may be a step count or a rate, which must be the present one
_SETTINGS = ("lr", "betas", "momentum", "weight_decay")


class HasState(Protocol):
    topology: Topology
    optimizers: list[Optimizer]

    @property
    def modules(self) -> Sequence[Module]: ...
    @property
    def engines(self) -> list[Engine]: ...


def describe(job: HasState) -> dict[str, Any]:
    """What a joining rank must have in common with the job."""
    described: dict[str, Any] = {name: f"{list(each.shape)} {each.dtype}" for name, each in _parameters(job)}
    for number, optimizer in enumerate(job.optimizers):
        rule, name = engine_of(optimizer).rule, f"optimizer {number}"
        described[name] = type(optimizer).__name__, rule.settings()[rule.options.rule_option]
        described[f"the size of each group of {name}"] = [len(each["params"]) for each in optimizer.param_groups]
        for setting in optimizer.defaults.keys() & _SETTINGS:
            described[f"{setting} of {name}"] = str(optimizer.defaults[setting])
    return described


def take_state(job: HasState) -> dict[str, Any]:
    """Nothing is copied. Local."""
    buffers = {
        f"{at}.{name}": each for at, module in enumerate(job.modules) for name, each in persistent_buffers(module)
    }
    ranks = cast(ElasticCommunicator, job.topology.world).ranks
    return {
        "weights": {name: local(param).detach() for name, param in _parameters(job)},
        "trains": [name for name, param in _parameters(job) if param.requires_grad],
        "buffers": buffers,
        "optimizers": list(map(own_state_dict, job.optimizers)),
        "ranks": ranks,
        "rank": ranks[job.topology.world.rank],
    }


def needs(job: HasState, shared: Need) -> Callable[[Keys, Tensor], Need]:
    """``shared`` is for what the steps change and all workers have in common, such as the weights.

    What a worker has yet to send stays with it, and its moments need not be the latest.
    """
    trained = {param for optimizer in job.optimizers for param in tensors_of(optimizer.param_groups)}
    changing = {name for name, param in _parameters(job) if param in trained and param.requires_grad}
    roles = [(engine.profile(), _weight_copies(engine)) for engine in job.engines]

    def need(keys: Keys, tensor: Tensor) -> Need:
        if keys[0] != "optimizers":
            return shared if keys[0] == "weights" and keys[1] in changing else "exact"
        profile, weight_copies = roles[keys[1]]
        is_ours = keys[2:4] == (KEY, "workers")
        if is_ours and keys[-1] in profile.unsent_state:
            return "zeros"
        if keys[-1] in (profile.shared_state if is_ours else weight_copies):
            return shared
        is_moment = is_ours or "state" in keys
        return "recent" if is_moment and tensor.numel() > _MOST_ELEMENTS_OF_A_COUNT else "exact"

    return need


def held_tensors(job: HasState) -> dict[str, Tensor]:
    """By digest: what this rank need not be sent."""
    held, need = {}, needs(job, "exact")

    def note(keys: Keys, tensor: Tensor) -> None:
        if need(keys, tensor) == "exact":
            held[digest(tensor)] = tensor

    to_tree(take_state(job), note, is_strict=False)
    return held


@torch.no_grad()
def load_state(job: HasState, state: Mapping[str, Any]) -> None:
    """The job's topology must be the one of the rank that it comes from."""
    trains = set(state["trains"])
    for name, param in _parameters(job):
        local(param).copy_(state["weights"][name])
        param.requires_grad_(name in trains)
    for name, value in state["buffers"].items():
        number, _, path = name.partition(".")
        owner, _, attribute = path.rpartition(".")
        module = job.modules[int(number)].get_submodule(owner)
        own = getattr(module, attribute, None)
        if isinstance(own, Tensor) and own.shape == value.shape:
            own.copy_(value)
        else:  # the script has resized it
            module.register_buffer(attribute, value.to(next(job.modules[0].parameters()).device))
    for optimizer, saved in zip(job.optimizers, state["optimizers"], strict=True):
        _forget_unsent_state(saved)
        groups = filled(saved["param_groups"], optimizer.param_groups)
        optimizer.load_state_dict(filled({**saved, "param_groups": groups}, None))
        engine_of(optimizer).connect(job.topology)


def _parameters(job: HasState) -> Iterator[tuple[str, Tensor]]:
    for number, module in enumerate(job.modules):
        for name, param in module.named_parameters():
            yield f"parameter {name} of model {number}", param


def _weight_copies(engine: Engine) -> set[str]:
    return {name for traits in (engine.own.traits if engine.own else ()) for name in traits.weight_copies}


def _forget_unsent_state(item: Any) -> None:
    """A parameter whose state is no plain data starts again with none."""
    if isinstance(item, dict) and isinstance(item.get("state"), dict):
        item["state"] = {key: entry for key, entry in item["state"].items() if not has_unsent(entry)}
    for value in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        _forget_unsent_state(value)
