"""DeMo for Accelerate: ``accelerate launch --config demo.yaml``, or :class:`DeMoPlugin` in code."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accelerate_plugin.plugin import DeMoPlugin

__all__ = ["DeMoPlugin"]


def __getattr__(name: str) -> Any:
    # Lazy, since every `accelerate launch` imports this package, with or without a demo_config block.
    if name == "DeMoPlugin":
        from accelerate_plugin.plugin import DeMoPlugin

        return DeMoPlugin
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
