"""DeMo and MT-DAO as plain torch optimizers."""

from lightning_demo.optim.demo.optimizer import DeMo
from lightning_demo.optim.mtdao.optimizer import MTDAO

__all__ = ["MTDAO", "DeMo"]
