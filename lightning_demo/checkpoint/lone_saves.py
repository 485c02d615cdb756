"""Lets the first rank of a sharded worker save alone: it fetches the shards of the ranks that have gone on."""

import sys
import weakref
from collections import deque
from functools import cache
from math import ceil
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.checkpoint.shard_server import ShardServer
from lightning_demo.distributed.context import DistributedContext
from lightning_demo.distributed.watchdog import SAME_STEPS_ADVICE, TICK_SECONDS
from lightning_demo.ops.shards import local
from lightning_demo.optim.state_dicts import add_to_next_entry, own_entry
from lightning_demo.sync import checkpoint
from lightning_demo.torch_patches import collectives_begun, is_dtensor

_SECONDS_TO_DRAIN = 1  # for what the script has queued on the GPU since the step

# Not in the hooks themselves, which a copy of the model would inherit.
_of_model: "weakref.WeakKeyDictionary[Module, weakref.ref[LoneSaves]]" = weakref.WeakKeyDictionary()


class _Job(Protocol):
    optimizers: list[Optimizer]

    def agreed_weights_of(self, param: Tensor) -> Tensor: ...


class LoneSaves:
    """Building it is collective.

    A worker's ranks run the same forward passes and collectives, so the counts of those say where each of them is.
    The first rank is alone if the others have gone past its place without asking for the weights there.

    Under NCCL, a collective would not hold the others' hosts back, and they would go on to change their state. So they
    begin a training pass only after the first rank's host has. Nobody waits for a GPU there.
    """

    def __init__(self, job: _Job, context: DistributedContext) -> None:
        self._job, self._context, self._params = weakref.proxy(job), context, list[Tensor]()
        self._passes, self._is_in_training_pass, self._is_leaving = 0, False, False
        self._asked_at: deque[tuple[int, int]] = deque(maxlen=64)
        self._main_stream: Any = None
        self._updated: Any = None  # an event
        ours = weakref.proxy(self)
        self._server = ShardServer(context.topology.intra_node, lambda question: ours._answer(question))
        weakref.finalize(self, self._server.close).atexit = False
        Finalize(None, _leave, args=[weakref.ref(self)], exitpriority=0)

    def add_model(self, module: Module) -> None:
        self._params += filter(is_dtensor, module.parameters())
        if module not in _of_model:
            module.register_state_dict_pre_hook(_note_state_dict)
            module.register_state_dict_post_hook(_complete_state_dict)
        _of_model[module] = weakref.ref(self)
        if self._params:
            self.note_update()

    def note_forward_pass(self) -> None:
        """Call it before anything is changed for the pass."""
        self._passes += 1
        # The first pass after a backward pass gathers weights, so it would need the first rank in any case.
        if torch.is_grad_enabled() and not self._is_in_training_pass:
            self._is_in_training_pass = True
            self._follow_first_rank()

    def note_backward_pass(self) -> None:
        self._is_in_training_pass = False

    def note_update(self) -> None:
        self._is_in_training_pass = False
        self._main_stream = torch.get_device_module(self._device).current_stream(self._device)
        self._updated = self._mark_main_stream()

    def is_alone(self) -> bool:
        """Call it on any rank that needs the whole weights. Only the first rank can be alone."""
        here = self._place()
        self._asked_at.append(here)
        watchdog, barrier = self._context.watchdog, self._context.barrier
        for _ in watchdog.poll(watchdog.grace_period) if not watchdog.cause else ():
            peers = self._server.ask("place", watchdog.timeout)
            if not peers or any(here in peer["asked_at"] for peer in peers):
                break
            if all(
                peer["is_leaving"]
                or barrier.is_still_to_pass(peer["barrier"])
                or any(map(int.__gt__, peer["place"], here))
                for peer in peers
            ):
                return True
        return False

    def gather_optimizer_state(self) -> None:
        """For each optimizer's next ``state_dict``."""
        peers = self._fetch("optimizers")
        for number, optimizer in enumerate(self._job.optimizers):
            add_to_next_entry(optimizer, checkpoint.merge(peer["optimizers"][number] for peer in peers))

    def whole_weights(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """For its sharded entries, on the CPU."""
        peers, wholes = self._fetch("weights"), dict[int, Tensor]()
        numbers = {local(param).data_ptr(): number for number, param in enumerate(self._params)}
        wanted = {name: numbers[local(each).data_ptr()] for name, each in state_dict.items() if is_dtensor(each)}
        for number in set(wanted.values()):
            own = self._job.agreed_weights_of(self._params[number]).cpu()
            wholes[number] = torch.cat([own, *(peer["weights"].pop(number) for peer in peers)])
        return {name: wholes[number] for name, number in wanted.items()}

    @property
    def _device(self) -> torch.device:
        return self._params[0].device

    def _mark_main_stream(self) -> Any:
        event = torch.get_device_module(self._device).Event()
        event.record(self._main_stream)
        return event

    def _follow_first_rank(self) -> None:
        watchdog = self._context.watchdog
        watchdog.sharded_passes += 1
        for _ in range(ceil(watchdog.timeout / TICK_SECONDS)):
            if self._server.pass_point(TICK_SECONDS):
                return
            watchdog.check()
        watchdog.fail(
            watchdog.diagnose()
            or f"Rank {watchdog.rank} began a forward pass after {watchdog.steps} steps, and the first rank of its node"
            f" did not within the `timeout` of {watchdog.timeout:g} s. {SAME_STEPS_ADVICE}"
        )

    def _place(self) -> tuple[int, int]:
        return self._passes, collectives_begun()

    def _fetch(self, what: str) -> list[dict[str, Any]]:
        watchdog = self._context.watchdog
        # So that no other rank's GPU still waits in a collective that this rank has begun.
        self._mark_main_stream().synchronize()
        peers = self._server.ask(f"{what} {watchdog.steps}", watchdog.timeout)
        if not peers or not all(peers):
            raise RuntimeError(
                f"Rank {watchdog.rank} is saving without the others, and could not get their shards of"
                " this step, so nothing is written. Save on every rank."
            )
        return peers

    def _answer(self, question: str) -> dict[str, Any]:
        watchdog = self._context.watchdog
        if question == "place":
            where = {"place": self._place(), "barrier": watchdog.barrier, "is_leaving": self._is_leaving}
            return {**where, "asked_at": list(self._asked_at)}  # last, so that it covers the place
        (what, steps), updated = question.split(), self._updated
        if watchdog.steps != int(steps):  # and so the update may never end
            return {}
        self._wait_for_device(updated)
        if what == "weights":
            state: Any = dict(enumerate(map(self._job.agreed_weights_of, self._params)))
        else:
            state = list(map(own_entry, self._job.optimizers))
        return {what: state} if watchdog.steps == int(steps) else {}

    def _wait_for_device(self, updated: Any) -> None:
        """The last update must end. The rest may not, as a collective of the script may wait for the rank that asks."""
        if self._device.type == "cuda":
            torch.cuda.set_stream(_stream_for_answers(self._device))
        updated.synchronize()
        queued = self._mark_main_stream()
        for _ in self._context.watchdog.poll(_SECONDS_TO_DRAIN):
            if queued.query():
                break


@cache
def _stream_for_answers(device: torch.device) -> torch.cuda.Stream:
    """torch deals out 32 streams in turn, so one for each answer would sooner or later be NCCL's or FSDP2's."""
    return torch.cuda.Stream(device)


def _leave(reference: "weakref.ref[LoneSaves]") -> None:
    """A script may export its model on the first rank after the others have run out of script."""
    saves = reference()
    if saves is not None:
        saves._is_leaving, watchdog = True, saves._context.watchdog
        saves._server.close(0 if watchdog.cause or hasattr(sys, "last_value") else watchdog.grace_period)


def _saves_of(module: Module) -> LoneSaves | None:
    return _of_model[module]() if module in _of_model else None


def _note_state_dict(module: Module, prefix: str, keep_vars: bool) -> None:
    """At once, as a later hook may wait at a barrier."""
    saves = _saves_of(module)
    if saves:
        saves._asked_at.append(saves._place())


def _complete_state_dict(module: Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    saves = _saves_of(module)
    if saves and saves.is_alone():
        state_dict.update(
            saves.whole_weights({name: each for name, each in state_dict.items() if name.startswith(prefix)})
        )
