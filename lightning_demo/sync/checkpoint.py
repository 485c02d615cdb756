"""The part of a checkpoint entry that both methods share. docs/contributing.md describes the format."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_demo.sync.engine import Engine, Loaded
from lightning_demo.sync.params import tensors_of

KEY = "demo"
VERSION = 3
# Left in the first parameter group, which another optimizer keeps when it loads our checkpoint.
MARK = "saved_by_demo"


def mark_for(state: Iterable[Mapping[str, Any]]) -> int:
    """It changes once a torch optimizer has taken a step from this state."""
    return 1 + sum(int(entry.get("step", 1)) for entry in state if entry)


def save(engine: Engine, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with this rank's state and ``extras`` alone. As in torch's state dicts, the tensors are not copies."""
    return {
        "version": VERSION,
        "method": engine.rule.options.method,
        "step": engine.steps,
        "settings": engine.rule.settings(),
        "num_workers": engine.topology.workers,
        "num_ranks": engine.topology.world.size,
        "ranks": {engine.topology.world.rank: dict(extras)},
        **engine.save(),
    }


def merge(entries: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Several ranks' entries as one. Where they have the same key, the first one's value is kept.

    >>> merge([{"step": 3, "workers": {0: "a"}}, {"step": 3, "workers": {1: "b"}}])
    {'step': 3, 'workers': {0: 'a', 1: 'b'}}
    """
    values: dict[Any, list[Any]] = {}
    for entry in entries:
        for key, value in entry.items():
            values.setdefault(key, []).append(value)
    return {key: merge(each) if isinstance(each[0], Mapping) else each[0] for key, each in values.items()}


def load(state_dict: Mapping[str, Any], engine: Engine) -> Loaded:
    """It changes nothing, so a refusal leaves the engine whole."""
    params = tensors_of(engine.groups)
    saved = state_dict.get(KEY)
    if saved is None:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        theirs = state_dict["state"]
        foreign = {param: theirs[key] for key, param in zip(keys, params, strict=False) if key in theirs}
        return engine.load(None, foreign)
    check_compatible(saved, engine)
    return engine.load(saved)


def choose_sources(saved: Mapping[str, Any], engine: Engine) -> list[Mapping[int, Any]]:
    """The saved workers whose mean this worker starts from. If it is not among them, that is all of them."""
    workers, topology, title = saved["workers"], engine.topology, engine.rule.options.title
    if saved["num_workers"] != topology.workers:
        warnings.warn(
            f"The {title} checkpoint comes from {saved['num_workers']} workers and this run has {topology.workers}."
            f" Each starts from the mean momentum of the {len(workers)} that were saved. If a loop of your own counts"
            " epochs, they may now have other lengths than its scheduler expects. Count steps instead.",
            stacklevel=2,
        )
        return [workers[worker] for worker in sorted(workers)]
    if topology.worker not in workers:
        warn_of_partial(engine)
        return list(workers.values())
    return [workers[topology.worker]]


def warn_of_partial(engine: Engine) -> None:
    title, rank = engine.rule.options.title, engine.topology.world.rank
    warnings.warn(
        f"The {title} checkpoint is partial: it has no momentum for rank {rank}."
        " Training goes on, but not bit-exactly. To avoid this, save on every rank (with a plain optimizer, call"
        " consolidate_state_dict() on every rank before state_dict()).",
        stacklevel=2,
    )


def require_same_settings(title: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """For the settings on which the meaning of the saved state depends."""
    changed = [name for name in then if then[name] != now[name]]
    if changed:
        needed, given = (", ".join(f"{name}={side[name]!r}" for name in changed) for side in (then, now))
        raise ValueError(
            f"The {title} checkpoint's momentum only makes sense with {needed}, but this run has {given}."
            " Use the checkpoint's settings, or load its weights alone."
        )


def check_compatible(saved: Mapping[str, Any], engine: Engine) -> None:
    title, params = engine.rule.options.title, tensors_of(engine.groups)
    if saved["version"] > VERSION:
        raise ValueError(
            f"The {title} checkpoint has format version {saved['version']}, and this release reads up to {VERSION}."
            " Upgrade lightning-demo."
        )
    if saved["method"] != engine.rule.options.method:
        raise ValueError(
            f"The checkpoint's optimizer state is for the method {saved['method']!r}, and this run uses"
            f" {engine.rule.options.method!r}. Use the checkpoint's method, or load its weights alone."
        )
    for index, shape in saved["shapes"].items():
        found = list(params[index].shape) if index < len(params) else "absent"
        if found != list(shape):
            raise ValueError(
                f"Parameter {index} is {list(shape)} in the {title} checkpoint but {found} in this optimizer."
                " Build the same model, and give the optimizer its parameters in the same order."
            )
