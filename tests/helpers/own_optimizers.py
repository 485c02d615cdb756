"""Optimizers that run as themselves, from torch and from other packages, by name."""

import importlib
import sys
import types
from functools import partial

import pytest
import torch


def _timm(module):
    """timm's optimizers without the rest of timm, which needs torchvision."""
    if "timm" not in sys.modules:
        sys.modules["timm"] = package = types.ModuleType("timm")
        package.__path__ = importlib.machinery.PathFinder.find_spec("timm").submodule_search_locations
        sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
    try:
        return importlib.import_module(module)
    finally:
        del sys.modules["timm"], sys.modules["timm.models"]  # transformers would take them for the real ones


_DECAY = {"lr": 0.01, "weight_decay": 0.1}
_SETTINGS = {
    "torch.optim.SGD": {**_DECAY, "momentum": 0.9},
    "torch.optim.RMSprop": {"lr": 0.003},
    "torch.optim.Adagrad": {"lr": 0.03},
    "torch.optim.Adadelta": {"lr": 1.0},
    "torch.optim.NAdam": _DECAY,
    "torch.optim.RAdam": _DECAY,
    "torch.optim.Adafactor": {"lr": 0.03},
    "transformers.optimization.Adafactor": {"relative_step": True},
    "bitsandbytes.optim.AdamW8bit": {**_DECAY, "min_8bit_size": 256},
    "bitsandbytes.optim.Adam": _DECAY,
    "bitsandbytes.optim.SGD": {"lr": 0.01, "momentum": 0.9},
    "torchao.optim.AdamW8bit": _DECAY,
    "timm.optim.Lamb": _DECAY,
    "timm.optim.Muon": _DECAY,
    "schedulefree.AdamWScheduleFree": _DECAY,
    "pytorch_optimizer.AdaBelief": _DECAY,
    "pytorch_optimizer.Ranger": _DECAY,
    "lion_pytorch.Lion": {"lr": 0.003, "weight_decay": 0.01, "decoupled_weight_decay": True},
}


def case(name):
    """A test's parameter, which is skipped if the optimizer is not installed."""
    package, *_, cls = name.split(".")
    is_there = hasattr(torch.optim, cls) if package == "torch" else importlib.util.find_spec(package) is not None
    return pytest.param(name, marks=pytest.mark.skipif(not is_there, reason=f"{name} is not installed"))


ALL = [case(name) for name in _SETTINGS]


def build(name, params, **changes):
    module, cls = name.rsplit(".", 1)
    cls = getattr((_timm if module.startswith("timm") else importlib.import_module)(module), cls)
    optimizer = cls(params, **_SETTINGS[name] | changes)
    if "ScheduleFree" in name:
        optimizer.train()
    return optimizer


def builder(name, **changes):
    return partial(build, name, **changes)
