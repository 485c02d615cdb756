"""How the plain front end gets between a script and torch, which has no hooks at these places.

The start-up hook imports this file as soon as torch has loaded, so it imports nothing of ours that needs torch.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.wrapping import Around, wrap


def remembering_unscaled_losses() -> AbstractContextManager[Any]:
    """For :func:`unscaled`."""

    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if isinstance(scaled, Tensor) and scaled is not outputs:
            scaled._demo_unscaled = outputs  # type: ignore[attr-defined]
        return scaled

    return wrap(GradScaler, "scale", scale)


def unscaled(loss: Any) -> Any:
    """As it was before a ``GradScaler`` scaled it."""
    return getattr(loss, "_demo_unscaled", loss)


def wrap_method(optimizer: Optimizer, name: str, around: Around) -> None:
    """Of one optimizer. ``around`` gets the optimizer second. Wrapping again with an equal one changes nothing.

    The method is looked up when ``around`` calls it, since by then the optimizer may have been given another class.
    """
    earlier, cls = vars(optimizer).get(name), type(optimizer)
    if getattr(earlier, "_demo_around", None) == around:
        return

    def original(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if earlier is not None and type(optimizer) is cls:
            return earlier(*args, **kwargs)
        return getattr(type(optimizer), name)(optimizer, *args, **kwargs)

    def step(*args: Any, **kwargs: Any) -> Any:
        vars(optimizer)["_opt_called"] = True  # as a scheduler's wrapper would, for which this one stands
        return around(original, optimizer, *args, **kwargs)

    method = step if name == "step" else partial(_call_if_alive, partial(around, original), weakref.ref(optimizer))
    vars(method).update(_demo_around=around, _demo_earlier=earlier, _wrapped_by_lr_sched=True)
    setattr(optimizer, name, method)


def _call_if_alive(call: Around, reference: "weakref.ref[Optimizer]", *args: Any, **kwargs: Any) -> Any:
    """Every optimizer in the process gets such a method, and a cycle would keep its state after it is dropped."""
    optimizer = reference()
    return None if optimizer is None else call(optimizer, *args, **kwargs)


def unwrap_methods(optimizer: Optimizer) -> None:
    """All but ``step``, which only passes on by now. A scheduler that was built since relies on it."""
    for name, method in list(vars(optimizer).items()):
        if name != "step" and isinstance(method, partial) and hasattr(method, "_demo_around"):
            delattr(optimizer, name)
            if vars(method)["_demo_earlier"] is not None:
                setattr(optimizer, name, vars(method)["_demo_earlier"])


def is_run_by_a_trainer(module: Module) -> bool:
    """Whether it is a ``LightningModule`` in a ``Trainer``."""
    return hasattr(module, "configure_optimizers") and getattr(module, "_trainer", None) is not None
