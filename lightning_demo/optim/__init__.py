"""DeMo as a plain torch optimizer."""

from lightning_demo.optim.demo import DeMo

__all__ = ["DeMo"]
