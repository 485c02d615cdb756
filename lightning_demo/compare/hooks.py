"""What the start-up hook does during a trial: at start-up, and after the import of each of some modules."""

import os
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from lightning_demo.options.trial import Trial

# For each module, the function of this package that extends it. They need torch, so they are loaded late.
_EXTENSIONS = {
    "torch": "recording.start",
    "torch.distributed.launcher.api": "nodes.extend_torchrun",
    "lightning_demo.job.job": "recording.extend_job",
    "lightning.pytorch.trainer.trainer": "under_lightning.extend_trainer",
    "pytorch_lightning.trainer.trainer": "under_lightning.extend_trainer",
    "lightning.fabric.fabric": "under_lightning.extend_fabric",
    "lightning_fabric.fabric": "under_lightning.extend_fabric",
    "accelerate.state": "under_accelerate.extend_state",
    "accelerate.accelerator": "under_accelerate.extend_accelerator",
    "transformers.trainer": "under_accelerate.extend_trainer",
}


class TrialHooks:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def install(self) -> dict[str, Callable[[ModuleType], None]]:
        """Returns what is to be done for each module."""
        if not self._is_in_sandbox():
            raise RuntimeError(
                "It was started outside the sandbox, as by srun or ssh, and could change your files. Start compare"
                " itself on the node, as in: srun --ntasks 1 lightning-demo compare -- python train.py"
            )
        if self._trial.shared_gpus and "TORCHELASTIC_RUN_ID" in os.environ:
            _see_one_gpu(self._trial.shared_gpus)
        return dict.fromkeys(_EXTENSIONS, _extend)

    def _is_in_sandbox(self) -> bool:
        if self._trial.guarded_file is None:
            return True
        try:
            os.close(os.open(self._trial.guarded_file, os.O_WRONLY))
        except OSError as error:
            return not isinstance(error, FileNotFoundError)  # which means another machine
        return False


def _extend(module: ModuleType) -> None:
    home, name = _EXTENSIONS[module.__name__].split(".")
    getattr(import_module(f"lightning_demo.compare.{home}"), name)(module)


def _see_one_gpu(gpus: list[str]) -> None:
    """Scripts take the local rank for the index of their GPU. So each rank looks like a node with a single one."""
    rank = os.environ["RANK"]
    os.environ.update(CUDA_VISIBLE_DEVICES=gpus[int(rank) % len(gpus)], GROUP_RANK=rank)
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
