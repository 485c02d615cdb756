"""Reading a ``torch.distributed.checkpoint`` folder that may come from anywhere.

torch's own reader unpickles whatever the folder holds, and opens any path that it names.
"""

import io
import pickle
from pathlib import PurePath, PurePosixPath
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp

from lightning_demo.checkpoint.folders import Folder

METADATA = ".metadata"

# What torch pickles into the metadata, besides dtypes and a path.
_ALLOWED = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties"
        " TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
}


class ShardReader(dcp.StorageReader):
    """It opens only the files in ``folder``, and loads only tensors and plain containers from them."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        with folder.open(METADATA) as file:
            self.metadata: dcp.Metadata = _MetadataUnpickler(file).load()

    @property
    def saved_as(self) -> str:
        """The name that the folder had when it was written."""
        return PurePath(str(getattr(self.metadata.storage_meta, "checkpoint_id", ""))).name

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> "torch.futures.Future[None]":
        places = self.metadata.storage_data
        for name in sorted({places[item.storage_index].relative_path for item in plan.items}):
            with self._folder.open(name) as file:
                for item in plan.items:
                    place = places[item.storage_index]
                    if place.relative_path == name:
                        file.seek(place.offset)
                        _load_item(item, file.read(place.length), planner)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """The metadata is all that it needs."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """It keeps nothing from one load to the next."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # it is built from a folder, never chosen by a path


def _load_item(item: dcp.ReadItem, data: bytes, planner: dcp.LoadPlanner) -> None:
    value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    if item.type.name == "BYTE_IO":  # the planner unpickles it without limits, which is now known to be harmless
        planner.load_bytes(item, io.BytesIO(data))
        return
    for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        value = value.narrow(dim, start, length)
    planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(value))


class _MetadataUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _ALLOWED.get(module, "").split()):
            raise pickle.UnpicklingError(
                f"The checkpoint's {METADATA} file asks for {module}.{name}, which no saved weights need. It is not"
                " loaded, as that could run code. Resume from another checkpoint."
            )
        return super().find_class(module, name)
