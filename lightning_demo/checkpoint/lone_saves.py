"""Lets the first rank of a sharded worker save alone: it fetches the shards of the ranks that have gone on."""

import sys
import weakref
from collections import deque
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.checkpoint.shard_server import ShardServer
from lightning_demo.distributed.context import DistributedContext
from lightning_demo.ops.shards import local
from lightning_demo.optim.state_dicts import own_entry
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import engine_of
from lightning_demo.torch_patches import collectives_begun, is_dtensor

# Not in the hooks themselves, which a copy of the model would inherit.
_of_model: "weakref.WeakKeyDictionary[Module, weakref.ref[LoneSaves]]" = weakref.WeakKeyDictionary()


class _Job(Protocol):
    optimizers: list[Optimizer]

    def agreed_weights_of(self, param: Tensor) -> Tensor: ...


class LoneSaves:
    """Building it is collective.

    A worker's ranks run the same forward passes and collectives, so the counts of those say where each of them is.
    The first rank is alone if the others have gone past its place without asking for the weights there.
    """

    def __init__(self, job: _Job, context: DistributedContext) -> None:
        self._job, self._context, self._params = weakref.proxy(job), context, list[Tensor]()
        self._passes, self._is_leaving = 0, False
        self._asked_at: deque[tuple[int, int]] = deque(maxlen=64)
        self._updated: torch.cuda.Event | None = None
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

    def note_forward_pass(self) -> None:
        self.note_update()
        self._passes += 1

    def note_update(self) -> None:
        if self._params[0].is_cuda:
            self._updated = torch.cuda.current_stream(self._params[0].device).record_event()

    def is_alone(self) -> bool:
        """Call it on any rank that needs the whole weights. Only the first rank can be alone."""
        self._asked_at.append(here := self._place())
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
            engine_of(optimizer).gathered = checkpoint.merge(peer["optimizers"][number] for peer in peers)

    def whole_weights(self, state_dict: dict[str, Any]) -> dict[str, Tensor]:
        """For its sharded entries, on the CPU."""
        peers, wholes = self._fetch("weights"), dict[int, Tensor]()
        numbers = {local(param).data_ptr(): number for number, param in enumerate(self._params)}
        wanted = {name: numbers[local(each).data_ptr()] for name, each in state_dict.items() if is_dtensor(each)}
        for number in set(wanted.values()):
            own = self._job.agreed_weights_of(self._params[number]).cpu()
            wholes[number] = torch.cat([own, *(peer["weights"].pop(number) for peer in peers)])
        return {name: wholes[number] for name, number in wanted.items()}

    def _place(self) -> tuple[int, int]:
        return self._passes, collectives_begun()

    def _fetch(self, what: str) -> list[dict[str, Any]]:
        peers = self._server.ask(what, self._context.watchdog.timeout)
        if not peers or any(peer["steps"] != self._context.watchdog.steps for peer in peers):
            raise RuntimeError(
                f"Rank {self._context.watchdog.rank} is saving without the others, and could not get their shards of"
                " this step, so nothing is written. Save on every rank."
            )
        return peers

    def _answer(self, question: str) -> dict[str, Any]:
        watchdog = self._context.watchdog
        if question == "place":
            where = {"place": self._place(), "barrier": watchdog.barrier, "is_leaving": self._is_leaving}
            return {**where, "asked_at": list(self._asked_at)}  # last, so that it covers the place
        if self._updated is not None:  # the main stream may be waiting for the rank that asks
            torch.cuda.set_stream(torch.cuda.Stream(self._params[0].device))
            self._updated.synchronize()
        state = {"steps": watchdog.steps}
        if question == "weights":
            return {**state, "weights": dict(enumerate(map(self._job.agreed_weights_of, self._params)))}
        return {**state, "optimizers": list(map(own_entry, self._job.optimizers))}


def _leave(reference: "weakref.ref[LoneSaves]") -> None:
    """A script may export its model on the first rank after the others have run out of script."""
    if (saves := reference()) is not None:
        saves._is_leaving, watchdog = True, saves._context.watchdog
        saves._server.close(0 if watchdog.cause or hasattr(sys, "last_value") else watchdog.grace_period)


def _saves_of(module: Module) -> LoneSaves | None:
    return _of_model[module]() if module in _of_model else None


def _note_state_dict(module: Module, prefix: str, keep_vars: bool) -> None:
    """At once, as a later hook may wait at a barrier."""
    if saves := _saves_of(module):
        saves._asked_at.append(saves._place())


def _complete_state_dict(module: Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (saves := _saves_of(module)) and saves.is_alone():
        state_dict.update(
            saves.whole_weights({name: each for name, each in state_dict.items() if name.startswith(prefix)})
        )
