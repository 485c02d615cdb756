"""Choosing the fastest stages that work on every rank."""

from collections.abc import Callable
from typing import Any

from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.stages import Stages


def choose_stages(layout: Layout, rule: Rule, all_gather_object: Callable[[Any], list[Any]]) -> Stages:
    """Every rank calls this at the same point, each with its own layout."""
    return Stages(layout, rule)
