"""Reading a config file with a ``demo_config`` block, as people type it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_demo.options.base import Options, check_choice, did_you_mean
from lightning_demo.options.job import METHODS, JobOptions, split_options

BLOCK = "demo_config"
_MOST_BYTES, _MOST_VALUES, _MOST_LEVELS = 256 << 10, 2000, 16

# Those that are read, and those that only choose how the same state is written or loaded.
_FSDP_KEYS = (
    "fsdp_version",
    "fsdp_transformer_layer_cls_to_wrap",
    "fsdp_cpu_ram_efficient_loading",
    "fsdp_state_dict_type",
    "fsdp_sync_module_states",
    "fsdp_use_orig_params",
)
_FSDP_DEFAULTS = {
    "fsdp_auto_wrap_policy": (None, "transformer_based_wrap"),
    "fsdp_reshard_after_forward": (None, True),
    "fsdp_backward_prefetch": (None, "backward_pre"),  # which is what FSDP2 does
}
_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None, "": None}
_TOO_DEEP = f"It refers to itself, or is nested more than {_MOST_LEVELS} levels deep"


class _TooLargeError(ValueError):
    pass


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML would keep the last of two values without a word.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"{key.value} is set twice, again on line {key.start_mark.line + 1}. Keep one.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_if_ours(text: str, known: Collection[str], is_json: bool = False) -> dict[str, Any] | None:
    try:
        if len(text) > _MOST_BYTES:
            raise _TooLargeError(f"It is larger than {_MOST_BYTES >> 10} KiB")
        _check_size(json.loads(text) if is_json else yaml.compose(text, yaml.SafeLoader))
        config = json.loads(text) if is_json else yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if BLOCK not in text:
            return None
        if isinstance(error, _TooLargeError | RecursionError):
            reason = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise ValueError(f"{reason}. Keep only Accelerate's settings and the options.") from None
        raise ValueError(
            "It cannot be parsed. Check the quotes, and use plain spaces, not tabs or non-breaking ones:"
            f" {' '.join(str(error).split())}"
        ) from None
    if not isinstance(config, dict):
        return None
    if BLOCK not in config:
        _refuse_near_miss(config, known)
        return None
    return config if is_json else yaml.load(text, _Loader)


def shortened(message: str) -> str:
    """It may quote a value of any length."""
    return message if len(message) < 800 else f"{message[:400]} ... {message[-200:]}"


def _check_size(root: Any) -> None:
    """Of JSON's values or YAML's nodes, which aliases can repeat without end."""
    waiting, count = [(root, 0)], 0
    while waiting:
        (item, level), count = waiting.pop(), count + 1
        if level > _MOST_LEVELS:
            raise _TooLargeError(_TOO_DEEP)
        if count > _MOST_VALUES:
            raise _TooLargeError(f"It has more than {_MOST_VALUES} keys and values, with its aliases written out")
        item = item.value if isinstance(item, yaml.Node) else list(item.items()) if isinstance(item, dict) else item
        if isinstance(item, list | tuple):  # a tuple is a key with its value
            waiting += [(each, level + isinstance(item, list)) for each in item]
            count -= isinstance(item, tuple)


def _refuse_near_miss(config: Mapping[Any, Any], known: Collection[str]) -> None:
    for key, value in config.items():
        # Accelerate refuses such a key too, but advises upgrading itself.
        if key not in known and (str(key).lower().startswith("demo") or BLOCK in did_you_mean(key, [BLOCK, *known])):
            raise ValueError(f"Unknown key {key!r}. Did you mean {BLOCK!r}?")
        # Accelerate would drop this one, and train with DDP.
        if isinstance(value, dict) and BLOCK in value:
            raise ValueError(f"{BLOCK} is indented under {key}. Move it to the start of its line.")


def parse_block(block: Any) -> tuple[Options, JobOptions]:
    """The options in a ``demo_config`` block.

    >>> options, _ = parse_block({"method": "DeMo", "topk": "32", "alpha": "5e-1", "transform": "DCT"})
    >>> options.topk, options.alpha, options.transform
    (32, 0.5, 'dct')
    """
    if block is None:
        block = {}
    if not isinstance(block, dict):
        raise ValueError(f"{BLOCK} must hold `key: value` lines, such as `method: demo`, but it is {block!r}.")
    keywords = {key: as_meant(value) for key, value in block.items()}
    for name in ("shard", "report"):  # class names and paths keep their case
        if isinstance(keywords.get(name), str | list):
            keywords[name] = block[name]
    method = keywords.pop("method", None)
    method = "demo" if method is None else "mtdao" if method in ("mt-dao", "mt_dao") else method
    check_choice("method", method, tuple(METHODS))
    for key in keywords:
        owners = [other for other, options in METHODS.items() if key in options.names()]
        if owners and method not in owners:
            raise TypeError(f"{key} is an option of `method: {owners[0]}`, but the method is {method}.")
    return split_options(METHODS[method], keywords, also_valid=("method",))


def fsdp_as_shard(config: Mapping[str, Any]) -> dict[str, Any]:
    """The file with Accelerate's FSDP, which would span the slow link, turned into our ``shard`` option."""
    if str(config.get("distributed_type")).strip().upper() != "FSDP":
        return dict(config)
    fsdp, block = config.get("fsdp_config") or {}, config[BLOCK] or {}
    if not isinstance(fsdp, dict) or as_meant(fsdp.get("fsdp_version")) != 2:
        raise ValueError("lightning-demo cannot be combined with FSDP1. Set `fsdp_version: 2` under fsdp_config.")
    for key, value in fsdp.items():
        if key not in _FSDP_KEYS and as_meant(value) not in _FSDP_DEFAULTS.get(key, (None, False)):
            raise ValueError(f"lightning-demo does the sharding, and has no equivalent of `{key}: {value}`. Remove it.")
    if isinstance(block, dict):
        block = {"shard": fsdp.get("fsdp_transformer_layer_cls_to_wrap") or True, **block}
    return {**config, "distributed_type": "MULTI_GPU", "fsdp_config": {}, BLOCK: block}


def as_meant(value: Any) -> Any:
    """Undo quotes and letter case, and read ``1e-3``, which is a string in YAML 1.1."""
    if isinstance(value, list):
        return [as_meant(item) for item in value]
    if isinstance(value, str):
        value = value.strip().lower()
        if value in _WORDS:
            return _WORDS[value]
        try:
            value = float(value)
        except ValueError:
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else value
