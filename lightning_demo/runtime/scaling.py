"""fp16 loss scaling under a framework that owns the scaler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_demo import torch_patches
from lightning_demo.optim.base import WorkerOptimizer


@contextmanager
def scaled_step(optimizer: object, scaler: "torch.amp.GradScaler | None") -> Iterator[None]:
    """Wrap ``scaler.step(optimizer); scaler.update()``.

    A scaler skips the step on the rank that overflowed, and the others would wait for its packet. That rank now
    joins the step without a gradient. All scalers then back off together, as under DDP, so the one that a
    checkpoint holds is right for every rank.
    """
    if not isinstance(optimizer, WorkerOptimizer) or scaler is None or not scaler.is_enabled():
        yield
        return
    engine = optimizer._engine
    steps_before, scale_before = engine.steps, scaler.get_scale()
    yield
    if engine.steps == steps_before:
        engine.step(optimizer.param_groups, optimizer.state, overflowed=True, scaled=True)
        torch_patches.mark_stepped(optimizer)
    if engine.overflowed_elsewhere:
        torch_patches.back_off(scaler, scale_before)
