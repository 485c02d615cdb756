"""Every patch of Accelerate and transformers, and every use of their private names.

They offer no hook for what we change. test_private_hooks.py fails when one of these moves.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning_demo import wrapping

Original = Callable[..., Any]

# By module or class: the functions that are wrapped, each with the leading parameters on which its wrapper relies.
WRAPPED = {
    "accelerate.commands.launch": {"launch_command_parser": "", "launch_command": "args"},
    "accelerate.state.PartialState": {"__init__": "self cpu"},
    "accelerate.local_sgd.LocalSGD": {"__init__": "self accelerator"},
    "accelerate.accelerator.Accelerator": {
        **dict.fromkeys(("__init__", "prepare", "clip_grad_norm_", "gather_for_metrics"), "self"),
        "backward": "self loss",
        "gather": "self tensor",
        **dict.fromkeys(("wait_for_everyone", "end_training", "free_memory"), "self"),
        "prepare_model": "self model device_placement evaluation_mode",
        "prepare_optimizer": "self optimizer device_placement",
        "save_state": "self output_dir",
        "load_state": "self input_dir",
        "get_state_dict": "self model",
        **dict.fromkeys(("log", "init_trackers"), ""),  # a decorator hides their parameters
        "prepare_data_loader": "self",
        "join_uneven_inputs": "self joinables even_batches",
    },
    "transformers.modeling_utils.PreTrainedModel": {"from_pretrained": ""},
    "transformers.trainer.Trainer": {
        # The first two run on every rank and get the checkpoint's folder, which no public hook does.
        "_save_optimizer_and_scheduler": "self output_dir",
        "_load_optimizer_and_scheduler": "self checkpoint",
        "_save_checkpoint": "self model trial",
        "_load_from_checkpoint": "self",
        "_move_model_to_device": "self",
        **dict.fromkeys(("save_model", "evaluate", "train", "create_accelerator_and_postprocess"), "self"),
        "log": "self logs",
    },
}


_in_place: dict[tuple[Any, str, Original], ExitStack] = {}


def wrap(owner: Any, **wrappers: Original) -> None:
    """Each keyword is a name in ``WRAPPED``, without the underscores around it. Wrapping twice changes nothing."""
    listed = WRAPPED[f"{owner.__module__}.{owner.__name__}" if isinstance(owner, type) else owner.__name__]
    names = {name.strip("_"): name for name in listed}
    for keyword, wrapper in wrappers.items():
        if (owner, keyword, wrapper) not in _in_place:
            _in_place[owner, keyword, wrapper] = wrapping.wrap(owner, names[keyword], wrapper)


def unwrap(owner: Any, **wrappers: Original) -> None:
    for keyword, wrapper in wrappers.items():
        _in_place.pop((owner, keyword, wrapper), ExitStack()).close()


def change_class(prepared: Any, subclass: type) -> None:
    """Accelerate builds the wrappers of optimizers and schedulers itself, with no way to choose their class."""
    prepared.__class__ = subclass


def trainer_checkpoint_folder(trainer: Any, trial: Any) -> Path:
    """Where a transformers ``Trainer`` would save now."""
    return Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")


def save_trainer_checkpoint(trainer: Any) -> Path:
    trainer._save_checkpoint(trainer.model_wrapped, None)
    return trainer_checkpoint_folder(trainer, None)


def replace_main_process(decide: Callable[[bool], bool]) -> None:
    """Wherever the frameworks ask whether this is rank 0. ``decide`` gets their answer."""

    def answer(original: Original, owner: Any) -> bool:
        is_usual = original(owner)
        return is_usual if getattr(owner, "save_on_each_node", False) else decide(is_usual)

    for module, owner, name in (
        ("accelerate.state", "PartialState", "is_main_process"),
        ("transformers.training_args", "TrainingArguments", "should_save"),
        ("transformers.trainer", "Trainer", "is_world_process_zero"),
    ):
        cls = getattr(sys.modules.get(module), owner, None)
        if cls is not None and (cls, name, decide) not in _in_place:
            _in_place[cls, name, decide] = wrapping.wrap(cls, name, answer)


def prepared_besides(accelerator: Any) -> tuple[list[Any], list[Any]]:
    """The schedulers and registered objects, and the data loaders."""
    return [*accelerator._schedulers, *accelerator._custom_objects], list(accelerator._dataloaders)


def has_prepared(accelerator: Any) -> bool:
    return bool(accelerator._models or accelerator._optimizers)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    """The user's own objects, in the order in which Accelerate numbers their files."""
    return [wrapper.optimizer for wrapper in accelerator._optimizers]


def prepared_schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def set_prepared(item: Any, prepared: bool) -> None:
    vars(item).pop("_is_accelerate_prepared", None)
    if prepared:
        item._is_accelerate_prepared = True
