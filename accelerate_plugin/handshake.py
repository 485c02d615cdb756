"""Checking that every rank runs the plugin, with the same settings, before the first collective.

A rank without it would answer our collectives with DDP's, or never join the group, so this goes through a key-value
store instead.
"""

import json
import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from lightning_demo.differences import describe_differences
from lightning_demo.options import Options
from lightning_demo.torch_patches import default_store

# Launched workers start together, so they differ only by their time to import; GPU clusters' file systems can be slow.
_CPU_IMPORT_SECONDS, _GPU_IMPORT_SECONDS = 30, 180
# A script may do anything before it attaches the plugin in code.
_SCRIPT_SECONDS = 1800
_LINGER_SECONDS = 5
_NOTICE_SECONDS = 20

_is_done = False  # once is enough: the optimizers compare any later plugin's options


def handshake_at_launch(options: Options, on_cpu: bool) -> None:
    if (store := _launcher_store()) is not None:
        seconds = _CPU_IMPORT_SECONDS if on_cpu else _GPU_IMPORT_SECONDS
        _handshake(store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), options, on_cpu, seconds)


def handshake_in_group(options: Options, on_cpu: bool) -> None:
    if dist.is_initialized() and not _is_done:
        store = _launcher_store() or default_store()
        _handshake(store, dist.get_rank(), dist.get_world_size(), options, on_cpu, _SCRIPT_SECONDS)


def _handshake(store: dist.Store, rank: int, size: int, options: Options, on_cpu: bool, seconds: float) -> None:
    global _is_done
    _is_done = True
    store = dist.PrefixStore("lightning-demo/handshake", store)
    store.set(f"settings/{rank}", json.dumps(options.describe() | {"the device": "a CPU" if on_cpu else "a GPU"}))
    if absent := _wait_for(store, "settings", list(range(size)), seconds):
        problem = (
            f"rank {', '.join(map(str, absent))} did not start {options.title} within {seconds} s. That machine's"
            " config file has no demo_config block, or lightning-demo is not installed there"
        )
    else:
        problem = describe_differences([json.loads(store.get(f"settings/{peer}")) for peer in range(size)])
    if problem:
        # The store goes down with the first machine, so let the others read it first.
        store.set(f"read/{rank}", "")
        _wait_for(store, "read", [peer for peer in range(size) if peer not in absent], _LINGER_SECONDS)
        raise RuntimeError(
            f"{options.title}'s ranks disagree: {problem}. Use the same version and settings on every machine."
        )


def _wait_for(store: dist.Store, topic: str, ranks: list[int], seconds: float) -> list[int]:
    """The ranks that have still not posted on the topic after that long."""
    began, notices = time.monotonic(), 1
    while ranks := [rank for rank in ranks if not store.check([f"{topic}/{rank}"])]:
        waited = time.monotonic() - began
        if waited > seconds:
            break
        if waited > notices * _NOTICE_SECONDS:
            notices += 1
            print(
                f"lightning-demo: waiting for rank {', '.join(map(str, ranks))} to start the plugin.", file=sys.stderr
            )
        time.sleep(0.1)
    return ranks


def _launcher_store() -> dist.Store | None:
    """torchrun's store, which exists before any process group."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=5))
