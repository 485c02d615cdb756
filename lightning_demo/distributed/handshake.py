"""Checking that every rank runs the method, with the same settings, before the first collective.

A rank without it would answer our collectives with DDP's, or never join the group, so this goes through a key-value
store instead.
"""

import json
import os
import sys
import time
import zlib
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.elastic.process_group import current_world
from lightning_demo.options import Options
from lightning_demo.torch_patches import default_store

# Launched workers start together, so they differ only by their time to import; GPU clusters' file systems can be slow.
_CPU_IMPORT_SECONDS, _GPU_IMPORT_SECONDS = 30, 180
# A script may do anything before it turns the method on in code.
_SCRIPT_SECONDS = 1800
_LINGER_SECONDS = 5
_NOTICE_SECONDS = 20
_POLLS_A_SECOND = 400  # of all ranks together

_is_done = False  # once is enough: the optimizers compare any later job's options


def handshake_at_launch(options: Options, on_cpu: bool) -> None:
    store = _launcher_store()
    if store is not None:
        seconds = _CPU_IMPORT_SECONDS if on_cpu else _GPU_IMPORT_SECONDS
        _handshake(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), options, on_cpu, seconds)


def handshake_in_group(options: Options, on_cpu: bool) -> None:
    if dist.is_initialized() and not _is_done and current_world() is None:  # which has compared the settings
        store = _launcher_store() or default_store()
        _handshake(store, dist.get_rank(), dist.get_world_size(), options, on_cpu, _SCRIPT_SECONDS)


def _handshake(store: dist.Store, rank: int, size: int, options: Options, on_cpu: bool, seconds: float) -> None:
    global _is_done
    _is_done = True
    store = dist.PrefixStore("lightning-demo/handshake", store)
    settings = json.dumps(options.describe() | {"the device": "a CPU" if on_cpu else "a GPU"})
    store.set(f"settings/{rank}", settings)
    # Counters keep each rank's share to a few round trips. Only a failure makes it read what the others posted.
    agreeing = f"agreeing/{zlib.crc32(settings.encode())}"
    store.add(agreeing, 1)
    store.append("ranks", f"{rank} ")  # type: ignore[attr-defined]
    store.add("arrived", 1)

    def absent() -> list[int]:
        return sorted(set(range(size)) - set(map(int, store.get("ranks").split())))

    for _ in _wait_for(store, "arrived", size, seconds, size):
        print(
            f"lightning-demo: waiting for rank {_listed(absent())} to start {options.title}. Is it turned on there?",
            file=sys.stderr,
        )
    if store.add(agreeing, 0) >= size:
        return
    missing = absent()
    if missing:
        problem = (
            f"rank {_listed(missing)} did not start {options.title} within {seconds} s. On that machine,"
            " LIGHTNING_DEMO is not set, the config file has no demo_config block, or lightning-demo is not installed"
        )
    else:
        posted = store.multi_get([f"settings/{peer}" for peer in range(size)])
        problem = describe_differences(list(map(json.loads, posted)))
    if problem:
        # The store goes down with the first machine, so let the others read it first.
        store.add("read", 1)
        list(_wait_for(store, "read", size - len(missing), _LINGER_SECONDS, size))
        raise RuntimeError(
            f"{options.title}'s ranks disagree: {problem}. Use the same version and settings on every machine."
        )


def _wait_for(store: dist.Store, counter: str, count: int, seconds: float, size: int) -> Iterator[None]:
    """Until the counter is that high, or the time is up. It yields whenever the user should hear of the wait."""
    began, notices = time.monotonic(), 1
    while store.add(counter, 0) < count and (waited := time.monotonic() - began) < seconds:
        if waited > notices * _NOTICE_SECONDS:
            notices += 1
            yield
        time.sleep(max(0.1, size / _POLLS_A_SECOND))


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks))


def _launcher_store() -> dist.Store | None:
    """torchrun's store, which exists before any process group."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=5))
