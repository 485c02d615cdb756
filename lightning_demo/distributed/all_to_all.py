"""All-to-all exchanges that depend on each other, run beside the training."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_demo.distributed import open_files

# Takes bytes, how many of them go to each rank, and how many come from each. Returns the latter, in rank order.
AllToAll = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
Exchanges = Callable[[AllToAll], tuple[Tensor, ...]]

_TAGS = range(1 << 30, 1 << 31)  # far from those that a script would choose
_SECONDS_AT_EXIT = 10
_started: "weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()
_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class InThread:
    """For gloo, on which waiting blocks the host. It has the methods of torch's ``Work`` that the watchdog uses.

    Collectives are paired by their order, which a thread would upset. So these are sends and receives with a tag.
    """

    def __init__(self, exchanges: Exchanges, group: "dist.ProcessGroup", device: torch.device) -> None:
        self._group, self._ranks, self._rank = group, dist.get_process_group_ranks(group), dist.get_rank(group)
        self._tag = _TAGS[next(_started.setdefault(group, count())) % len(_TAGS)]
        self._future: Future[tuple[Tensor, ...]] = Future()
        # A new thread would start on the first GPU's default stream.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        thread = threading.Thread(target=self._run, args=[exchanges], name="lightning-demo", daemon=True)
        _threads.add(thread)
        thread.start()

    def wait(self, timeout: timedelta | None = None) -> None:
        if wait([self._future], None if timeout is None else timeout.total_seconds()).done:
            self.result()

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> tuple[Tensor, ...]:
        return self._future.result()

    def _run(self, exchanges: Exchanges) -> None:
        try:
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                result = exchanges(self._all_to_all)
            del self._group  # or it would outlive destroy_process_group()
            self._future.set_result(result)
        except Exception as error:
            self._future.set_exception(error)

    def _all_to_all(self, data: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        received = torch.empty(sum(from_each), dtype=torch.uint8, device="cpu")
        inputs, outputs, size = data.cpu().split(list(to_each)), received.split(list(from_each)), len(self._ranks)
        outputs[self._rank].copy_(inputs[self._rank])
        works: list[Any] = []
        for start, parts, direction in ((dist.irecv, outputs, -1), (dist.isend, inputs, 1)):
            # Each rank begins with another peer, so that they do not all crowd one link.
            for peer in ((self._rank + direction * offset) % size for offset in range(1, size)):
                if len(parts[peer]):
                    works.append(start(parts[peer], self._ranks[peer], self._group, self._tag))
        for work in works:
            work.wait()
        return received.to(data.device)


@atexit.register
def _join_threads() -> None:
    """Under overlap, a plain optimizer's last exchange is still under way, and the other ranks take part in it."""
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in list(_threads):
        thread.join(max(deadline - time.monotonic(), 0))


class OnSideStream:
    """For NCCL, on which waiting blocks a stream. Everything is queued at once, so the collectives keep their order.

    The allocator hands out freed memory as soon as the stream that allocated it is done with it, whatever other streams
    still do. So ``exchanges``, and with it every tensor that it uses, is held until the caller's stream waits for ours.
    """

    _held: Exchanges | None = None

    def __init__(self, exchanges: Exchanges, group: "dist.ProcessGroup", device: torch.device) -> None:
        def all_to_all(data: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
            received = torch.empty(sum(from_each), dtype=torch.uint8, device=device)
            dist.all_to_all_single(received, data.to(device), list(from_each), list(to_each), group)
            return received.to(data.device)

        gpu, stream = torch.get_device_module(device), _side_stream(device)
        self._device, self._callers_stream, self._done = device, gpu.current_stream(device), gpu.Event()
        self._held = exchanges
        stream.wait_stream(self._callers_stream)
        try:
            with gpu.stream(stream):
                self._results = exchanges(all_to_all)
        finally:
            self._done.record(stream)

    def result(self) -> tuple[Tensor, ...]:
        self._release()
        current = torch.get_device_module(self._device).current_stream(self._device)
        self._done.wait(current)
        for tensor in self._results:
            if tensor.is_cuda:
                tensor.record_stream(current)
        return self._results

    def __del__(self) -> None:
        self._release()  # under overlap, an optimizer may be dropped with its last exchange under way

    def _release(self) -> None:
        if self._held is not None:
            self._done.wait(self._callers_stream)
            self._held = None


@cache
def _side_stream(device: torch.device) -> Any:
    open_files.raise_limit()  # NCCL connects the pairs at their first all-to-all, and a plain optimizer has no set-up
    return torch.get_device_module(device).Stream(device)
