"""Small copies between the host and a GPU, for which the host does not wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)


class HostCopy:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy
