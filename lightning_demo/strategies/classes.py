"""One strategy class for each of Lightning's packages, and a public name for each method that serves them all."""

from typing import Any, Literal

import torch
from typing_extensions import Unpack, override

from lightning_demo.lightning_patches import AnyPackageStrategy, fabric, pl, standalone_fabric, standalone_pl
from lightning_demo.options import DeMoKeywords, MTDAOKeywords
from lightning_demo.options.job import JobKeywords
from lightning_demo.strategies.fabric import FabricHooks
from lightning_demo.strategies.trainer import TrainerHooks


class _StrategyKeywords(JobKeywords, total=False):
    accelerator: pl.accelerators.Accelerator | None
    parallel_devices: list[torch.device] | None
    cluster_environment: pl.plugins.ClusterEnvironment | None
    checkpoint_io: pl.plugins.CheckpointIO | None
    precision_plugin: pl.plugins.Precision | None
    process_group_backend: str | None
    start_method: Literal["popen", "spawn", "fork", "forkserver"] | None
    find_unused_parameters: bool | None
    static_graph: bool | None
    gradient_as_bucket_view: bool | None
    bucket_cap_mb: float | None
    broadcast_buffers: bool | None
    forward_sync_buffers: bool | None


class _DeMoKeywords(DeMoKeywords, _StrategyKeywords, total=False):
    pass


class _MTDAOKeywords(MTDAOKeywords, _StrategyKeywords, total=False):
    pass


class _PublicStrategy(AnyPackageStrategy, TrainerHooks, pl.strategies.DDPStrategy):
    """``lightning.pytorch``'s class, which turns into another package's when that package takes it."""

    def __init__(self, method: str, /, **keywords: Any) -> None:
        self._choice = method, keywords
        super().__init__(method, **keywords)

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
        if type(self) not in PUBLIC.values():
            raise TypeError(
                f"{type(self).__name__} is a subclass of our strategy, so it needs lightning.pytorch's Trainer."
            )
        method, keywords = self._choice
        if issubclass(host, FabricHooks):
            keywords["precision"] = keywords.pop("precision_plugin", None)
        self._become(host, method, **keywords)
        self.accelerator = accelerator


class DeMoStrategy(_PublicStrategy):
    """Data-parallel training with DeMo in place of the gradient all-reduce and the optimizer's step.

    ``strategy="demo"`` is this class with its defaults. It serves ``Trainer`` and ``Fabric``, from ``lightning``
    or from the standalone packages.

    Args:
        **options: See :class:`~lightning_demo.options.DeMoOptions` and
            :class:`~lightning_demo.options.job.JobOptions`. The other arguments are ``DDPStrategy``'s.

    >>> trainer = pl.Trainer(strategy=DeMoStrategy(topk=32), accelerator="cpu", devices=1, logger=False)
    """

    def __init__(self, **options: Unpack[_DeMoKeywords]) -> None:
        super().__init__("demo", **options)


class MTDAOStrategy(_PublicStrategy):
    """Data-parallel training with MT-DAO: local steps with slow momentum, and an averaging now and then.

    ``strategy="mtdao"`` is this class with its defaults. It serves the same packages as :class:`DeMoStrategy`.

    Args:
        **options: See :class:`~lightning_demo.options.MTDAOOptions` and
            :class:`~lightning_demo.options.job.JobOptions`. The other arguments are ``DDPStrategy``'s.

    >>> trainer = pl.Trainer(strategy=MTDAOStrategy(sync_every=64), accelerator="cpu", devices=1, logger=False)
    """

    def __init__(self, **options: Unpack[_MTDAOKeywords]) -> None:
        super().__init__("mtdao", **options)


class StandaloneStrategy(TrainerHooks, standalone_pl.strategies.DDPStrategy):  # type: ignore[misc]
    pass


class FabricStrategy(FabricHooks, fabric.strategies.DDPStrategy):
    pass


class StandaloneFabricStrategy(FabricHooks, standalone_fabric.strategies.DDPStrategy):  # type: ignore[misc]
    pass


PUBLIC: dict[str, type[Any]] = {"demo": DeMoStrategy, "mtdao": MTDAOStrategy}
_HOSTS: dict[str, type[Any]] = {
    "pytorch_lightning.strategies": StandaloneStrategy,
    "lightning.fabric.strategies": FabricStrategy,
    "lightning_fabric.strategies": StandaloneFabricStrategy,
}


def build(registry: str, method: str, **keywords: Any) -> Any:
    """The strategy for a name in the registry of that module."""
    return _HOSTS[registry](method, **keywords) if registry in _HOSTS else PUBLIC[method](**keywords)


def _host_of(accelerator: object) -> type[Any] | None:
    """The class for the accelerator's package, unless that is ``lightning.pytorch``."""
    # A Trainer's accelerators derive from Fabric's, so they come first.
    for package in (pl, standalone_pl, fabric, standalone_fabric):
        if isinstance(accelerator, package.accelerators.Accelerator):
            return None if package is pl else _HOSTS[f"{package.__name__}.strategies"]
    return None
