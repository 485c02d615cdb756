"""DeMo's tiles as tensors of a parameter's shape, for scripts that read or reset the optimizer's moments."""

from functools import partial

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.ops.shards import local
from lightning_demo.sync.moments import FIRST_MOMENTS, SECOND_MOMENTS, EntryWithAliases, take_aliases
from lightning_demo.sync.params import Entry, State


def add_aliases(state: State, rule: DeMoRule, node: Communicator) -> None:
    names = dict.fromkeys(FIRST_MOMENTS, "momentum") | dict.fromkeys(SECOND_MOMENTS, "second_moment")
    for param, entry in list(state.items()):
        state[param] = entry = entry if isinstance(entry, EntryWithAliases) else EntryWithAliases(entry)
        entry.readers = {
            alias: partial(_read, local(param), name, rule, node.rank)
            for alias, name in names.items()
            if entry and name in rule.compression.buffer_names
        }


def absorb_aliases(state: State, rule: DeMoRule, node: Communicator) -> None:
    for param, entry in state.items():
        for is_first, value in take_aliases(param, entry):
            name = "momentum" if is_first else "second_moment"
            if name not in rule.compression.buffer_names or not value.numel():
                continue
            tiles = to_tiles(value, rule.options.chunk)
            tiles = _basis(name, rule, tiles).forward_(tiles, tiles.new_empty(tiles.numel()))[_held(entry, node.rank)]
            entry.setdefault("step", 0)
            for each in rule.compression.buffer_names if len(tiles) else ():
                entry.setdefault(each, torch.zeros_like(tiles))
            if len(tiles):
                entry[name].copy_(tiles)


def to_tiles(tensor: Tensor, chunk: int) -> Tensor:
    tiling = Tiling.of(tensor.shape, chunk)
    tiles = tensor.new_empty(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32)
    tiling.cut(tiling.by_rows(tensor), tiles, tiles.new_empty(tiles.numel()))
    return tiles


def _read(weights: Tensor, name: str, rule: DeMoRule, place: int, entry: Entry) -> Tensor:
    """The rows that other ranks of the worker hold are zeros."""
    zeros = torch.zeros_like(weights, dtype=torch.float32)
    if name not in entry:
        return zeros
    tiling, tiles = Tiling.of(weights.shape, rule.options.chunk), to_tiles(zeros, rule.options.chunk)
    tiles[_held(entry, place)] = entry[name].to(tiles.device)
    scratch = tiles.new_empty(tiles.numel())
    return tiling.join(_basis(name, rule, tiles).inverse_(tiles, scratch), tiling.rows, scratch).reshape(weights.shape)


def _held(entry: Entry, place: int) -> slice:
    return slice(*entry["cuts"][place : place + 2]) if "cuts" in entry else slice(None)


def _basis(name: str, rule: DeMoRule, tiles: Tensor) -> Basis:
    is_transformed = name == "momentum" and rule.transform == "dct"
    return Basis.of("dct" if is_transformed else "identity", tiles.shape[1], tiles.shape[2], 0, tiles.device)
