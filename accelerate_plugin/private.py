"""Every use of a private name in this front end. tests/test_private_hooks.py fails when one moves."""

from typing import Any

from torch.nn import Module

# They run on every rank and get the checkpoint's folder; no public hook does both, on saving and on loading.
TRAINER_SAVE = "_save_optimizer_and_scheduler"
TRAINER_LOAD = "_load_optimizer_and_scheduler"
TRAINER_MOVE = "_move_model_to_device"

_PREPARED = "_is_accelerate_prepared"


def has_prepared(accelerator: Any) -> bool:
    return bool(accelerator._models or accelerator._optimizers)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    """The user's own objects, in the order in which Accelerate numbers their files."""
    return [wrapper.optimizer for wrapper in accelerator._optimizers]


def set_prepared(item: object, prepared: bool) -> None:
    vars(item).pop(_PREPARED, None)
    if prepared:
        setattr(item, _PREPARED, True)


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)
