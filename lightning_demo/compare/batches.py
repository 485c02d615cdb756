"""The batches of a rank's training loaders: counting them, and giving every run the same ones."""

from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

import torch

from lightning_demo.compare import patches
from lightning_demo.torch_patches import samples_in


class Batches:
    def __init__(self) -> None:
        # By the data set's id.
        self._samples_of_step, self._steps_with_samples = Counter[int](), Counter[int]()
        self._steps, self._numbers = 0, count()
        self._common: Path | None = None

    def choose(self, dataset: Any, batch: Any) -> Any:
        """What the loader is to yield."""
        self._samples_of_step[id(dataset)] += samples_in(batch)
        if self._common is None or not self._is_for_training(id(dataset)):
            return batch
        path = self._common / f"{next(self._numbers)}.pt"
        if path.exists():
            return torch.load(path, weights_only=False)
        unfinished = path.with_suffix(".part")
        torch.save(patches.with_own_memory(batch), unfinished)
        unfinished.replace(path)
        return batch

    def end_step(self) -> int:
        """Returns the number of samples that were loaded for it."""
        self._steps += 1
        self._steps_with_samples.update(self._samples_of_step.keys())
        samples = sum(number for dataset, number in self._samples_of_step.items() if self._is_for_training(dataset))
        self._samples_of_step.clear()
        return samples

    def make_common(self, folder: Path) -> None:
        """The first run leaves its batches there from now on, and the others take those in place of their own."""
        folder.mkdir(exist_ok=True)
        self._common = folder

    def _is_for_training(self, dataset: int) -> bool:
        return 2 * self._steps_with_samples[dataset] > self._steps
