"""A Trainer's stops, which one rank may ask for: ``should_stop``, SIGTERM and SLURM's requeue signal."""

from collections.abc import Callable
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_info

from lightning_demo.distributed.context import DistributedContext
from lightning_demo.distributed.elastic.votes import ElasticStopVote
from lightning_demo.distributed.stop_vote import StopVote
from lightning_demo.lightning_patches import TrainerPatches

_SHOULD_STOP, _SIGTERM, _REQUEUE = "should_stop", "SIGTERM", "SLURM's requeue signal"


class Stops:
    """Holds a rank's request back until the batch that all ranks have agreed on."""

    def __init__(self, trainer: Any, context: DistributedContext) -> None:
        self._trainer, self._watchdog = trainer, context.watchdog
        # A spot machine's notice is for its own worker.
        self._vote = ElasticStopVote(context.elastic, _SIGTERM) if context.elastic else StopVote(context.watchdog)
        self._is_stopping = False  # all ranks have should_stop set, though min_epochs may keep them going
        self.is_exiting = False
        self._patches = TrainerPatches(trainer)
        self._patches.around_end_of_batch(self._end_of_batch)
        self._patches.around_end_of_epoch(self._end_of_epoch)
        self._patches.on_sigterm(self._on_sigterm)
        self._requeue = self._patches.on_requeue_signal(lambda: self._vote.wish(_REQUEUE))

    def remove(self) -> None:
        self._patches.remove()

    def _on_sigterm(self) -> None:
        self._vote.wish(_SIGTERM)
        self._watchdog.hurry()

    def _end_of_batch(self, original: Callable[[], None]) -> None:
        is_terminated = self._pass_point()  # before the validation that should_stop brings forward
        original()
        if self._pass_point() or is_terminated:
            self._exit()

    def _end_of_epoch(self, original: Callable[[], None]) -> None:
        original()
        if self._pass_point():
            self._exit()

    def _pass_point(self) -> bool:
        """Whether to end on SIGTERM here."""
        trainer = self._trainer
        self._is_stopping &= trainer.should_stop
        if trainer.should_stop and not self._is_stopping:
            trainer.should_stop = False
            self._vote.wish(_SHOULD_STOP)
        reason = self._vote.pass_point()
        if reason == _SHOULD_STOP:
            trainer.should_stop = self._is_stopping = True
        elif reason == _REQUEUE:
            self._requeue()
        return reason == _SIGTERM

    def _exit(self) -> None:
        rank_zero_info(f"A rank received SIGTERM, so all ranks stop after step {self._trainer.global_step}.")
        self.is_exiting = True
        self._patches.exit_as_on_sigterm()
