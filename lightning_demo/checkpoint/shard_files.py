"""A sharded model's weights, as a checkpoint of ``torch.distributed.checkpoint``."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.nn import Module

from lightning_demo.checkpoint.folders import Folder
from lightning_demo.distributed.elastic.process_group import is_joining
from lightning_demo.distributed.topology import Topology
from lightning_demo.torch_patches import is_dtensor

POINTER = "sharded_weights_in"  # the only key of what stands for such a model in the main file


def has_shards(state_dict: object) -> bool:
    return isinstance(state_dict, Mapping) and any(map(is_dtensor, state_dict.values()))


def write_shards(
    state_dicts: Sequence[Mapping[str, Any]], folder: Folder, save_id: str, topology: Topology
) -> list[dict[str, str]]:
    """Write each into a new subfolder, and return the pointers. Call it on every rank, once the workers agree."""
    pointers = []
    for number, state_dict in enumerate(state_dicts):
        import torch.distributed.checkpoint as dcp  # it takes a while to load

        mesh = next(value.device_mesh for each in state_dicts for value in each.values() if is_dtensor(value))
        name, node = f"weights_{save_id}_{number}", topology.intra_node
        # Every worker has the whole model. On each disk, the one that makes the folder fills it.
        writes = node.rank == 0 and (_make(folder.local / name) if folder.local else topology.worker == 0)
        if node.all_gather_object(writes)[0]:
            dcp.save(dict(state_dict), checkpoint_id=folder / name, process_group=mesh.get_group())
        pointers.append({POINTER: name})
    return pointers


def older_shards(folder: Folder, current: Collection[Mapping[str, str]]) -> set[str]:
    return set(folder.names("weights_*")) - {pointer[POINTER] for pointer in current}


def read_shards(saved: Mapping[str, Any], folder: Folder, module: Module) -> Mapping[str, Any]:
    """What to pass to the module's ``load_state_dict``, whether it is sharded or not. Call it on every rank."""
    if POINTER not in saved:
        return saved
    if is_joining():
        return module.state_dict()
    import torch.distributed.checkpoint as dcp

    from lightning_demo.checkpoint.shard_reader import METADATA, ShardReader

    path = folder / saved[POINTER]
    if not Folder(path).names(METADATA):
        raise FileNotFoundError(f"The checkpoint's weights belong in {path}, which is missing or incomplete.")
    reader = ShardReader(Folder(path))
    if reader.saved_as != saved[POINTER]:
        raise ValueError(
            f"{path} holds the weights of another save, {reader.saved_as}. Put back this checkpoint's own folder, or"
            " resume from another checkpoint."
        )
    names = reader.metadata.state_dict_metadata
    own = {name: value for name, value in module.state_dict().items() if name in names}
    try:
        dcp.load(own, storage_reader=reader)
    except dcp.CheckpointException as error:  # not an Exception, so the frameworks would not handle it
        rank, (cause, _) = next(iter(error.failures.items()))
        raise RuntimeError(f"Rank {rank} cannot read the weights in {path}: {cause!r}") from error
    return {**dict.fromkeys(names), **own}


def _make(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
