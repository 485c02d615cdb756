"""Sending a tree of state to a rank that may have most of its tensors already."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_demo.distributed.elastic.sockets import Connection
from lightning_demo.distributed.serialization import (
    UNSENT,
    Keys,
    bytes_of,
    dtype_named,
    dumps,
    from_tree,
    loads,
    tensor_from,
    to_tree,
)

# What the receiver needs of a tensor: its present value, any recent one, or only zeros of its shape.
Need = Literal["exact", "recent", "zeros"]

_CHUNK = 1 << 18  # words
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Offer:
    """The tree, with each tensor's digest in its place. With ``earlier``, the receiver has taken that offer."""

    def __init__(self, state: Any, need: Callable[[Keys, Tensor], Need], earlier: "Offer | None" = None) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._described: dict[Keys, list[Any]] = {}

        def describe(keys: Keys, tensor: Tensor) -> list[Any]:
            kind, how = [str(tensor.dtype), list(tensor.shape)], need(keys, tensor)
            before = earlier._described.get(keys) if earlier is not None and how == "recent" else None
            if before is not None and before[:2] == kind:
                self._described[keys] = before
                return before
            if how == "zeros":
                return [*kind, None]
            self._described[keys] = [*kind, digest(tensor)]
            self._tensors[self._described[keys][2]] = tensor
            return self._described[keys]

        tree = to_tree(state, describe, is_strict=False)
        self._message = dumps({"tree": tree, "tensors": list(self._described.values())})

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def detach(self) -> "Offer":
        """Copy the tensors to the host, so that training can go on while they are sent."""
        self._tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._tensors.items()}
        return self

    def send(self, connection: Connection, header: Mapping[str, Any]) -> None:
        tensors, self._tensors = self._tensors, {}
        connection.send(header, self._message)
        for name in loads(connection.receive()[1]):
            connection.send({}, bytes_of(tensors.pop(name)))
        connection.receive()


def take_offer(connection: Connection, data: bytearray, received: dict[str, Tensor], held: Mapping[str, Tensor]) -> Any:
    """Both have tensors by digest. ``received`` keeps this offer's for the next, and ``held`` has the rank's own."""
    offer, lacking = loads(data), {}
    for dtype, shape, name in offer["tensors"]:
        if name in held and name not in received:
            received[name] = held[name].detach().to("cpu", copy=True)
        elif name not in received:
            lacking[name] = dtype, shape

    def build(_: Keys, description: Any) -> Tensor:
        dtype, shape, name = description
        if name is None:
            return torch.zeros(shape, dtype=dtype_named(dtype), device="cpu")
        return received[name].clone()  # a loader may keep what it is given

    connection.send({}, dumps(list(lacking)))
    for name, (dtype, shape) in lacking.items():
        received[name] = tensor_from(connection.receive()[1], dtype_named(dtype)).view(shape)
    connection.send({})
    return from_tree(offer["tree"], build)


def digest(tensor: Tensor) -> str:
    """Worked out on the tensor's device: each chunk's words are summed with random odd factors, modulo 2**64."""
    flat = tensor.detach().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    words = flat.view(_WORDS[min(tensor.element_size(), 8)]) if len(flat) else flat.new_zeros(1, dtype=torch.uint8)
    sums = [(chunk * _factors(tensor.device)[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    summary = repr((tensor.dtype, tuple(tensor.shape), torch.stack(sums).tolist()))
    return hashlib.sha256(summary.encode()).hexdigest()[:32]


def filled(received: Any, own: Any) -> Any:
    """Where the sender's state was no plain data, as a function is not, the receiver keeps its own."""
    if received is UNSENT:
        return own
    if isinstance(received, dict):
        theirs = own if isinstance(own, Mapping) else {}
        kept = {key: value for key, value in received.items() if value is not UNSENT or key in theirs}
        merged = {key: filled(value, theirs.get(key)) for key, value in kept.items()}
        return type(own)(merged) if isinstance(own, Counter | OrderedDict) else merged
    if isinstance(received, list | tuple):
        others = own if isinstance(own, list | tuple) and len(own) == len(received) else [None] * len(received)
        return type(received)(map(filled, received, others))
    return received


def has_unsent(item: Any) -> bool:
    values = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return item is UNSENT or any(map(has_unsent, values))


@cache
def _factors(device: torch.device) -> Tensor:
    """From a hash, as torch's generators may differ between machines."""
    data = bytearray(hashlib.shake_128(b"lightning-demo").digest(8 * _CHUNK))
    return (tensor_from(data, torch.int64) | 1).to(device)
