"""The launcher's side: ``--config``, and handing a ``demo_config`` block to the workers."""

import argparse
import json
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import torch
import yaml
from accelerate.commands.config import config_args
from accelerate.utils import DistributedType, patch_environment

from accelerate_plugin.config import read_if_ours
from accelerate_plugin.contract import GUARD_MESSAGE, GUARD_VARIABLE, LOADS_ONCE_VARIABLE, REFUSED, Launch, refusal
from accelerate_plugin.patches import wrap
from lightning_demo.options import check_choice
from lightning_demo.options.files import shortened
from lightning_demo.options.job import LAUNCH_VARIABLE
from lightning_demo.versions import require


def extend_launcher(launch: ModuleType) -> None:
    wrap(launch, launch_command_parser=_add_config_flag, launch_command=_launch)


def _add_config_flag(original: Callable[..., argparse.ArgumentParser], *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    with suppress(argparse.ArgumentError):  # should Accelerate ever add the flag itself
        parser.add_argument("--config", dest="config_file", default=None, help="The same as --config_file.")
    return parser


def _launch(original: Callable[[argparse.Namespace], Any], args: argparse.Namespace) -> Any:
    path = str(args.config_file or config_args.default_config_file)
    try:
        config = read_if_ours(path, _accelerate_keys())
        if config is not None:
            processes, on_cpu = _plan(config.for_accelerate, args)
    except (TypeError, ValueError) as error:
        raise SystemExit(f"accelerate launch: {path}: {shortened(str(error))}") from None
    if config is None:
        return original(args)

    options, job_options = config.options, config.job_options
    launch = Launch(
        options.method, vars(options) | vars(job_options), processes, on_cpu, os.environ.get(GUARD_VARIABLE)
    )
    environment = {LAUNCH_VARIABLE: json.dumps(vars(launch)), GUARD_VARIABLE: GUARD_MESSAGE}
    if on_cpu:
        environment["ACCELERATE_USE_CPU"] = "true"
    # Accelerate refuses keys that it does not know, so it gets a copy of the file without ours.
    with TemporaryDirectory() as folder, patch_environment(**environment), ExitStack() as stack:
        if config.loads_once_a_node and job_options.shard:
            stack.enter_context(patch_environment(**{LOADS_ONCE_VARIABLE: Path(folder, "loading.lock")}))
        args.config_file = str(Path(folder, "config.yaml"))
        Path(args.config_file).write_text(yaml.safe_dump(config.for_accelerate), encoding="utf-8")
        if "timeout" not in args.rdzv_conf:
            args.rdzv_conf = ",".join(filter(None, (args.rdzv_conf, f"timeout={job_options.timeout:.0f}")))
        try:
            return original(args)
        except (torch.distributed.DistStoreError, torch.distributed.DistNetworkError) as error:
            raise SystemExit(
                f"accelerate launch: the machines did not all connect (timeout: {job_options.timeout:g} s). Check that"
                " each was started, with its own machine_rank, and can reach main_process_ip on main_process_port."
                f" torch says: {error}"
            ) from None


def _accelerate_keys() -> list[str]:
    return [*require(config_args, "ClusterConfig").__dataclass_fields__, "fp16", "dynamo_backend"]


def _plan(config: dict[str, Any], args: argparse.Namespace) -> tuple[int, bool]:
    """Adjust the config and the flags so that the processes asked for really start and connect.

    Returns their number, and whether they run on CPUs.
    """
    if not config:  # the file has only our block, so the flags say the rest
        count = args.num_processes or max(torch.cuda.device_count(), 1) * (args.num_machines or 1)
        config.update(distributed_type="MULTI_GPU" if count > 1 else "NO", num_processes=count)
    kind = config.get("distributed_type")
    sizes = (config.get("parallelism_config") or {}) | (vars(args) if vars(args).get("use_parallelism_config") else {})
    for name, size in sizes.items():
        if re.fullmatch("parallelism_config_(?!dp_replicate).*_size", name) and str(size) not in ("1", "None"):
            raise ValueError(
                f"{refusal(f'`{name}: {size}`')} Remove it. To shard within a node, put `shard: true` in demo_config."
            )
    for refused_kind, flag, name in REFUSED:
        if kind == refused_kind or getattr(args, flag, False):
            raise ValueError(f"{refusal(name)} Use `distributed_type: MULTI_GPU`, or remove demo_config.")
    if args.use_fsdp:
        raise ValueError("--use_fsdp would shard across the slow link. Put `shard: true` in demo_config instead.")
    if kind is None:
        raise ValueError("distributed_type is missing. Add `distributed_type: MULTI_GPU`, which also runs on CPUs.")
    check_choice("distributed_type", kind, tuple(member.value for member in DistributedType))
    processes = args.num_processes or config.get("num_processes") or (1 if kind == "NO" else 0)
    machines = args.num_machines or config.get("num_machines") or 1
    if processes < 1 or processes % machines:
        raise ValueError(
            f"num_processes counts all machines' processes, so it must be a positive multiple of num_machines"
            f" ({machines}). It is {processes or 'missing'}."
        )
    if kind == "NO" and processes > 1 and not args.multi_gpu:
        raise ValueError(
            f"`distributed_type: NO` would start one process, not {processes}. Use MULTI_GPU, which also runs on CPUs."
        )

    on_cpu = bool(args.cpu or config.get("use_cpu") or kind == "MULTI_CPU")
    if not on_cpu and kind in ("MULTI_GPU", "NO"):
        on_cpu = _falls_back_to_cpu(processes // machines)
    config["use_cpu"] = on_cpu
    uses_mpi = kind == "MULTI_CPU" and (config.get("mpirun_config") or args.mpirun_hostfile)
    if on_cpu and processes > 1 and not uses_mpi:
        # Only this type goes through torchrun. MULTI_CPU and --cpu start a single process, and say nothing.
        config["distributed_type"], args.cpu = "MULTI_GPU", False
    _choose_port(config, args, machines)
    return processes, on_cpu


def _choose_port(config: dict[str, Any], args: argparse.Namespace, machines: int) -> None:
    """Port 0 means any free one. Older launchers pass the 0 on to the workers, which then wait in vain."""
    if (config.get("main_process_port") if args.main_process_port is None else args.main_process_port) != 0:
        return
    if machines > 1:
        raise ValueError("Several machines cannot agree on `main_process_port: 0`. Name a port, such as 29500.")
    with socket.socket() as probe:
        probe.bind(("", 0))
        args.main_process_port = probe.getsockname()[1]


def _falls_back_to_cpu(local_processes: int) -> bool:
    gpus = torch.cuda.device_count() or torch.xpu.device_count()
    if not gpus:
        print(
            f"lightning-demo: no GPU found, so this machine runs {local_processes} CPU process(es).",
            file=sys.stderr,
        )
    elif gpus < local_processes:
        raise ValueError(
            f"This machine has {gpus} GPU(s) for {local_processes} processes. Pass --num_processes to match, or --cpu."
        )
    return not gpus
