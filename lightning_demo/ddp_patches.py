"""How the plain front end gets between a script and torch, which has no hooks at these places.

Every patch of a class or a module is a context manager that takes it off again. The start-up hook imports this file as
soon as torch has loaded, so it imports nothing else of ours.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

Around = Callable[..., Any]  # it gets the original function, and then the call's arguments


def wrapping(owner: Any, name: str, around: Around) -> AbstractContextManager[None]:
    """A method of a class, or a function that is only ever called through its module."""

    def replace(old: Any, new: Any) -> None:
        if getattr(owner, name) is old:  # or another library has wrapped ours since
            setattr(owner, name, new)

    return _wrapping(getattr(owner, name), around, replace)


def wrapping_everywhere(function: Callable[..., Any], around: Around) -> AbstractContextManager[None]:
    """In every module that holds it, as scripts import some functions by name."""

    def replace(old: Any, new: Any) -> None:
        for module in list(sys.modules.values()):
            # Not vars(), which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            names.update({name: new for name, value in list(names.items()) if value is old})

    return _wrapping(function, around, replace)


@contextmanager
def _wrapping(original: Any, around: Around, replace: Callable[[Any, Any], None]) -> Iterator[None]:
    call = partial(around, original)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    replace(original, wrapper)
    try:
        yield
    finally:
        call = original  # for whoever still holds the wrapper
        replace(wrapper, original)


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
