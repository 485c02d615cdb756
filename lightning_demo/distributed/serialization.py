"""Plain values and tensors as JSON and raw bytes. Unlike a pickle, what is read can only ever be data."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

Buffer = bytes | bytearray | memoryview
Keys = tuple[Any, ...]  # the way to a value through nested containers

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class _Unsent:
    """Stands for a value that is no plain data."""


UNSENT = _Unsent()


def to_tree(item: Any, on_tensor: Callable[[Keys, Tensor], Any], is_strict: bool = True, keys: Keys = ()) -> Any:
    """For ``json``. A subclass of a container counts as that container. ``on_tensor`` says what stands for a tensor."""
    if item is None or type(item) in (bool, int, float, str):
        return item
    if isinstance(item, np.generic):
        return to_tree(item.item(), on_tensor, is_strict, keys)
    if type(item) in (Tensor, torch.nn.Parameter) and item.layout == torch.strided:
        return ["tensor", on_tensor(keys, item)]
    if type(item) is Tensor and item.is_sparse:
        merged = item.coalesce()
        return ["sparse", to_tree([merged.indices(), merged.values(), item.shape], on_tensor, is_strict, keys)]
    if isinstance(item, Tensor) and type(item) in _tensor_subclasses().values():
        names, context = cast(Any, item).__tensor_flatten__()
        parts = [{name: getattr(item, name) for name in names}, context, item.shape, item.stride()]
        with suppress(TypeError):
            return ["subclass", [_full_name(type(item)), to_tree(parts, on_tensor, True, keys)]]
    if isinstance(item, Mapping):
        pairs = [[to_tree(key, on_tensor), to_tree(item[key], on_tensor, is_strict, (*keys, key))] for key in item]
        return ["dict", pairs]
    for name, container in _CONTAINERS.items():
        if isinstance(item, container):
            return [name, [to_tree(each, on_tensor, is_strict, (*keys, at)) for at, each in enumerate(item)]]
    if isinstance(item, bytes):
        return ["bytes", item.hex()]
    if isinstance(item, PurePath):
        return ["path", str(item)]
    if isinstance(item, torch.dtype | torch.device):
        return [type(item).__name__, str(item)]
    if is_strict:
        raise TypeError(f"A {type(item).__name__} cannot be sent to another rank, as it is not plain data.")
    return ["unsent", None]


def from_tree(tree: Any, on_tensor: Callable[[Keys, Any], Tensor], keys: Keys = ()) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, value = tree
    if kind == "tensor":
        return on_tensor(keys, value)
    if kind == "dict":
        pairs = [(from_tree(key, on_tensor), each) for key, each in value]
        return {key: from_tree(each, on_tensor, (*keys, key)) for key, each in pairs}
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](from_tree(each, on_tensor, (*keys, at)) for at, each in enumerate(value))
    if kind == "sparse":
        return torch.sparse_coo_tensor(*from_tree(value, on_tensor, keys), check_invariants=True)
    if kind == "subclass":
        return _tensor_subclasses()[value[0]].__tensor_unflatten__(*from_tree(value[1], on_tensor, keys))
    return UNSENT if kind == "unsent" else _READERS[kind](value)


def dumps(item: Any) -> bytes:
    """
    >>> loads(dumps({(1, "a"): [2.5, None], 3: torch.arange(2)}))
    {(1, 'a'): [2.5, None], 3: tensor([0, 1])}
    """
    parts: list[Buffer] = []

    def set_aside(_: Keys, tensor: Tensor) -> Any:
        parts.append(bytes_of(tensor))
        return [str(tensor.dtype), list(tensor.shape), len(parts[-1])]

    return b"".join([json.dumps(to_tree(item, set_aside), separators=(",", ":")).encode(), b"\n", *parts])


def loads(data: Buffer) -> Any:
    """Anything after the item is ignored."""
    text, _, rest = bytes(data).partition(b"\n")
    unread = memoryview(rest)

    def take(_: Keys, description: Any) -> Tensor:
        nonlocal unread
        dtype, shape, size = description
        part, unread = unread[:size], unread[size:]
        return tensor_from(bytearray(part), dtype_named(dtype)).view(shape)

    return from_tree(json.loads(text), take)


def bytes_of(tensor: Tensor) -> memoryview:
    """No copy is made of a contiguous tensor on the CPU."""
    if not tensor.numel():
        return memoryview(b"")
    return (
        tensor.detach().cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
    )


def tensor_from(data: Buffer, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Flat, and in the memory of ``data``, which must be writable."""
    return torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not one of torch's dtypes.")
    return dtype


_READERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "path": Path,
    "dtype": dtype_named,
    "device": torch.device,
}


def _tensor_subclasses() -> dict[str, Any]:
    """Those that a package has declared safe to load, as torchao has for its 8-bit moments."""
    declared = torch.serialization.get_safe_globals()
    return {_full_name(each): each for each in declared if hasattr(each, "__tensor_unflatten__")}


def _full_name(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
