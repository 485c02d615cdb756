"""One strategy class for each of Lightning's packages, and one public name that serves them all."""

from datetime import timedelta
from typing import Any, Literal, cast

import torch
from typing_extensions import Unpack, override

from lightning_demo._lightning import fabric, pl, standalone_fabric, standalone_pl
from lightning_demo.options import DeMoKeywords
from lightning_demo.strategies.fabric import FabricHooks
from lightning_demo.strategies.trainer import TrainerHooks
from lightning_demo.versions import require


class DeMoStrategy(TrainerHooks, pl.strategies.DDPStrategy):
    """Data-parallel training with DeMo in place of the gradient all-reduce and the optimizer's step.

    ``strategy="demo"`` is this class with its defaults. It serves ``Trainer`` and ``Fabric``, from ``lightning``
    or from the standalone packages.

    Args:
        start_method: How the ranks start: ``"spawn"``, or ``"fork"`` in a notebook.
        process_group_backend: By default NCCL on GPUs, and gloo on CPUs.
        timeout: How long a collective may wait.
        **options: See :class:`~lightning_demo.options.DeMoOptions`. The other arguments are ``DDPStrategy``'s.

    >>> trainer = pl.Trainer(strategy=DeMoStrategy(topk=32), accelerator="cpu", devices=1, logger=False)
    """

    _precision = None  # Fabric reads this before it sets the accelerator

    def __init__(
        self,
        *,
        accelerator: pl.accelerators.Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: pl.plugins.ClusterEnvironment | None = None,
        checkpoint_io: pl.plugins.CheckpointIO | None = None,
        precision_plugin: pl.plugins.Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **options: Unpack[DeMoKeywords],
    ) -> None:
        self._keywords: dict[str, Any] = {
            "accelerator": accelerator,
            "parallel_devices": parallel_devices,
            "cluster_environment": cluster_environment,
            "checkpoint_io": checkpoint_io,
            "precision_plugin": precision_plugin,
            "process_group_backend": process_group_backend,
            "timeout": timeout,
            "start_method": start_method,
            **options,
        }
        super().__init__(**self._keywords)

    @property
    @override
    def accelerator(self) -> pl.accelerators.Accelerator | None:
        return super().accelerator

    @accelerator.setter
    def accelerator(self, accelerator: pl.accelerators.Accelerator) -> None:
        # Setting this is a Trainer's or a Fabric's first act on a strategy, and shows which package it is from.
        host = _host_of(accelerator)
        if host is None:
            pl.strategies.DDPStrategy.accelerator.fset(self, accelerator)  # type: ignore[attr-defined]
            return
        if type(self) is not DeMoStrategy:
            raise TypeError(f"{type(self).__name__} subclasses DeMoStrategy, so it needs lightning.pytorch's Trainer.")
        keywords, strategy = self._keywords, cast(Any, self)
        if issubclass(host, FabricHooks):
            keywords["precision"] = keywords.pop("precision_plugin")
        vars(self).clear()
        strategy.__class__ = host
        strategy.__init__(**keywords)
        self.accelerator = accelerator


class StandaloneDeMoStrategy(TrainerHooks, standalone_pl.strategies.DDPStrategy):  # type: ignore[misc]
    pass


class FabricDeMoStrategy(FabricHooks, fabric.strategies.DDPStrategy):
    pass


class StandaloneFabricDeMoStrategy(FabricHooks, standalone_fabric.strategies.DDPStrategy):  # type: ignore[misc]
    pass


STRATEGIES: dict[str, type[Any]] = {
    "lightning.pytorch.strategies": DeMoStrategy,
    "pytorch_lightning.strategies": StandaloneDeMoStrategy,
    "lightning.fabric.strategies": FabricDeMoStrategy,
    "lightning_fabric.strategies": StandaloneFabricDeMoStrategy,
}


def _host_of(accelerator: object) -> type[Any] | None:
    """The class for the accelerator's package, unless that is ``lightning.pytorch``."""
    # A Trainer's accelerators derive from Fabric's, so they come first.
    for package in (pl, standalone_pl, fabric, standalone_fabric):
        if isinstance(accelerator, package.accelerators.Accelerator):
            return None if package is pl else STRATEGIES[f"{package.__name__}.strategies"]
    return None


# Were one of these renamed, our override would never run, and DDP would train in our place.
require(pl.strategies.DDPStrategy, "configure_ddp")
require(standalone_pl.strategies.DDPStrategy, "configure_ddp")
require(fabric.strategies.DDPStrategy, "setup_module")

# The other packages check a strategy's type before they hand it their accelerator.
for _package in (standalone_pl, fabric, standalone_fabric):
    _package.strategies.Strategy.register(DeMoStrategy)
