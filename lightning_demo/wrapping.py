"""The one way in which a function of a class or a module is wrapped, and the wrapper taken off again.

It does not import torch, as the start-up hook needs it while torch is loading.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

from lightning_demo.versions import require

Around = Callable[..., Any]  # it gets the original function, and then the call's arguments

_REMOVED = "_demo_removed"  # on a wrapper that was taken off: itself, and what it had replaced


class _Property(property):
    """Unlike a plain one, it can be marked."""


def wrap(owner: Any, name: str, around: Around) -> ExitStack:
    """Have ``owner.name(...)`` call ``around(original, ...)``, until the result is closed or its ``with`` block ends.

    Wrappers may come off in any order. One that another library has wrapped since stays, and only passes calls on.

    >>> import math
    >>> with wrap(math, "floor", lambda floor, number: -floor(number)):
    ...     math.floor(1.5)
    -1
    >>> math.floor(1.5)
    1
    """

    def replace(old: Any, new: Any) -> None:
        if inspect.getattr_static(owner, name) is old:
            setattr(owner, name, new)

    function = require(owner, name)
    return _wrap(inspect.getattr_static(owner, name), function, around, replace)


def wrap_everywhere(function: Callable[..., Any], around: Around) -> ExitStack:
    """Like :func:`wrap`, in every module that holds it, as scripts import some functions by name."""

    def replace(old: Any, new: Any) -> None:
        for module in list(sys.modules.values()):
            # Not vars(), which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
            names.update({name: new for name, value in list(names.items()) if value is old})

    return _wrap(function, function, around, replace)


def _wrap(stored: Any, function: Any, around: Around, replace: Callable[[Any, Any], None]) -> ExitStack:
    """``stored`` is the function as its owner holds it, which may be a descriptor."""
    is_class_method = isinstance(stored, classmethod)  # it must get the subclass that it is called on
    original: Any = stored.__func__ if is_class_method else stored.fget if isinstance(stored, property) else function
    call = partial(around, original)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    ours: Any = (
        classmethod(wrapper) if is_class_method else _Property(wrapper) if isinstance(stored, property) else wrapper
    )

    def remove() -> None:
        nonlocal call
        call, vars(ours)[_REMOVED] = original, (ours, stored)
        replace(ours, _beneath_removed(ours))

    replace(stored, ours)
    stack = ExitStack()
    stack.callback(remove)
    return stack


def _beneath_removed(function: Any) -> Any:
    wrapper, beneath = getattr(function, _REMOVED, (None, None))
    return _beneath_removed(beneath) if wrapper is function else function  # ``wraps`` copies attributes to others
