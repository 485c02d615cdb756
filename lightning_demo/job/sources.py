"""What kind of optimizer a script has brought, by its real class and settings."""

import inspect
import sys
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from lightning_demo.sync.params import tensors_of
from lightning_demo.sync.rule import Family, Source

# For each of torch's classes: the rules that can read its groups, and whether its weight decay is an L2 term.
_FAMILIES: dict[str, tuple[Family, bool]] = {
    **dict.fromkeys(("AdamW", "SparseAdam"), ("adam", False)),
    **dict.fromkeys(("Adam", "NAdam", "RAdam", "Adamax"), ("adam", True)),
    "SGD": ("sgd", False),
    "Muon": ("muon", False),
}
_MATCHED = ("AdamW", "Adam", "SGD", "Muon")
_IMPOSSIBLE = {
    ("torch.optim", "LBFGS"): "its line search has no fixed step",
    ("torch.distributed.optim", "ZeroRedundancyOptimizer"): "it shards the state, and each worker needs all of its own",
    ("torch.distributed.optim", "PostLocalSGDOptimizer"): "it averages the weights itself",
}


def layers_of(optimizer: Optimizer, title: str) -> list[Optimizer]:
    """The optimizer, and then each one that it wraps. The last is the one that makes the update."""
    for (module, name), reason in _IMPOSSIBLE.items():
        if isinstance(optimizer, getattr(sys.modules.get(module), name, ())):
            raise TypeError(
                f"{title} cannot take over {type(optimizer).__name__}, whatever the options: {reason}. Use a plain"
                " optimizer such as AdamW or SGD."
            )
    params = set(tensors_of(optimizer.param_groups))
    inner = [each for each in parts_of(optimizer) if set(tensors_of(each.param_groups)) == params]
    return [optimizer, *(layers_of(inner[0], title) if inner else ())]


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that it holds, as attributes or in a list."""
    held = (value if isinstance(value, list | tuple) else [value] for value in vars(optimizer).values())
    return [each for values in held for each in values if isinstance(each, Optimizer) and each is not optimizer]


def source_of(optimizer: Optimizer) -> Source:
    cls, groups = type(optimizer), optimizer.param_groups
    for name, (family, is_coupled) in _FAMILIES.items():
        parent = getattr(torch.optim, name, None)
        # A subclass counts as its parent unless it has a step of its own.
        if parent and issubclass(cls, parent) and inspect.unwrap(cls.step) is inspect.unwrap(parent.step):
            is_matched = name in _MATCHED and not any(group.get("amsgrad") for group in groups)
            return Source(cls.__name__, family, is_coupled, is_matched)
    if all(isinstance(group.get("betas"), Sequence) and len(group["betas"]) > 1 for group in groups):
        has_eps = all(isinstance(group.get("eps"), float) for group in groups)
        return Source(cls.__name__, None, family_of_groups="adam" if has_eps else "sign")
    return Source(cls.__name__, None)
