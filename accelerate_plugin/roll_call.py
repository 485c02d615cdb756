"""Checking that every rank runs the plugin, with the same settings, before the first collective.

A rank without it would answer our collectives with DDP's, so this goes through a key-value store instead.
"""

import json
import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist

from lightning_demo import __version__
from lightning_demo.differences import describe_differences
from lightning_demo.options import DeMoOptions

_POLL_SECONDS = 0.05
_NOTICE_SECONDS = 30
# A launched worker announces itself as it imports Accelerate. Under gloo all have done so once the group exists;
# NCCL's group does not wait, so a rank may still be importing.
_PATIENCE_SECONDS = {"gloo": 5}
_DEFAULT_PATIENCE_SECONDS = 180
_FAREWELL_SECONDS = 5

_announced: list[dist.Store] = []
_called: list[DeMoOptions] = []


def announce(options: DeMoOptions) -> None:
    """Post our settings early, so that a rank that is merely slow is not taken for one without the plugin."""
    if (store := _launcher_store()) is not None:
        store.set(os.environ["RANK"], _card(options))
        _announced.append(store)


def call_roll(options: DeMoOptions) -> None:
    if not dist.is_initialized() or dist.get_world_size() == 1 or _called:
        return  # once is enough: the optimizers compare any later plugin's options
    _called.append(options)
    store = _announced[0] if _announced else _launcher_store() or _group_store()
    ranks = range(dist.get_world_size())
    store.set(str(dist.get_rank()), _card(options))
    patience = _PATIENCE_SECONDS.get(dist.get_backend(), _DEFAULT_PATIENCE_SECONDS)
    absent = _wait_for(
        store, {rank: str(rank) for rank in ranks}, patience if _announced else store.timeout.total_seconds()
    )
    if absent:
        problem = (
            f"rank {', '.join(map(str, absent))} did not start DeMo. That machine's config file has no demo_config"
            " block, or lightning-demo is not installed there"
        )
    else:
        problem = describe_differences([json.loads(store.get(str(rank))) for rank in ranks])
    if problem:
        # The store goes down with the first machine, so let the others read it first.
        store.set(f"read/{dist.get_rank()}", "")
        _wait_for(store, {rank: f"read/{rank}" for rank in ranks if rank not in absent}, _FAREWELL_SECONDS)
        raise RuntimeError(f"DeMo's ranks disagree: {problem}. Use the same version and settings on every machine.")


def _card(options: DeMoOptions) -> str:
    return json.dumps({"the lightning-demo version": __version__, "method": "demo", **vars(options)})


def _wait_for(store: dist.Store, keys: dict[int, str], seconds: float) -> list[int]:
    """The ranks whose keys are still missing after that long."""
    began, notices = time.monotonic(), 1
    while keys := {rank: key for rank, key in keys.items() if not store.check([key])}:
        waited = time.monotonic() - began
        if waited > seconds:
            break
        if waited > notices * _NOTICE_SECONDS:
            notices += 1
            print(
                f"lightning-demo: still waiting for rank {', '.join(map(str, keys))} to start DeMo.",
                file=sys.stderr,
            )
        time.sleep(_POLL_SECONDS)
    return list(keys)


def _launcher_store() -> dist.Store | None:
    """torchrun's store, which exists before any process group."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=30))
    return dist.PrefixStore(f"lightning-demo/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _group_store() -> dist.Store:
    # Private: tests/test_private_hooks.py fails when it moves.
    return dist.PrefixStore("lightning-demo", dist.distributed_c10d._get_default_store())
