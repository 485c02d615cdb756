"""Options, validated once and shared by the optimizers, the strategies, the plugins and the YAML block."""

from lightning_demo.options.base import Exchange, Options, check_choice, did_you_mean
from lightning_demo.options.demo import DeMoKeywords, DeMoOptions, Transform, Update
from lightning_demo.options.mtdao import MTDAOKeywords, MTDAOOptions

__all__ = [
    "DeMoKeywords",
    "DeMoOptions",
    "Exchange",
    "MTDAOKeywords",
    "MTDAOOptions",
    "Options",
    "Transform",
    "Update",
    "check_choice",
    "did_you_mean",
]
