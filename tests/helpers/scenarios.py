"""Training runs in which something goes wrong or changes midway, for more than one file of tests."""

import os
import signal
import time
from dataclasses import dataclass

import torch
from fronts import Run
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from ranks import rank
from toys import adamw, overflow_at, own_batches


@dataclass
class Mishap(Run):
    """After step 6, which is in mid-period."""

    what: str = "nothing"
    on_rank: int = 1
    steps: int = 2000

    def callbacks(self):
        return [OnExceptionCheckpoint(self.path.parent, "exception")] if self.path else []

    def after_step(self, step):
        if step == 5 and rank() == self.on_rank:
            if self.what == "exception":
                raise KeyError("the user's own")
            if self.what == "stuck":
                time.sleep(600)
            os.kill(os.getpid(), getattr(signal, self.what))
        if step > 5:
            time.sleep(0.01)


@dataclass
class Uneven(Run):
    def batches(self):
        return own_batches(10 if rank() else 7)


def is_finite(item):
    if isinstance(item, dict | list | tuple):
        return all(map(is_finite, item.values() if isinstance(item, dict) else item))
    return not torch.is_tensor(item) or bool(item.isfinite().all())


@dataclass
class Overflowing(Run):
    at: int = 0
    fused: bool = False

    def model(self):
        model = super().model()
        overflow_at(model, step=self.at, ranks=[1])
        return model

    def optimizer(self, model):
        self.inner = torch.optim.AdamW(model.parameters(), lr=0.01, fused=self.fused)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.inner, 0.9)
        return self.inner

    def after_step(self, step):
        assert is_finite(self.inner.state_dict())
        if not getattr(self.stepper, "step_was_skipped", False):
            self.schedule.step()


class Thawed(Run):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model

    def optimizer(self, model):
        return adamw(model[2].parameters())

    def after_step(self, step):
        if step == 5:
            self.stepper.add_param_group({"params": self.net[0].requires_grad_(True).parameters(), "lr": 0.001})
