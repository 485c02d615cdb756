"""This process's place among the ranks: its topology and its watchdog. There is one at a time."""

import atexit
import os
import signal
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist

from lightning_demo.differences import describe_disagreement
from lightning_demo.distributed import open_files
from lightning_demo.distributed.barrier import StoreBarrier
from lightning_demo.distributed.communicator import Communicator, backends_of
from lightning_demo.distributed.elastic.communicator import topology_of
from lightning_demo.distributed.elastic.process_group import current_world
from lightning_demo.distributed.elastic.votes import ElasticBarrier
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.distributed.topology import Topology, ranks_per_worker
from lightning_demo.distributed.watchdog import Watchdog
from lightning_demo.options.job import JobOptions
from lightning_demo.torch_patches import set_timeout, timeout_of


class DistributedContext:
    """Exists only where there are several ranks. It has an ``elastic`` world under ``min_workers``."""

    def __init__(self, topology: Topology, watchdog: Watchdog, nodes: int, elastic: ElasticWorld | None = None) -> None:
        self.topology, self.watchdog, self.nodes, self.elastic = topology, watchdog, nodes, elastic
        self.barrier = StoreBarrier(watchdog, topology.intra_node.size) if elastic is None else ElasticBarrier(elastic)
        self.exit_hooks: list[Callable[[], None]] = []  # run while the other ranks can still be reached
        self._world, self._pid, self._has_left = weakref.ref(dist.group.WORLD), os.getpid(), False

    @property
    def is_connected(self) -> bool:
        return self._pid == os.getpid() and dist.is_initialized() and self._world() is dist.group.WORLD

    def leave(self) -> None:
        if self._has_left or self._pid != os.getpid():
            return
        self._has_left = True
        try:
            error = getattr(sys, "last_value", None)
            if error is not None:  # the interpreter is ending on it
                self.watchdog.report(error)
            elif self.is_connected and not self.watchdog.cause:
                for call in self.exit_hooks:
                    call()
        finally:
            self.watchdog.leave()
        if self.is_connected and not self.watchdog.cause:
            self.topology.destroy()


_current: DistributedContext | None = None


def current() -> DistributedContext | None:
    return _current if _current is not None and _current.is_connected else None


def join(local_rank: int, options: JobOptions, settings: Mapping[str, Any]) -> Topology:
    """Check that the ranks' settings agree, form their topology, and start a watchdog. Call it on every rank."""
    global _current
    elastic = current_world()
    if Communicator().size == 1:
        ranks_per_worker([0], options.ranks_per_worker)
        return Topology.of_group()
    if elastic is None and options.min_workers is not None:
        raise RuntimeError(
            "min_workers must be known before the process group is made, and this one was made without it. Build the"
            " plugin before the Accelerator or the TrainingArguments, call lightning_demo.ddp.enable() before"
            " init_process_group(), or set the options in the file that LIGHTNING_DEMO names."
        )
    _current = _connect(local_rank, options, settings) if elastic is None else _connect_elastic(elastic, settings)
    # atexit runs before the frameworks' handlers destroy the group; a spawned worker only runs the finalizer.
    atexit.unregister(leave)
    atexit.register(leave)
    Finalize(None, leave, exitpriority=1)
    return _current.topology


def _connect_elastic(world: ElasticWorld, settings: Mapping[str, Any]) -> DistributedContext:
    """All fits share the world's watchdog, as a rank that fell silent between two would be dropped."""
    ours = current()
    if ours is None:
        ours = DistributedContext(topology_of(world), world.watchdog, world.nodes, world)
    world.watchdog.check()
    world.watchdog.arm()
    _require_same(ours.topology.world.all_gather_object(settings))
    return ours


def _require_same(all_settings: Sequence[Mapping[str, Any]]) -> None:
    disagreement = describe_disagreement(all_settings)
    if disagreement:
        raise RuntimeError(disagreement)


def _connect(local_rank: int, options: JobOptions, settings: Mapping[str, Any]) -> DistributedContext:
    world, previous = Communicator(), current()
    if _current is not None:
        _current.watchdog.stop()
    timeout, is_sound = apply_timeout(options), previous is None or not previous.watchdog.cause
    open_files.make_room_in_launcher(world.size)
    if torch.cuda.device_count():  # the nodes are known only after a collective
        open_files.limit_nccl_sockets(world.size // (options.ranks_per_worker or torch.cuda.device_count()))
    # Only rank 0 writes the report, so its path may differ.
    own = {**settings, **vars(options), "report": None}, local_rank, uuid.uuid4().hex[:8], is_sound
    gathered = world.all_gather_object((*own, open_files.raise_limit()))
    all_settings, local_ranks, names, sound, rooms = zip(*gathered, strict=True)
    _require_same(all_settings)
    node_size = ranks_per_worker(local_ranks, options.ranks_per_worker, whole_node=bool(options.shard))
    if previous is None:  # later fits share the groups
        sockets = open_files.sockets_of_groups(backends_of(None).values(), world.size // node_size, node_size)
        open_files.require_room(rooms, sockets, store_connections=world.size)
    watchdog = Watchdog(names[0], world.rank, world.size, timeout)
    # Engines of an earlier fit carry on with the same object.
    is_same = previous is not None and previous.topology.intra_node.size == node_size
    topology = previous.topology if previous and is_same else Topology.of_group()
    (topology.connect if all(sound) else topology.rebuild)(node_size, timeout)
    # After this collective, every rank has posted its first heartbeat.
    watchdog.liveness.watch(topology.world.all_gather_object(watchdog.liveness.address)[watchdog.successor])
    topology.supervise(watchdog)
    watchdog.start()
    return DistributedContext(topology, watchdog, nodes=max(local_ranks.count(0), 1))


def apply_timeout(options: JobOptions) -> float:
    """Give the default group the job's timeout, and return it. A longer one from the script beats our default."""
    seconds = options.timeout
    if seconds == JobOptions.timeout:
        seconds = max(seconds, timeout_of(dist.group.WORLD).total_seconds())
    set_timeout(dist.group.WORLD, timedelta(seconds=seconds))
    return seconds


def report_sigterm() -> None:
    """Unless the script handles SIGTERM, tell the other ranks why this one ends."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: Any) -> None:
    signal.signal(number, signal.SIG_DFL)
    context = current()
    if context is None:
        signal.raise_signal(number)
    else:
        context.watchdog.report_signal("SIGTERM")
        raise SystemExit(128 + number)


def leave() -> None:
    """It runs as the process exits."""
    if _current is not None:
        _current.leave()
