"""Train across a slow network by changing one flag: ``Trainer(strategy="demo")``.

The public names are :class:`DeMoStrategy`, :class:`MTDAOStrategy`, :class:`CommSavings`, :class:`optim.DeMo`,
:class:`optim.MTDAO`, :func:`ddp.enable`, :func:`ddp.disable`, :func:`rejoinable` and :func:`is_leader`. They load on
first use, so that other scripts never import Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import _lightning_demo_hook
from lightning_demo.versions import VERSION

if TYPE_CHECKING:
    from lightning_demo import ddp, optim
    from lightning_demo.callbacks import CommSavings
    from lightning_demo.loops import is_leader, rejoinable
    from lightning_demo.strategies.classes import DeMoStrategy, MTDAOStrategy

__version__ = VERSION
__all__ = ["CommSavings", "DeMoStrategy", "MTDAOStrategy", "ddp", "is_leader", "optim", "rejoinable"]

_HOMES = {"CommSavings": "callbacks", "DeMoStrategy": "strategies.classes", "MTDAOStrategy": "strategies.classes"}
_HOMES |= {"is_leader": "loops", "rejoinable": "loops"}

# For interpreters that did not run our .pth file: `python -S`, PYTHONPATH, a kernel older than the install.
_lightning_demo_hook.install()


def __getattr__(name: str) -> Any:
    if name in ("ddp", "optim"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
