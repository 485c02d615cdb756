"""A process that is asked for a method, and trains without it, says so at its first step."""

import sys
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

_hooks: list[RemovableHandle] = []


def expect_job(request: str) -> None:
    """``request`` says how the method was asked for."""
    is_first_step = True

    def check(optimizer: Optimizer, *_: Any) -> None:
        nonlocal is_first_step
        if is_first_step:
            is_first_step = False
            _warn_unless_ours(optimizer, request)

    cancel()
    _hooks.append(register_optimizer_step_pre_hook(check))


def cancel() -> None:
    """A job has started, or the request is withdrawn."""
    while _hooks:
        _hooks.pop().remove()


def _warn_unless_ours(optimizer: Optimizer, request: str) -> None:
    from lightning_demo.sync.engine import has_engine  # the start-up hook loads this file while torch is importing

    if not has_engine(optimizer):
        print(
            f"lightning-demo: {request}, but {type(optimizer).__name__} is taking steps without the method. The method"
            " trains a model that is wrapped in DistributedDataParallel after the request, that goes through"
            " accelerator.prepare() with its optimizer, or that Lightning trains with strategy='demo' or 'mtdao'. It"
            " cannot replace FSDP, DeepSpeed or a script's own all-reduce.",
            file=sys.stderr,
            flush=True,
        )
