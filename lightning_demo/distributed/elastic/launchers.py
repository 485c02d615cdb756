"""torchrun's agents wait for each other as they start and as they end. The job answers for those that cannot."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from lightning_demo.distributed.elastic.sockets import CONNECT_SECONDS, Address
from lightning_demo.torch_patches import announce_agents, release_agents


def is_under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def answer_for_running_nodes(master: Address, local_ranks: Sequence[int]) -> None:
    """A new agent on node 0 starts no rank until the other nodes' agents have called, which they did long ago."""
    firsts = [rank for rank, local_rank in enumerate(local_ranks) if local_rank == 0]
    sizes = [end - first for first, end in zip(firsts, [*firsts[1:], len(local_ranks)], strict=True)]
    with suppress(OSError, RuntimeError):
        calls = [_call(master, len(sizes)) for _ in sizes[1:]]  # it counts them
        announce_agents(calls[0], sizes)


def excuse_lost_nodes(master: Address) -> None:
    """The agents would wait five minutes for them."""
    with suppress(OSError, RuntimeError):
        release_agents(_call(master, None))


def _call(master: Address, nodes: int | None) -> dist.Store:
    socket.create_connection(master, CONNECT_SECONDS).close()  # torch would try again and again, and log each failure
    store = dist.TCPStore(*master, nodes, timeout=timedelta(seconds=CONNECT_SECONDS))
    return dist.PrefixStore(os.environ["TORCHELASTIC_RUN_ID"], store)
