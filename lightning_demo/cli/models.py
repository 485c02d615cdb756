"""A model's parameters as tensors with no memory, from a count or from a checkpoint."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lightning_demo.cli.quantities import BadInput

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_WEIGHTS_KEYS = ("state_dict", "model", "model_state_dict", "module")  # where training scripts keep them
_WIDTH_PER_LAYER = 100  # as in GPT-3 and Llama, roughly
_INSTEAD = "Pass the number of parameters with --params instead."


def from_count(count: int) -> list[Tensor]:
    """A transformer's. Its embedding takes what whole layers leave.

    >>> sum(param.numel() for param in from_count(7_000_000_123))
    7000000123
    """
    width = 64 * max(round((count * _WIDTH_PER_LAYER / 12) ** (1 / 3) / 64), 1)
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width), (width,), (width,)]
    layers, rest = divmod(count, 12 * width**2 + 2 * width)
    shapes = [*layer * layers, (rest // width, width), (rest % width,)]
    return [_empty(shape, torch.float32) for shape in shapes if shape[0]]


def from_checkpoint(path: Path) -> list[Tensor]:
    """Every floating-point tensor of the weights, and a tied one once. No code in the file is run."""
    if path.is_dir():
        files = sorted(path.glob("*.safetensors"))
        if not files and (path / "config.json").exists():
            return from_config(str(path))
        if not files:
            raise BadInput(
                f"The folder {path} has no .safetensors file and no config.json. Name the checkpoint's file itself."
            )
    elif path.exists():
        files = [path]
    else:
        raise BadInput(f"There is no checkpoint at {path}.")
    params = []
    for file in files:
        try:
            params += _read_safetensors(file) if file.suffix == ".safetensors" else _read_torch(file)
        except Exception as error:  # a damaged file can fail in many ways
            raise BadInput(f"Cannot read {file}: {_reason(error, file)}. {_INSTEAD}") from None
    params = [param for param in params if param.numel()]
    if not params:
        keys = ", ".join(_WEIGHTS_KEYS)
        raise BadInput(f"{path} has no floating-point weights, at its top or under one of {keys}. {_INSTEAD}")
    return params


def from_config(name: str) -> list[Tensor]:
    """Of a Hugging Face model. Only its config is read, and no code that comes with it is run."""
    try:
        import transformers
    except ImportError:
        raise BadInput(f"Reading a model's config needs `pip install transformers`. {_INSTEAD}") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        build = (
            getattr(transformers, config.architectures[0])
            if config.architectures
            else transformers.AutoModel.from_config
        )
        with torch.device("meta"):
            return [_empty(param.shape, torch.float32) for param in build(config).parameters() if param.numel()]
    except Exception as error:  # a name can be wrong in many ways
        reason = str(error).strip().partition("\n")[0][:200]
        raise BadInput(f"Cannot build {name} from its config: {reason} {_INSTEAD}") from None


def cast(params: list[Tensor], dtype: str) -> list[Tensor]:
    return [_empty(param.shape, _DTYPES[dtype]) for param in params]


def _read_safetensors(file: Path) -> list[Tensor]:
    with safe_open(file, "pt") as opened:
        tensors = [opened.get_slice(name) for name in opened.keys()]  # noqa: SIM118
        floats = (each for each in tensors if each.get_dtype() in _SAFETENSORS_DTYPES)
        return [_empty(each.get_shape(), _SAFETENSORS_DTYPES[each.get_dtype()]) for each in floats]


def _read_torch(file: Path) -> list[Tensor]:
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    if not isinstance(state, Mapping):
        return []
    weights = next((state[key] for key in _WEIGHTS_KEYS if isinstance(state.get(key), Mapping)), state)
    tensors = (value for value in weights.values() if isinstance(value, Tensor) and value.is_floating_point())
    untied = {(tensor.data_ptr() or id(tensor), tensor.shape): tensor for tensor in tensors}
    return [_empty(tensor.shape, tensor.dtype) for tensor in untied.values()]


def _reason(error: Exception, file: Path) -> str:
    if isinstance(error, PermissionError):
        return "permission is denied"
    if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(file):
        return "it holds Python objects besides tensors, and loading those could run code"
    return "it is damaged, or is neither a torch nor a safetensors file"


def _empty(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
