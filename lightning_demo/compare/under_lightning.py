"""A trial under Lightning's ``Trainer`` and ``Fabric``. Lightning is still loading when this module does."""

import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, cast

import torch

from lightning_demo.compare import nodes
from lightning_demo.compare.patches import choice_of
from lightning_demo.compare.recording import recorder
from lightning_demo.options.trial import Trial
from lightning_demo.wrapping import wrap

_LAYOUT = ("accelerator", "strategy", "devices", "num_nodes")


def extend_trainer(module: ModuleType) -> None:
    def build(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        from lightning_demo.compare.lightning_callback import FinalValidation

        arguments = _for_trial(kwargs, module.__name__.removesuffix(".trainer.trainer"))
        original(trainer, *args, **_accumulating(arguments, nodes.current_trial().accumulation))
        trainer.callbacks.insert(0, FinalValidation())
        trainer.strategy.remove_checkpoint = _nothing

    wrap(module.Trainer, "__init__", build)
    module.Trainer.save_checkpoint = _nothing  # it may go to a URL, where no sandbox reaches


def extend_fabric(module: ModuleType) -> None:
    def build(original: Callable[..., None], fabric: Any, *args: Any, **kwargs: Any) -> None:
        for name in _LAYOUT:
            if f"LT_{name.upper()}" in os.environ:  # `fabric run` sets them
                kwargs[name] = os.environ.pop(f"LT_{name.upper()}")
        original(fabric, *args, **_for_trial(kwargs, module.__name__.removesuffix(".fabric")))
        fabric.strategy.remove_checkpoint = _nothing

    def log(original: Callable[..., None], fabric: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
        recorder().after_logging(metrics)
        original(fabric, metrics, *args, **kwargs)

    wrap(module.Fabric, "__init__", build)
    wrap(module.Fabric, "log_dict", log)
    module.Fabric.save = _nothing


def _for_trial(arguments: dict[str, Any], package: str) -> dict[str, Any]:
    """The script's arguments, with the trial's strategy and with all ranks on this machine."""
    from lightning_demo.lightning_patches import start_method_of

    chosen, nodes_asked = arguments.get("strategy", "auto"), int(arguments.get("num_nodes", 1))
    start_method, trial = start_method_of(chosen), nodes.current_trial()
    if (trial.nodes, trial.per_node, nodes_asked) == (None, None, 1) and not trial.shared_gpus:
        return {**arguments, "strategy": _strategy(trial, chosen, start_method, None, package)}

    accelerator = arguments.get("accelerator", "auto")
    is_on_cpu = accelerator == "cpu" or isinstance(accelerator, import_module(package).accelerators.CPUAccelerator)
    gpus = 0 if is_on_cpu else torch.cuda.device_count()
    indices = _device_indices(arguments.get("devices", "auto"), gpus)
    trial = nodes.lay_out(nodes_asked, len(indices), gpus, forks=start_method == "fork")
    ranks = cast(int, trial.processes)
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else ranks
    if len(indices) != local_ranks:
        indices = list(range(local_ranks))
    devices = [torch.device("cuda", index % gpus) if gpus else torch.device("cpu") for index in indices]
    layout = {"accelerator": devices[0].type, "devices": 1, "num_nodes": ranks // local_ranks}
    return {**arguments, **layout, "strategy": _strategy(trial, chosen, start_method, devices, package)}


def _device_indices(devices: Any, gpus: int) -> list[int]:
    """Lightning's own parser refuses GPUs that this machine lacks.

    >>> [_device_indices(each, 2) for each in ("auto", -1, 3, "3", "4,5,", [1])]
    [[0, 1], [0, 1], [0, 1, 2], [0, 1, 2], [4, 5], [1]]
    """
    if isinstance(devices, str) and "," in devices:
        return [int(index) for index in devices.split(",") if index.strip()]
    if isinstance(devices, str | int):
        return list(range(max(gpus, 1) if str(devices).strip() in ("auto", "-1") else int(devices)))
    return list(devices)


def _strategy(trial: Trial, chosen: Any, start_method: str, devices: list[torch.device] | None, package: str) -> Any:
    from lightning_demo.strategies.classes import PUBLIC

    method, keywords = choice_of(chosen)
    strategies = import_module(f"{package}.strategies")
    if not trial.is_ddp:
        method, keywords = trial.choose(method if method in PUBLIC else "demo", keywords)
        placement = {"parallel_devices": devices} if devices else {}
        return PUBLIC[method](**{**keywords, **placement, "start_method": start_method})
    if method in PUBLIC:  # our methods allow unused parameters, so the script may rely on that
        return strategies.DDPStrategy(parallel_devices=devices, start_method=start_method, find_unused_parameters=True)
    if devices is None:
        return chosen
    if isinstance(chosen, str):
        registry = strategies.STRATEGY_REGISTRY if "fabric" in package else strategies.StrategyRegistry
        chosen = registry.get("ddp" if chosen == "auto" else chosen)
    chosen.parallel_devices = devices
    return chosen


def _accumulating(arguments: dict[str, Any], factor: int) -> dict[str, Any]:
    """The Trainer's counts of batches, for a process that takes those of ``factor`` ranks."""
    counts = {name: arguments.get(name) for name in ("val_check_interval", "limit_train_batches")}
    counts["accumulate_grad_batches"] = arguments.get("accumulate_grad_batches", 1)
    return arguments | {name: count * factor for name, count in counts.items() if isinstance(count, int)}


def _nothing(*_: Any, **__: Any) -> None:
    pass
