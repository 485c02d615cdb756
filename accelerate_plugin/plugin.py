"""The plugins."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import Accelerator
from typing_extensions import Unpack

from accelerate_plugin import elastic
from accelerate_plugin.accelerator import extend_accelerator
from accelerate_plugin.contract import REFUSED, refusal
from accelerate_plugin.hf_trainer import extend_trainer
from accelerate_plugin.patches import has_prepared
from accelerate_plugin.session import Session, session_of
from accelerate_plugin.trainer_saves import extend_saves
from lightning_demo.distributed import slurm
from lightning_demo.distributed.context import apply_timeout
from lightning_demo.distributed.handshake import handshake_in_group
from lightning_demo.options import DeMoKeywords, MTDAOKeywords
from lightning_demo.options.job import METHODS, JobKeywords, split_options
from lightning_demo.options.trial import Trial

_Accelerator = TypeVar("_Accelerator", bound=Accelerator)

_until_attached = ExitStack()


class _DeMoKeywords(DeMoKeywords, JobKeywords, total=False):
    pass


class _MTDAOKeywords(MTDAOKeywords, JobKeywords, total=False):
    pass


class Plugin:
    def __init__(self, method: str, keywords: Mapping[str, Any]) -> None:
        trial = Trial.current()
        if trial is not None and not trial.is_ddp:
            method, keywords = trial.choose(method, dict(keywords))
        self._options, self._job_options = split_options(METHODS[method], keywords)

    def _await_accelerator(self) -> None:
        """For a plugin that the script builds, perhaps before the process group is made."""
        slurm.export_torch_variables()
        _until_attached.close()
        _until_attached.enter_context(elastic.making_groups(self._options, self._job_options))

    def __repr__(self) -> str:
        settings = vars(self._options) | vars(self._job_options)
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    def attach(self, accelerator: _Accelerator) -> _Accelerator:
        """Have the accelerator train with this method, and return it. Call this on every rank, before ``prepare``.

        For a transformers ``Trainer``, attach to ``trainer.accelerator``.
        """
        _until_attached.close()
        trial, session = Trial.current(), session_of(accelerator)
        if trial is not None and trial.is_ddp:
            return accelerator
        if session is not None and not session.is_from_environment:
            if (session.options, session.job_options) != (self._options, self._job_options):
                raise ValueError(
                    f"This Accelerator already has {session.options.title} with other options, from a demo_config"
                    " block or another plugin. Set them in one place."
                )
            return accelerator
        _check_usable(accelerator)
        if "transformers.trainer" in sys.modules:
            extend_trainer(sys.modules["transformers.trainer"])
            extend_saves(sys.modules["transformers.trainer"])
        if dist.is_initialized():
            apply_timeout(self._job_options)
        handshake_in_group(self._options, on_cpu=accelerator.device.type == "cpu")
        extend_accelerator(Session(accelerator, self._options, self._job_options))
        return accelerator


class DeMoPlugin(Plugin):
    """What a ``demo_config`` block does, said in code. It needs no import hook and no particular launcher.

    .. code-block:: python

        accelerator = DeMoPlugin(topk=32).attach(Accelerator())
        model, optimizer = accelerator.prepare(model, optimizer)

    Under a bare ``srun``, build the plugin before the ``Accelerator``, which then finds its place in the job.

    Args:
        **options: See :class:`~lightning_demo.options.DeMoOptions` and
            :class:`~lightning_demo.options.job.JobOptions`.
    """

    def __init__(self, **options: Unpack[_DeMoKeywords]) -> None:
        super().__init__("demo", options)
        self._await_accelerator()


class MTDAOPlugin(Plugin):
    """Like :class:`DeMoPlugin`, for ``method: mtdao``.

    Args:
        **options: See :class:`~lightning_demo.options.MTDAOOptions` and
            :class:`~lightning_demo.options.job.JobOptions`.
    """

    def __init__(self, **options: Unpack[_MTDAOKeywords]) -> None:
        super().__init__("mtdao", options)
        self._await_accelerator()


def _check_usable(accelerator: Accelerator) -> None:
    for kind, _, name in REFUSED:
        if accelerator.distributed_type == kind:
            raise ValueError(f"{refusal(name)} Turn off one of the two.")
    if accelerator.distributed_type == "FSDP":
        raise ValueError(
            "Accelerate's own FSDP would shard across the slow link. Turn it off, and pass shard=True to the plugin."
        )
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size:
        raise ValueError(f"{refusal('tensor, context or sharded parallelism')} Remove parallelism_config.")
    launched = int(os.environ.get("WORLD_SIZE") or slurm.tasks())
    if accelerator.num_processes < launched:
        raise RuntimeError(
            f"{launched} processes were launched, but Accelerate did not connect them, and each would train alone."
            " On a machine without GPUs, use Accelerator(cpu=True) or set ACCELERATE_USE_CPU=true. Under"
            " srun, build the plugin before the Accelerator, or set the environment variable LIGHTNING_DEMO."
        )
    if has_prepared(accelerator):
        raise RuntimeError(
            "This Accelerator has already prepared a model or an optimizer. Attach the plugin first. If a trainer does"
            " not let you, set the environment variable LIGHTNING_DEMO instead."
        )
