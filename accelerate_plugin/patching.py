"""Wrapping the frameworks' functions, which offer no hook for what we change."""

import functools
from collections.abc import Callable
from typing import Any

from lightning_demo.versions import require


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
