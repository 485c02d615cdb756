"""Our version, and which versions of the frameworks have the hooks that we rely on."""

from importlib.metadata import version
from typing import Any

VERSION = "0.3.0"

# From pyproject.toml's lower bound to the newest version that the tests have run on.
SUPPORTED = {
    "torch": ("2.4.0", "2.16.0"),
    "lightning": ("2.4.0", "2.6.6"),
    "pytorch_lightning": ("2.4.0", "2.6.6"),
    "accelerate": ("1.4.0", "1.16.0"),
    "transformers": ("4.49.0", "5.27.1"),
}


def require(owner: Any, name: str) -> Any:
    """An attribute of a framework's module or class, or an error that says which versions have it."""
    if hasattr(owner, name):
        return getattr(owner, name)
    package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    oldest, newest = SUPPORTED[package]
    raise RuntimeError(
        f"lightning-demo relies on {owner.__name__}.{name}, which {package} {version(package)} does not have."
        f" Versions {oldest} to {newest} work: pip install '{package}>={oldest},<={newest}'"
    )
