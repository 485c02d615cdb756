"""DeMo and MT-DAO as plain torch optimizers."""

from lightning_demo.optim.demo import DeMo
from lightning_demo.optim.mtdao import MTDAO

__all__ = ["MTDAO", "DeMo"]
