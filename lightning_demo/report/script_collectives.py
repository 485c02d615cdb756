"""The collectives that the script and its frameworks make across the slow link, by the line that makes each.

Only the stack says which line that is, so it is read for each collective.
"""

import inspect
import sys
import traceback
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_demo.distributed.traffic import Traffic
from lightning_demo.sync.reducers import AllGather, AllReduce, Cost
from lightning_demo.torch_patches import calling_around_collectives

# gloo's and TCP's headers, the receiver's notices that it is ready, and the acknowledgements, by the kernel's count.
_BYTES_A_ROUND, _BYTES_A_ROUND_OF = 330, {"all_gather": 770, "all_reduce": 150, "barrier": 190}
_STEPS_IN_A_ROW = 8
# Modules that only pass a collective on.
_PLUMBING = (
    *("torch.", "contextlib.", "accelerate.", "accelerate_plugin.", "lightning_demo.", "torchmetrics."),
    *("lightning.fabric.", "lightning_fabric.", "lightning.pytorch.strategies.", "pytorch_lightning.strategies."),
    *("lightning.pytorch.core.module.", "pytorch_lightning.core.module.", "lightning_utilities."),
    "transformers.trainer_pt_utils.",
)
_WRAPPERS = (f"{__name__}.", "lightning_demo.torch_patches.", "lightning_demo.wrapping.")


def calling_frame() -> FrameType:
    """The innermost one that is the script's, or its trainer's."""
    for frame in _frames(inspect.currentframe()):
        if not _module_of(frame).startswith(_PLUMBING):
            break
    return frame


class ScriptCollectives:
    """It counts from a job's first step until :meth:`stop`, so set-up is left out."""

    def __init__(self, ranks_per_worker: int, warns: bool) -> None:
        self._ranks_per_worker, self._warns = ranks_per_worker, warns
        self._by_line: dict[str, Traffic] = defaultdict(Traffic)
        self._streak = 0
        self._patches, self._is_counting = ExitStack(), False
        weakref.finalize(self, self._patches.close)

    def after_step(self, traffic: Traffic) -> None:
        """Move what has been counted since the last step into an engine's figures."""
        if not self._is_counting:
            counter = partial(_count, self._by_line, self._ranks_per_worker)
            self._patches.enter_context(calling_around_collectives(counter))
        self._is_counting, counts = True, {}
        for line, counted in self._by_line.items():
            figures = counted.take()
            traffic.add_script_collectives(line, figures)
            counts[line] = figures["script_collectives"]
        self._streak = self._streak + 1 if any(counts.values()) else 0
        if self._warns and self._streak >= _STEPS_IN_A_ROW:
            self._warns = False
            warnings.warn(
                "Something runs a collective across all ranks on every step, so MT-DAO still pays the link's latency"
                f" each time. One is the {max(counts, key=counts.__getitem__)}. The usual causes, each with its fix,"
                " are: self.log(sync_dist=True, on_step=True), or gather(), reduce() or a barrier in the loop (do it"
                " once an epoch); gather_for_metrics(), as in TRL (set local_metrics); SyncBatchNorm (turn it off); an"
                " iterable dataset under Accelerate (set dispatch_batches=False); logging_steps=1 or"
                " include_num_input_tokens_seen in transformers (log less often).",
                stacklevel=2,
            )

    def stop(self) -> None:
        self._patches.close()
        self._is_counting = False


def _count(
    by_line: dict[str, Traffic],
    ranks_per_worker: int,
    kind: str,
    group: Any,
    sent: list[Tensor],
    start: Callable[[], Any],
) -> Any:
    caller = next(each for each in _frames(inspect.currentframe()) if not _module_of(each).startswith(_WRAPPERS))
    if _is_ours(caller) or not _crosses_workers(group, ranks_per_worker):
        return start()
    frame, cost = calling_frame(), _cost(kind, sum(each.nbytes for each in sent), group.size())
    headers = _BYTES_A_ROUND_OF.get(kind, _BYTES_A_ROUND) * cost.rounds
    traffic = by_line[f"{kind} at {_short(frame.f_code.co_filename)}:{frame.f_lineno}"]
    traffic.add(script_collectives=1, script_bytes=cost.sent_bytes + headers)
    with traffic.timing("script_seconds", sent[0].device if sent else torch.device("cpu")):
        work = start()
        if work is not None and caller.f_locals.get("async_op") is False:
            work.wait()  # as the caller is about to
    return work


def _frames(innermost: FrameType | None) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(innermost))


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _is_ours(caller: FrameType) -> bool:
    module = next((name for name in map(_module_of, _frames(caller)) if not name.startswith("torch.")), "")
    return module.startswith("lightning_demo.distributed.")


def _crosses_workers(group: Any, ranks_per_worker: int) -> bool:
    try:
        return len({rank // ranks_per_worker for rank in dist.get_process_group_ranks(group)}) > 1
    except (KeyError, ValueError):  # a group that was made without torch.distributed's functions
        return True


def _cost(kind: str, nbytes: int, ranks: int) -> Cost:
    """What leaves each node. A ring through all the ranks leaves a node once."""
    if kind in ("all_reduce", "barrier"):
        return AllReduce.cost(nbytes, ranks)
    if kind in ("all_gather", "gather"):
        return AllGather.cost(nbytes, ranks)
    return Cost(nbytes, 1 if kind in ("broadcast", "send") else ranks - 1)


def _short(path: str) -> str:
    """As it would be imported."""
    roots = [root for root in sys.path if root and Path(path).is_relative_to(root)]
    return str(Path(path).relative_to(max(roots, key=len))) if roots else path
