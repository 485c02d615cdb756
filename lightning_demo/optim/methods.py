"""The methods, by the name that a strategy or a config file gives them."""

from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.demo.optimizer import DeMo
from lightning_demo.optim.mtdao.optimizer import MTDAO

OPTIMIZERS: dict[str, type[WorkerOptimizer]] = {"demo": DeMo, "mtdao": MTDAO}
