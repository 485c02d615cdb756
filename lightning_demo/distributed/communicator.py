"""Collectives among a group of ranks."""

import io
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_demo.differences import describe_differences
from lightning_demo.distributed.all_to_all import Exchanges, InThread, OnSideStream
from lightning_demo.distributed.serialization import bytes_of, dumps, loads
from lightning_demo.distributed.watchdog import Watchdog
from lightning_demo.ops.reductions import checksum

_GATHER_CHUNK_BYTES = 64 << 20  # from all ranks together

# The first is its name from torch 2.13.
_all_gather_into_tensor = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

Pending = Callable[[], Tensor]  # call it once, to wait for the result
# What takes the place of exchanges among all ranks once one is lost. It gets a function that stacks a row from each of
# the first so many live ranks, which take turns if they are too few.
AfterLoss = Callable[[Callable[[Tensor, int], Tensor]], tuple[Tensor, ...]]


class Communicator:
    """The ranks of a process group. By default that is all ranks, or this process alone while there is no group."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.rebuild(group)

    @classmethod
    def alone(cls) -> "Communicator":
        return cls().rebuild(None, alone=True)

    def rebuild(self, group: "dist.ProcessGroup | None", alone: bool = False) -> "Communicator":
        """Carry on over another group, or ``alone``. Whoever holds this object follows."""
        # Weakly: a gloo group that outlives destroy_process_group() aborts the interpreter's exit.
        self._group_ref = None if group is None else weakref.ref(group)
        self._place = (0, 1) if alone else None if group is None else (dist.get_rank(group), dist.get_world_size(group))
        self.watchdog: Watchdog | None = None
        return self

    @property
    def size(self) -> int:
        if self._place is not None:
            return self._place[1]
        return dist.get_world_size() if _has_process_group() else 1

    @property
    def rank(self) -> int:
        if self._place is not None:
            return self._place[0]
        return dist.get_rank() if _has_process_group() else 0

    @property
    def group(self) -> "dist.ProcessGroup | None":
        if self._group_ref is None:
            return None
        group = self._group_ref()
        if group is None:
            raise RuntimeError("This optimizer's process group has been destroyed. Build a new optimizer.")
        return group

    @property
    def global_ranks(self) -> list[int]:
        return [self._global_rank(rank) for rank in range(self.size)] if self.size > 1 else []

    def start_all_gather(self, tensor: Tensor) -> Pending:
        """Every rank's tensor, stacked in rank order. All must have the same shape."""
        if self.size == 1:
            return lambda: tensor.unsqueeze(0)
        staged = self._stage(tensor)
        stacked = staged.new_empty(self.size, *tensor.shape)
        if staged.is_cpu:
            work = dist.all_gather(list(stacked), staged, group=self.group, async_op=True)
        else:  # for a list, NCCL would gather into a buffer of its own, and copy each part out
            work = _all_gather_into_tensor(stacked.view(-1), staged.reshape(-1), group=self.group, async_op=True)

        def result() -> Tensor:
            self._wait(work, staged)
            return stacked.to(tensor.device)

        return result

    def all_gather(self, tensor: Tensor) -> Tensor:
        return self.start_all_gather(tensor)()

    def start_sum_(self, tensor: Tensor) -> Pending:
        """Overwrite a contiguous tensor with the ranks' sum. All get the same bits."""
        if self.size == 1:
            return lambda: tensor
        staged = self._stage(tensor)
        work = dist.all_reduce(staged, group=self.group, async_op=True)

        def result() -> Tensor:
            self._wait(work, staged)
            return tensor if staged is tensor else tensor.copy_(staged)

        return result

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.start_sum_(tensor)()

    def start_exchanges(
        self, exchanges: Exchanges, device: torch.device, after_loss: AfterLoss = lambda _: ()
    ) -> Callable[[], tuple[Tensor, ...]]:
        """Start a function that makes all-to-all exchanges on ``device``. Other collectives may overtake it."""
        group: Any = self.group or dist.group.WORLD
        sending = sending_device(backends_of(group), device)
        if sending.type == "cuda":
            return OnSideStream(exchanges, group, sending).result
        work = InThread(exchanges, group, device)

        def result() -> tuple[Tensor, ...]:
            self._wait(work, torch.empty(0, device="cpu"))
            return work.result()

        return result

    def all_gather_object(self, item: Any) -> list[Any]:
        """Of plain data. A named tuple arrives as a plain one."""
        if self.size == 1:
            return [item]
        data = dumps(item)
        longest = int(self.all_gather(torch.tensor(len(data), device="cpu")).max())
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [loads(bytes_of(row)) for row in self.all_gather(padded)]

    def differences(self, description: Mapping[str, Any]) -> str:
        """What differs between the ranks' descriptions, in the words of a message. Empty if nothing does."""
        return describe_differences(self.all_gather_object(description))

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with those of this group's rank ``source``."""
        if self.size == 1:
            return
        for tensor in tensors:
            if tensor.numel():
                staged = self._stage(tensor.detach()).contiguous()
                as_bytes = staged.view(-1).view(torch.uint8)  # no backend takes every dtype
                self._wait(dist.broadcast(as_bytes, self._global_rank(source), group=self.group, async_op=True), staged)
                if self.rank != source and not (tensor.is_contiguous() and staged.device == tensor.device):
                    tensor.detach().copy_(staged)

    def broadcast_changed(self, tensors: Iterable[Tensor]) -> None:
        """Like :meth:`broadcast`, at the cost of a checksum for each tensor that is already the same."""
        tensors = list(tensors)
        if tensors and self.size > 1:
            sums = self.all_gather(torch.stack([self._stage(checksum(tensor)) for tensor in tensors]))
            differs = (sums != sums[0]).any(dim=0).tolist()
            self.broadcast(tensor for tensor, stale in zip(tensors, differs, strict=True) if stale)

    def gather_state(self, state: Any) -> list[Any]:
        """Every rank's tensors and plain containers, in rank 0's CPU memory. Others get an empty list.

        ``gather_object`` would hold all of it on rank 0's GPU at once.
        """
        if self.size == 1:
            return [state]
        own = io.BytesIO()
        torch.save(state, own)
        states = []
        for file in self._gather_files(torch.frombuffer(own.getbuffer(), dtype=torch.uint8)):
            with file:
                file.seek(0)
                states.append(torch.load(file, map_location="cpu", weights_only=True))
        return states

    def _gather_files(self, data: Tensor) -> list[io.BytesIO]:
        sizes = self.all_gather(torch.tensor(len(data), device="cpu")).tolist()
        files = [io.BytesIO() for _ in sizes] if self.rank == 0 else []
        chunk = self._stage(data.new_zeros(min(max(sizes), _GATHER_CHUNK_BYTES // self.size)))
        parts = [torch.empty_like(chunk) for _ in files]
        for start in range(0, max(sizes), len(chunk)):
            piece = data[start : start + len(chunk)]
            chunk[: len(piece)] = piece
            self._wait(dist.gather(chunk, parts or None, self._global_rank(0), group=self.group, async_op=True), chunk)
            for file, part, size in zip(files, parts, sizes, strict=False):
                file.write(part[: max(size - start, 0)].cpu().numpy().data)
        return files

    def _wait(self, work: Any, sent: Tensor) -> None:
        if self.watchdog is None:
            work.wait()
        else:
            self.watchdog.wait(work, blocks_host=sent.is_cpu)

    def _global_rank(self, rank: int) -> int:
        return rank if self.group is None else dist.get_global_rank(self.group, rank)

    def _stage(self, tensor: Tensor) -> Tensor:
        """The tensor on a device that the backend can send from."""
        return tensor.to(sending_device(backends_of(self.group), tensor.device))


def backends_of(group: "dist.ProcessGroup | None") -> dict[str, str]:
    """By type of device. A group that was made without naming a backend has no single one."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def sending_device(backends: Mapping[str, str], device: torch.device) -> torch.device:
    """
    >>> cpu, gpu = torch.device("cpu"), torch.device("cuda")
    >>> [sending_device(each, gpu).type for each in ({"cpu": "gloo", "cuda": "gloo"}, {"cpu": "gloo", "cuda": "nccl"})]
    ['cpu', 'cuda']
    >>> [sending_device(each, cpu).type for each in ({"cuda": "nccl"}, {"cpu": "gloo", "cuda": "nccl"})]
    ['cuda', 'cpu']
    """
    if backends.get(device.type) == "gloo":
        return torch.device("cpu")
    return device if device.type in backends else torch.device(next(iter(backends)))


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
