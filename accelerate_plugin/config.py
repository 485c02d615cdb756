"""A config file of ``accelerate launch`` that has a ``demo_config`` block."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_demo.options import Options, did_you_mean
from lightning_demo.options.files import BLOCK, as_meant, fsdp_as_shard, parse_block, parse_if_ours, read_text
from lightning_demo.options.job import METHODS, JobOptions

# Accelerate's own keys that it reads in only one spelling.
_UPPER_CASE = ("compute_environment", "distributed_type")
_LOWER_CASE = ("mixed_precision", "rdzv_backend")
_WHOLE_NUMBERS = ("num_processes", "num_machines", "machine_rank", "main_process_port")
_FLAGS = ("use_cpu", "debug", "same_network", "enable_cpu_affinity")


class Config(NamedTuple):
    options: Options
    job_options: JobOptions
    for_accelerate: dict[str, Any]  # the rest of the file
    loads_once_a_node: bool


def read_if_ours(path: str, known: Collection[str]) -> Config | None:
    """Any file without our block, even a broken one, is left to Accelerate. ``known`` are Accelerate's own keys."""
    try:
        text = read_text(Path(path))
    except OSError:
        return None
    written = parse_if_ours(text, known, is_json=path.endswith(".json"))
    if written is None:
        return None
    config = fsdp_as_shard(written)
    return Config(*parse_block(config[BLOCK]), _tidy_accelerate_keys(config, known), _loads_once_a_node(written))


def _loads_once_a_node(config: Mapping[str, Any]) -> bool:
    """Call it once :func:`fsdp_as_shard` has accepted the file."""
    is_fsdp = str(config.get("distributed_type")).strip().upper() == "FSDP"
    return is_fsdp and as_meant(config["fsdp_config"].get("fsdp_cpu_ram_efficient_loading")) is True


def _tidy_accelerate_keys(config: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The rest of the file, in the spelling that Accelerate expects."""
    tidy = {key: value for key, value in config.items() if key != BLOCK}
    for key, value in tidy.items():
        if key not in known:
            misplaced = key in ("method", *JobOptions.names()) or any(
                key in options.names() for options in METHODS.values()
            )
            hint = f" Indent it under {BLOCK}." if misplaced else did_you_mean(key, [*known, BLOCK])
            raise ValueError(f"Unknown key {key!r}.{hint}")
        if key in (*_UPPER_CASE, *_LOWER_CASE) and value is not None:
            word = "no" if value is False else str(value).strip()  # YAML reads a bare NO as false
            tidy[key] = word.upper() if key in _UPPER_CASE else word.lower()
        elif key in (*_WHOLE_NUMBERS, *_FLAGS):
            tidy[key] = as_meant(value)
            kind, expected = (bool, "true or false") if key in _FLAGS else (int, "a whole number")
            if tidy[key] is not None and type(tidy[key]) is not kind:
                raise ValueError(f"{key} must be {expected}, got {value!r}.")
    return tidy
