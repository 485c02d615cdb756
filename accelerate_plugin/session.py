"""What the plugin keeps for one ``Accelerator``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch.distributed as dist

from accelerate_plugin.elastic import AcceleratorState
from lightning_demo.job.loop import LoopJob
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions

_ATTRIBUTE = "_demo_session"


class Session:
    def __init__(self, accelerator: Any, options: Options, job_options: JobOptions) -> None:
        # The plugin may load in the middle of importing transformers, which older torchmetrics import in turn.
        from lightning_demo.report.savings import ClosingReport, Savings

        self.options, self.job_options = options, job_options
        self.savings = Savings()
        self.report = ClosingReport(self.savings)
        self.logged_steps = 0.0
        self.last_log_step: int | None = None
        self.is_saving_state = self.is_gathering_metrics = self.has_resumed = False
        self.start_trackers: Callable[[], None] | None = None  # where the script has, on a rank that was not the first
        self.is_from_environment = False  # so that a plugin in code may replace it
        self._accelerator = accelerator
        setattr(accelerator, _ATTRIBUTE, self)

    @cached_property
    def job(self) -> LoopJob:
        """It starts with the first thing that is prepared for training, as making an Accelerator is no collective."""
        accelerator = self._accelerator
        local_rank = accelerator.local_process_index
        job = LoopJob(self.options, self.job_options, local_rank, lambda: accelerator.scaler, savings=self.savings)
        AcceleratorState(accelerator, job)
        return job

    @property
    def has_job(self) -> bool:
        return vars(self).get("job") is not None

    @property
    def shards(self) -> bool:
        return bool(self.job_options.shard) and dist.is_initialized()

    @contextmanager
    def saving_state(self) -> Iterator[None]:
        self.is_saving_state = True
        try:
            yield
        finally:
            self.is_saving_state = False


def session_of(accelerator: Any) -> Session | None:
    return getattr(accelerator, _ATTRIBUTE, None)


def job_of(accelerator: Any) -> LoopJob | None:
    """The job, if the accelerator has the plugin and has prepared something for training."""
    session = session_of(accelerator)
    return session.job if session is not None and session.has_job else None


def require_session(accelerator: Any) -> Session:
    session: Session = getattr(accelerator, _ATTRIBUTE)
    return session
