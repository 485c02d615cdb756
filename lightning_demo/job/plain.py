"""The job of a plain ``DistributedDataParallel`` script, whose calls to torch stand in for a framework's hooks."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.checkpoint.folders import write_atomically
from lightning_demo.checkpoint.saving import Save
from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.handshake import handshake_in_group
from lightning_demo.distributed.topology import group_of
from lightning_demo.job.loop import LoopJob
from lightning_demo.job.sources import parts_of
from lightning_demo.optim.state_dicts import consolidate
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions
from lightning_demo.replicas.node_replica import shares_buffers
from lightning_demo.report.savings import ClosingReport, Savings
from lightning_demo.sync.checkpoint import MARK
from lightning_demo.sync.params import tensors_of

_SAVE = "calls optimizer.state_dict()"


class _Errand(NamedTuple):
    """Why a rank has stopped for the others."""

    kind: Literal["barrier", "end", "model", "optimizer"]
    optimizer: int = 0  # its place in the job


class PlainJob(LoopJob):
    """Such a script evaluates and saves on rank 0 alone. Ranks that wait for it, at a barrier or at their end, take
    part in whatever it does until it arrives there too.
    """

    def __init__(self, options: Options, job_options: JobOptions, device: torch.device) -> None:
        """Collective. ``device`` is the model's."""
        if device.type == "cuda":
            torch.cuda.set_device(device)  # DDP does not need that, but NCCL sends our small messages from there
        handshake_in_group(options, on_cpu=device.type == "cpu")
        self._scaler_in_step: Any = None
        super().__init__(options, job_options, _local_rank(), lambda: self._scaler_in_step, savings=Savings())
        self.is_in_step = self._is_in_backward = self._is_saving = self._expects_backward = self._has_ended = False
        self._taken_over: WeakSet[Optimizer] = WeakSet()
        self._backed_off: dict[Any, dict[str, Any]] = {}  # the state that a scaler gets after its update
        self._barrier_at: int | None = None
        self._report = ClosingReport(self.savings)
        ours = context.current()
        if ours is not None:
            ours.exit_hooks.insert(0, self.end)
        if self.membership is not None:
            self.membership.save_last = self._save_last

    def add_ddp_model(self, module: Module, ddp_arguments: Mapping[str, Any]) -> Any:
        """Returns the process group in which DDP is to average its gradients: the worker's. Collective."""
        if module not in self.models:  # a script wraps it again after it has unfrozen some parameters
            self.add_model(module, share_buffers=shares_buffers(ddp_arguments))
        return group_of(self.topology.intra_node.size, 1, context.apply_timeout(self.job_options))

    def trains(self, optimizer: Optimizer) -> bool:
        """Whether it holds a parameter of a wrapped model."""
        return optimizer in self._taken_over or self._first_parameter_in(optimizer) is not None

    def to_take_over(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """The new ones that no other wraps, in the same order on every rank."""
        wrapped = {part for each in optimizers for part in parts_of(each)}
        new = [
            each for each in optimizers if each not in wrapped and each not in self._taken_over and self.trains(each)
        ]
        return sorted(new, key=lambda each: (self._first_parameter_in(each), type(each).__name__))

    def _first_parameter_in(self, optimizer: Optimizer) -> int | None:
        held = set(tensors_of(optimizer.param_groups))
        params = (param for model in self.models for param in model.parameters())
        return next((place for place, param in enumerate(params) if param in held), None)

    def all_arrive_eventually(self, topic: str) -> bool:
        """Like :meth:`all_arrive`, but a rank that is only slow is waited for."""
        ours = context.current()
        return ours is None or ours.barrier.propose_patiently(topic)

    def take_over_and_load(self, optimizer: Optimizer, loaded: dict[str, Any] | None) -> None:
        """``loaded`` is a checkpoint of ours that the script has given it already. Collective."""
        if loaded is not None:
            optimizer.param_groups[0].pop(MARK, None)
        line = self.take_over(optimizer)
        if self.topology.world.rank == 0:
            print(line, flush=True)
        if loaded is not None:
            optimizer.load_state_dict(loaded)
        self._taken_over.update(_with_parts(optimizer))

    def expect_backward(self) -> None:
        """Any backward pass between a step and a wrapped model's next forward pass is another network's."""
        self._expects_backward = True

    def backward(self, run: Callable[[], None], loss: Any) -> None:
        if not self._expects_backward or self._is_in_backward:  # activation checkpointing may nest them
            run()
            return
        torch.compiler.disable(self.before_backward)(loss)
        self._is_in_backward = True
        try:
            run()
        finally:
            self._is_in_backward = False
        torch.compiler.disable(self.after_backward)()

    @torch.compiler.disable
    def step(self, run: Callable[[], Any], optimizer: Optimizer, scaler: Any) -> Any:
        """``run`` is the optimizer's step or, with a ``scaler``, the scaler's."""
        if optimizer not in self._taken_over:
            return run()
        self.is_in_step, self._scaler_in_step = True, scaler
        before = {} if scaler is None else scaler.state_dict()
        try:
            with self.stepping(optimizer):
                result = run()
        finally:
            self.is_in_step, self._scaler_in_step, self._expects_backward = False, None, False
        # A worker has overflowed. The old scale must last until update(), as it is on other optimizers' gradients.
        if before and scaler.get_scale() != before["scale"]:
            self._backed_off[scaler] = scaler.state_dict()
            scaler.load_state_dict(before)
        self.savings.collect([optimizer])
        return result

    def update_scaler(self, update: Callable[..., None], scaler: Any, new_scale: Any = None) -> None:
        update(scaler, new_scale)
        state = self._backed_off.pop(scaler, None)
        if state is not None and new_scale is None:
            scaler.load_state_dict(state)

    @override
    def before_barrier(self) -> None:
        if self._steps and not self._awaits_backward:
            self._wait_for_others("barrier")

    @contextmanager
    def saving(self, optimizer: Optimizer) -> Iterator[None]:
        """Wrap an optimizer's ``state_dict``. A rank that was alone here a step ago does not wait again."""
        was_saving, self._is_saving = self._is_saving, True
        try:
            if not was_saving and optimizer in self.optimizers and self._steps:
                errand = _Errand("optimizer", self.optimizers.index(optimizer))
                if self._is_recent(self._alone_at.get(_SAVE)) or not self._meet(errand):
                    self._alone_at[_SAVE] = self._steps
                elif self._averaged_at != self._steps:
                    self._note_averaging(_SAVE)
            yield
        finally:
            self._is_saving = was_saving

    def consolidate(self, optimizer: Optimizer) -> None:
        """Gather every worker's state on rank 0, whatever its size. Collective."""
        self.require("a call to consolidate_state_dict()")
        self.begin_save()
        self._consolidate(optimizer)

    @override
    def counts(self) -> dict[str, Any]:
        return super().counts() | {"barrier_at": self._barrier_at}

    @override
    def load_counts(self, counts: Mapping[str, Any]) -> None:
        super().load_counts(counts)
        self._barrier_at = counts["barrier_at"]

    def _save_last(self, name: str, is_apart: bool) -> Path:
        """The script's own format is unknown, so this has a list of state dicts for each kind of thing."""
        self.begin_save()
        self._is_saving = True  # the job ends here
        for optimizer in self.optimizers:
            consolidate(optimizer)
        parts: Any = {"models": self.models, "optimizers": self.optimizers, "stateful": self.in_loop}
        contents = {kind: [each.state_dict() for each in items] for kind, items in parts.items()}
        if self.topology.world.rank == 0:
            write_atomically(Path(f"{name}.pt"), partial(torch.save, contents))
        return Path(f"{name}.pt").absolute()

    def end(self) -> None:
        """Give every rank the final model, and print the report."""
        if self._has_ended:
            return
        self._has_ended = True
        if self._steps and self._wait_for_others("end"):
            self.finish()
        if not self._steps and self.topology.world.rank == 0 and sys.exc_info()[1] is None:
            print(f"lightning-demo: no optimizer took a step with {self.options.title}.", file=sys.stderr)
        self.release()
        self.savings.collect(self.optimizers)
        self._report.show()
        self.forget()

    @override
    def _average_if_all_arrive(self) -> bool:
        return self.is_synchronized or bool(self._meet(_Errand("model")))

    def _wait_for_others(self, kind: Literal["barrier", "end"]) -> bool:
        """Returns whether they have all come for the same reason."""
        while kinds := self._meet(_Errand(kind)):
            if kinds <= {"barrier", "end"}:
                return kinds == {kind}
        return False

    def _meet(self, errand: _Errand) -> set[str]:
        """If all ranks arrive, do what any of them has come for. Returns the kinds of their errands, or none."""
        errands = [_Errand(*each) for each in self.gather_if_all_arrive("a barrier, an evaluation or a save", errand)]
        if len(errands) < self.topology.world.size:
            return set()
        kinds: set[str] = {each.kind for each in errands}
        if "optimizer" in kinds:
            if not Save(self).is_too_large_to_gather():
                for number in sorted({each.optimizer for each in errands if each.kind == "optimizer"}):
                    self._consolidate(self.optimizers[number])
        # A barrier after every step is no sign that the script is about to look at the model.
        elif kinds != {"barrier"} or not self._is_recent(self._barrier_at):
            self.swap_in_average(verify=True)
        if kinds == {"barrier"}:
            self._barrier_at = self._steps
        return kinds

    def _consolidate(self, optimizer: Optimizer) -> None:
        was_saving, self._is_saving = self._is_saving, True  # it takes each rank's state_dict
        try:
            consolidate(optimizer)
        finally:
            self._is_saving = was_saving


def _with_parts(optimizer: Optimizer) -> list[Optimizer]:
    return [optimizer, *(each for part in parts_of(optimizer) for each in _with_parts(part))]


def _local_rank() -> int:
    """torchrun says it. A script that starts its own processes need not."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    world = Communicator()
    hosts = world.all_gather_object(socket.gethostname())
    return hosts[: world.rank].count(hosts[world.rank])
