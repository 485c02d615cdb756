"""The methods, by the name that a strategy or a config file gives them."""

from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.demo.optimizer import DeMo

OPTIMIZERS: dict[str, type[WorkerOptimizer]] = {"demo": DeMo}
