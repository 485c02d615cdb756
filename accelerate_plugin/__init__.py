"""DeMo and MT-DAO for Accelerate: ``accelerate launch --config demo.yaml``, or a plugin in code."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accelerate_plugin.plugin import DeMoPlugin, MTDAOPlugin

__all__ = ["DeMoPlugin", "MTDAOPlugin"]


def __getattr__(name: str) -> Any:
    # Lazy, since every `accelerate launch` imports this package, with or without a demo_config block.
    if name in __all__:
        from accelerate_plugin import plugin

        return getattr(plugin, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
