"""The momentum of the paper's rules in a parameter's shape, for scripts that read or reset the optimizer's."""

from functools import partial

import torch
from torch import Tensor

from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import Basis
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.ops.shards import local
from lightning_demo.sync.moments import FIRST_MOMENTS, EntryWithAliases, take_aliases
from lightning_demo.sync.params import Entry, State


def add_aliases(state: State, rule: DeMoRule, node: Communicator) -> None:
    for param, entry in [] if rule.sends_steps else list(state.items()):
        state[param] = entry = entry if isinstance(entry, EntryWithAliases) else EntryWithAliases(entry)
        entry.readers = dict.fromkeys(FIRST_MOMENTS if entry else (), partial(_read, local(param), rule, node.rank))


def absorb_aliases(state: State, rule: DeMoRule, node: Communicator) -> None:
    for param, entry in () if rule.sends_steps else state.items():
        for is_first, value in take_aliases(param, entry):
            if not (is_first and value.numel()):
                continue
            tiles = to_tiles(value, rule.options.chunk)
            tiles = _basis(rule, tiles).forward_(tiles, tiles.new_empty(tiles.numel()))[_held(entry, node.rank)]
            entry.setdefault("step", 0)
            if len(tiles):
                entry.setdefault("momentum", tiles).copy_(tiles)


def to_tiles(tensor: Tensor, chunk: int) -> Tensor:
    tiling = Tiling.of(tensor.shape, chunk)
    tiles = tensor.new_empty(tiling.tiles, tiling.height, tiling.width, dtype=torch.float32)
    tiling.cut(tiling.by_rows(tensor), tiles, tiles.new_empty(tiles.numel()))
    return tiles


def from_tiles(tiles: Tensor, shape: torch.Size, chunk: int) -> Tensor:
    tiling = Tiling.of(shape, chunk)
    return tiling.join(tiles, tiling.rows, tiles.new_empty(tiles.numel())).reshape(shape).contiguous()


def _read(weights: Tensor, rule: DeMoRule, place: int, entry: Entry) -> Tensor:
    """The rows that other ranks of the worker hold are zeros."""
    zeros = torch.zeros_like(weights, dtype=torch.float32)
    if "momentum" not in entry:
        return zeros
    tiles = to_tiles(zeros, rule.options.chunk)
    tiles[_held(entry, place)] = entry["momentum"].to(tiles.device)
    return from_tiles(
        _basis(rule, tiles).inverse_(tiles, tiles.new_empty(tiles.numel())), weights.shape, rule.options.chunk
    )


def _held(entry: Entry, place: int) -> slice:
    return slice(*entry["cuts"][place : place + 2]) if "cuts" in entry else slice(None)


def _basis(rule: DeMoRule, tiles: Tensor) -> Basis:
    return Basis.of("dct" if rule.transform == "dct" else "identity", tiles.shape[1], tiles.shape[2], 0, tiles.device)
