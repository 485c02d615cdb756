"""The other side of ``donor.py``: getting the job's state."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_demo.distributed.elastic.communicator import follow
from lightning_demo.distributed.elastic.discovery import Refused
from lightning_demo.distributed.elastic.roster import Member
from lightning_demo.distributed.elastic.sockets import Connection, ask
from lightning_demo.distributed.elastic.world import ElasticWorld
from lightning_demo.distributed.serialization import dumps, loads
from lightning_demo.membership.offers import take_offer
from lightning_demo.membership.state import HasState, held_tensors, load_state
from lightning_demo.units import show_bytes

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.5
_SHORT_READ_SECONDS = 1.0

ReadUpTo = Callable[[Any], None]


def get_admitted(
    job: HasState, world: ElasticWorld, description: Mapping[str, Any], read_up_to: ReadUpTo
) -> dict[str, Any]:
    """Returns the state at which the job now waits for this rank. If a donor is lost, another is asked."""
    rank, size = world.place.rank, world.worker_size
    if rank % size == 0:
        world.tell("The job is running already. This worker catches up with its data and its state.")
    while True:
        members = world.find_members(world.mesh.drop_after * 2)
        with suppress(OSError, StopIteration):
            donor = next(member for member in members if member.rank % size == rank % size)
            state, generation = _get_state(job, world, donor, description, read_up_to)
            while world.generation <= generation:  # the job regroups after a handover, with this rank or without
                time.sleep(_POLL_SECONDS)
                members = world.find_members(world.mesh.drop_after * 2)
            if any(member.id == world.mesh.own.id for member in members):
                return state
        time.sleep(_RETRY_SECONDS)


def load_as_donor(job: HasState, state: Mapping[str, Any]) -> None:
    """A checkpoint is kept by worker, so this rank loads it in the place of the one that it came from."""
    follow(job.topology, state["ranks"], state["rank"])
    load_state(job, state)


def _catch_up_with_data(donor: Member, read_up_to: ReadUpTo) -> None:
    """Until so little is left that the others can wait for it."""
    while True:
        position, began = ask(donor.address, {"kind": "position"})["position"], time.monotonic()
        try:
            if position is not None:
                read_up_to(position)
        except OSError as error:  # which would be taken for the loss of the donor
            raise RuntimeError(f"This rank could not read its data up to the job's position: {error}") from error
        if time.monotonic() - began < _SHORT_READ_SECONDS:
            return


def _get_state(
    job: HasState, world: ElasticWorld, donor: Member, description: Mapping[str, Any], read_up_to: ReadUpTo
) -> tuple[dict[str, Any], int]:
    _catch_up_with_data(donor, read_up_to)
    world.discovery.introduce_to(donor)
    received: dict[str, Tensor] = {}
    with Connection.to(donor.address, world.mesh.drop_after) as connection:
        connection.send({"kind": "state", "rank": world.place.rank, "id": world.mesh.own.id})
        connection.receive()
        connection.send({}, dumps(description))
        while True:
            before = connection.moved_bytes
            header, data = connection.receive()
            if header["kind"] == "refused":
                raise Refused(
                    f"Rank {world.place.rank} cannot join the running job: {header['why']}. Start it with the same"
                    " command, model and options."
                )
            if header["kind"] == "handover":
                state = take_offer(connection, data, received, held_tensors(job))
                world.tell(
                    f"It has got {show_bytes(connection.moved_bytes)} from rank {donor.rank}. The job has waited for"
                    f" the last {show_bytes(connection.moved_bytes - before)}."
                )
                return state, header["generation"]
            if header["kind"] == "snapshot":
                snapshot = take_offer(connection, data, received, held_tensors(job))
                if header["replays"]:
                    load_as_donor(job, snapshot)
                del snapshot
                _catch_up_with_data(donor, read_up_to)
            if header["kind"] == "update":
                with torch.no_grad():
                    job.engines[header["engine"]].replay(loads(data))
            if header["kind"] != "wait":
                connection.send({})
