"""Ray Train, whose ``prepare_trainer`` takes only Ray's own strategies.

The start-up hook loads this file for every program that imports ``ray.train.lightning``, so it imports nothing of ours.
"""

import sys
from functools import wraps
from typing import Any

import torch

_MODULE = "ray.train.lightning"


def extend_prepare_trainer(module: Any) -> None:
    original = module.prepare_trainer

    @wraps(original)
    def prepare_trainer(trainer: Any) -> Any:
        strategy = trainer.strategy
        if isinstance(trainer.strategy, RayHooks):
            module.RayDDPStrategy.register(type(strategy))
            if not strategy.is_under_ray:
                strategy.cluster_environment = module.RayLightningEnvironment()
        return original(trainer)

    prepare_trainer.__module__ = _MODULE  # where Ray's workers then find it, as it is pickled by name
    module.prepare_trainer = prepare_trainer


class RayHooks:
    """What ``RayDDPStrategy`` changes, for a strategy that has Ray's cluster environment."""

    @property
    def is_under_ray(self: Any) -> bool:
        return isinstance(self.cluster_environment, getattr(sys.modules.get(_MODULE), "RayLightningEnvironment", ()))

    @property
    def root_device(self) -> torch.device:
        if not self.is_under_ray:
            return super().root_device  # type: ignore[misc]
        from ray.train.torch import get_device

        return get_device()

    @property
    def distributed_sampler_kwargs(self: Any) -> dict[str, Any]:
        if not self.is_under_ray:
            return super().distributed_sampler_kwargs  # type: ignore[misc]
        return {"num_replicas": self.world_size, "rank": self.global_rank}
