"""A few real steps of each method on the job's own devices: an exchange, an overflow and a resume."""

import io
from collections.abc import Iterator
from math import inf
from typing import cast

import torch

from lightning_demo.cli.findings import Finding, verdict
from lightning_demo.distributed.topology import Topology
from lightning_demo.job.takeover import take_over
from lightning_demo.ops.reductions import checksum
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.options import DeMoOptions, MTDAOOptions, Options
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import engine_of

_SHAPES = ((128, 128), (128,))
_STEPS, _MIDWAY = 4, 3  # MT-DAO ends on an averaging, and is saved between two


class _Training:
    """AdamW, taken over, pulls the weights towards random targets. A worker's ranks get the same gradient."""

    def __init__(self, options: Options, topology: Topology, device: torch.device) -> None:
        self._topology, self._device = topology, device
        self.weights = torch.nn.ParameterList(self._draw(seed=0))
        self.optimizer = cast(WorkerOptimizer, torch.optim.AdamW(self.weights, lr=0.01))
        self.scaler = torch.amp.GradScaler(device.type)
        take_over(self.optimizer, options, topology)

    def step_until(self, end: int, data: int | None = None, overflows: bool = False) -> "_Training":
        """``data`` is the worker whose targets are used; by default each one's own."""
        optimizer, worker = self.optimizer, self._topology.worker if data is None else data
        for step in range(engine_of(optimizer).steps, end):
            engine_of(optimizer).restore_local()
            optimizer.zero_grad()
            pairs = zip(self.weights, self._draw(seed=1 + step + _STEPS * worker), strict=True)
            loss = torch.stack([(weight - target).square().mean() for weight, target in pairs]).sum()
            self.scaler.scale(loss * (inf if overflows else 1)).backward()
            with driver_of(engine_of(optimizer)).under_scaler(self.scaler):
                self.scaler.step(optimizer)
                self.scaler.update()
        return self

    def save(self) -> bytes:
        """Rank 0's checkpoint, on every rank. It goes through memory, so nothing is written to disk."""
        engine_of(self.optimizer).swap_in_average()
        self.optimizer.consolidate_state_dict()
        file = io.BytesIO()
        if self._topology.world.rank == 0:
            torch.save([self.weights.state_dict(), self.optimizer.state_dict()], file)
        data = torch.zeros(self._topology.world.all_gather_object(file.tell())[0], dtype=torch.uint8)
        data.numpy()[: file.tell()] = file.getbuffer()
        self._topology.world.broadcast([data])
        return data.numpy().tobytes()

    def load(self, checkpoint: bytes) -> "_Training":
        weights, optimizer = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self.weights.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer)
        return self

    def checksums(self) -> list[list[int]]:
        """Of each rank's weights."""
        return self._topology.world.all_gather_object([int(checksum(weight)) for weight in self.weights])

    def _draw(self, seed: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(self._device) for shape in _SHAPES]


def run(topology: Topology, device: torch.device, fused: bool = True) -> Iterator[Finding]:
    """Collective."""
    for options in (DeMoOptions(fused=fused), MTDAOOptions(sync_every=2)):
        for name, trial, success in (
            ("exchange", _exchange, "the workers learn from each other, and end with the same bits"),
            ("overflow", _overflow, "one worker's infinite gradient reaches no weight"),
            ("resume", _resume, "a checkpoint continues bit for bit"),
        ):
            yield verdict(f"{options.title} {name}", trial(options, topology, device), success)
    # Whatever the number of workers, as it is the only exchange in which each talks to every other.
    failure = _exchange(DeMoOptions(exchange="two_hops", fused=fused), topology, device)
    yield verdict("DeMo two hops", failure, "the workers reach each tile's owner, and end with the same bits")


def _exchange(options: Options, topology: Topology, device: torch.device) -> str:
    together = _Training(options, topology, device).step_until(_STEPS).checksums()
    if together[0] == _Training(options, topology, device).step_until(_STEPS, data=0).checksums()[0]:
        return "The other workers' data had no effect on rank 0's weights."
    return _disagreement(together)


def _overflow(options: Options, topology: Topology, device: torch.device) -> str:
    training = _Training(options, topology, device).step_until(1)
    scale = training.scaler.get_scale()
    training.step_until(2, overflows=topology.worker == topology.workers - 1).step_until(_STEPS)
    is_finite = all(bool(weight.isfinite().all()) for weight in training.weights)
    finite, scales = zip(*topology.world.all_gather_object((is_finite, training.scaler.get_scale())), strict=True)
    if not all(finite):
        return f"Rank {finite.index(False)}'s weights are no longer finite."
    if scales[-1] >= scale:
        return "The loss scaler of the rank that overflowed did not back off."
    return _disagreement(training.checksums())


def _resume(options: Options, topology: Topology, device: torch.device) -> str:
    original = _Training(options, topology, device).step_until(_MIDWAY)
    checkpoint = original.save()
    expected = original.step_until(_STEPS).checksums()
    if _Training(options, topology, device).load(checkpoint).step_until(_STEPS).checksums() != expected:
        return "The resumed run's weights differ from those of the run that was saved."
    return ""


def _disagreement(checksums: list[list[int]]) -> str:
    differing = [rank for rank, each in enumerate(checksums) if each != checksums[0]]
    cause = "Check that the machines have the same hardware and the same build of torch."
    return f"Rank {differing[0]}'s weights differ from rank 0's. {cause}" if differing else ""
