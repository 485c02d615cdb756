"""Lightning's four packages. Installing ``lightning`` brings all of them, each with classes of its own."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

# Importing a package claims Lightning's messages for its logger. They stay with the one that the script chose.
_chosen_log = getattr(rank_zero, "log", None)
_script_has_chosen = any(name in sys.modules for name in ("lightning", "pytorch_lightning", "lightning_fabric"))
import_module("pytorch_lightning")

import lightning.fabric as fabric  # noqa: E402
import lightning.pytorch as pl  # noqa: E402
import lightning_fabric as standalone_fabric  # noqa: E402
import pytorch_lightning as standalone_pl  # noqa: E402

if _script_has_chosen and _chosen_log is not None:
    rank_zero.log = _chosen_log

if TYPE_CHECKING:
    Callback = pl.Callback
else:

    class Callback(pl.Callback, standalone_pl.Callback):
        """A Trainer only takes callbacks of its own package."""


__all__ = ["Callback", "fabric", "pl", "standalone_fabric", "standalone_pl"]
