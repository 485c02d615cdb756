"""Collectives among the workers."""

import io
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_GATHER_CHUNK_BYTES = 16 << 20
_CHECKSUM_CHUNK = 1 << 18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Link:
    """The workers of a process group, or a lone worker while there is no group."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group = group

    @property
    def workers(self) -> int:
        return dist.get_world_size(self._group) if _has_process_group() else 1

    @property
    def worker(self) -> int:
        return dist.get_rank(self._group) if _has_process_group() else 0

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every worker's tensor, stacked in rank order. All must have the same shape."""
        if self.workers == 1:
            return tensor.unsqueeze(0)
        staged = self._stage(tensor)
        stacked = staged.new_empty(self.workers, *tensor.shape)
        dist.all_gather(list(stacked), staged, group=self._group)
        return stacked.to(tensor.device)

    def all_gather_object(self, item: Any) -> list[Any]:
        items = [item] * self.workers
        if self.workers > 1:
            dist.all_gather_object(items, item, group=self._group)
        return items

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with worker 0's."""
        if self.workers == 1:
            return
        for tensor in tensors:
            if tensor.numel():
                staged = self._stage(tensor.detach()).contiguous()
                # As bytes, since no backend takes every dtype.
                dist.broadcast(staged.view(-1).view(torch.uint8), self._first_rank, group=self._group)
                if self.worker and staged.data_ptr() != tensor.data_ptr():
                    tensor.detach().copy_(staged)

    def broadcast_changed(self, tensors: Iterable[Tensor]) -> None:
        """Like :meth:`broadcast`, at the cost of a checksum for each tensor that is already the same."""
        tensors = list(tensors)
        if tensors and self.workers > 1:
            sums = self.all_gather(torch.stack([self._stage(checksum(tensor)) for tensor in tensors]))
            differs = (sums != sums[0]).any(dim=0).tolist()
            self.broadcast(tensor for tensor, stale in zip(tensors, differs, strict=True) if stale)

    def gather_state(self, state: Any) -> list[Any]:
        """Every worker's tensors and plain containers, in worker 0's CPU memory. Others get an empty list.

        ``gather_object`` would hold all of it on worker 0's GPU at once.
        """
        if self.workers == 1:
            return [state]
        own = io.BytesIO()
        torch.save(state, own)
        data = torch.frombuffer(own.getbuffer(), dtype=torch.uint8)
        sizes = self.all_gather(torch.tensor(len(data), device="cpu")).tolist()
        files = [io.BytesIO() for _ in sizes] if self.worker == 0 else []
        chunk = self._stage(data.new_zeros(min(max(sizes), _GATHER_CHUNK_BYTES)))
        parts = [torch.empty_like(chunk) for _ in files]
        for start in range(0, max(sizes), len(chunk)):
            piece = data[start : start + len(chunk)]
            chunk[: len(piece)] = piece
            dist.gather(chunk, parts or None, self._first_rank, group=self._group)
            for file, part, size in zip(files, parts, sizes, strict=False):
                file.write(part[: max(size - start, 0)].cpu().numpy().data)
        states = []
        for file in files:
            with file:
                file.seek(0)
                states.append(torch.load(file, map_location="cpu", weights_only=True))
        return states

    @property
    def _first_rank(self) -> int:
        return 0 if self._group is None else dist.get_global_rank(self._group, 0)

    def _stage(self, tensor: Tensor) -> Tensor:
        """The tensor on a device that the backend can send from."""
        backend = dist.get_backend(self._group)
        if backend == "gloo":
            return tensor.cpu()
        return tensor.cuda() if backend == "nccl" and not tensor.is_cuda else tensor


class HostCopy:
    """A small tensor on its way to the host, for which only ``wait`` waits."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy


def checksum(tensor: Tensor) -> Tensor:
    """The sum of a tensor's bit patterns: exact, and independent of the order of summation."""
    flat = tensor.detach().reshape(-1)
    words = flat.view(_INTEGERS[min(flat.element_size(), 8)])
    # The sum converts its input first; on a CPU, chunks keep that copy in the cache.
    chunks = words.split(_CHECKSUM_CHUNK if tensor.is_cpu else 64 * _CHECKSUM_CHUNK)
    return torch.stack([chunk.sum(dtype=torch.int64) for chunk in chunks]).sum()


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
