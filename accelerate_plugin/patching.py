"""Wrapping the frameworks' functions, which offer no hook for what we change."""

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

# The lower bounds are pyproject.toml's; the upper ones are the newest that the tests have run on.
SUPPORTED = {"accelerate": ("1.4.0", "1.16.0"), "transformers": ("4.49.0", "5.27.1")}


def require(owner: Any, name: str) -> Any:
    """An attribute of one of the frameworks' modules or classes, or an error that says which versions have it."""
    if hasattr(owner, name):
        return getattr(owner, name)
    package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    oldest, newest = SUPPORTED[package]
    raise RuntimeError(
        f"lightning-demo relies on {owner.__name__}.{name}, which {package} {version(package)} does not have."
        f" Versions {oldest} to {newest} work: pip install '{package}>={oldest},<={newest}'"
    )


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have ``owner.name(...)`` call ``around(original, ...)``. Wrapping twice changes nothing."""
    original = require(owner, name)
    if getattr(original, "_demo_around", None) is around:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper._demo_around = around  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)
