"""DeMo as a plain torch optimizer."""

from lightning_demo.optim.demo.optimizer import DeMo

__all__ = ["DeMo"]
