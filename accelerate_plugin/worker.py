"""A worker of ``accelerate launch``, or a process with ``LIGHTNING_DEMO``: each ``Accelerator`` gets the plugin."""

import atexit
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

# Imported after the process group is made, this module keeps gloo's threads alive, and they abort the exit.
import torch.distributed.nn.functional
from accelerate import Accelerator, PartialState
from filelock import FileLock

from accelerate_plugin import elastic
from accelerate_plugin.contract import GUARD_MESSAGE, GUARD_VARIABLE, LOADS_ONCE_VARIABLE, Launch
from accelerate_plugin.patches import wrap
from accelerate_plugin.plugin import Plugin
from accelerate_plugin.session import session_of
from lightning_demo.distributed import slurm
from lightning_demo.distributed.communicator import backends_of
from lightning_demo.distributed.handshake import handshake_at_launch
from lightning_demo.options import switch
from lightning_demo.options.job import LAUNCH_VARIABLE

if TYPE_CHECKING:
    from lightning_demo.report.savings import Savings


def start_worker() -> None:
    if LAUNCH_VARIABLE in os.environ:
        launch = Launch(**json.loads(os.environ[LAUNCH_VARIABLE]))
        # A worker's children inherit its environment. Only one that takes the worker's place is a part of the launch.
        if launch.place is None or (launch.place == _place() and "RANK" in os.environ):
            os.environ[LAUNCH_VARIABLE] = json.dumps(vars(launch) | {"place": _place()})
            _follow_launcher(launch)
            return
        del os.environ[LAUNCH_VARIABLE]
        os.environ.pop(LOADS_ONCE_VARIABLE, None)
    if switch.requested():
        _follow_environment()


def _place() -> str:
    return " ".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"))


def _follow_environment() -> None:
    options, job_options = switch.read_options()
    plugin = Plugin(options.method, vars(options) | vars(job_options))

    def make_accelerator(original: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        session = session_of(plugin.attach(accelerator))
        if session is not None:  # compare's runs under DDP have none
            session.is_from_environment = True

    def find_place() -> bool:
        slurm.export_torch_variables()  # only now, as a launcher under srun imports Accelerate too
        return _connect_on_cpus()

    _connect_on_cpus()  # transformers reads the variable before it makes a PartialState
    _wrap_constructors(plugin, make_accelerator, find_place)
    atexit.register(_destroy_gloo_group)


def _connect_on_cpus() -> bool:
    """Without a GPU, Accelerate would leave several processes unconnected. Returns whether that is the case."""
    processes = int(os.environ.get("WORLD_SIZE") or slurm.tasks())
    on_cpu = processes > 1 and not (torch.cuda.device_count() or torch.xpu.device_count())
    if on_cpu:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    return on_cpu


def _wrap_constructors(plugin: Plugin, make_accelerator: Callable[..., None], is_on_cpu: Callable[[], bool]) -> None:
    def make_state(original: Callable[..., None], state: Any, cpu: bool = False, **kwargs: Any) -> None:
        # A bare PartialState() ignores ACCELERATE_USE_CPU, and would leave the processes unconnected.
        with elastic.making_groups(plugin._options, plugin._job_options):
            original(state, is_on_cpu() or cpu, **kwargs)

    wrap(PartialState, init=make_state)
    wrap(Accelerator, init=make_accelerator)


def extend_models(module: ModuleType) -> None:
    """With ``fsdp_cpu_ram_efficient_loading``, the other ranks of a node get the weights when the model is sharded."""

    def keep_once_a_node(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_placed_by_script = any(kwargs.get(name) is not None for name in ("device_map", "quantization_config"))
        if is_placed_by_script or os.environ.get("LOCAL_RANK", "0") == "0":
            return original(*args, **kwargs)
        # transformers cannot load to the meta device, so these ranks take turns, and each drops its copy at once.
        with FileLock(os.environ[LOADS_ONCE_VARIABLE]), torch.no_grad():
            loaded = original(*args, **kwargs)
            for param in (loaded[0] if isinstance(loaded, tuple) else loaded).parameters():
                # Swapping leaves tied weights tied.
                torch.utils.swap_tensors(param, torch.nn.Parameter(param.to("meta"), param.requires_grad))
        return loaded

    if LOADS_ONCE_VARIABLE in os.environ:
        wrap(module.PreTrainedModel, from_pretrained=keep_once_a_node)


def _follow_launcher(launch: Launch) -> None:
    plugin = Plugin(launch.method, launch.options)
    savings: list[Savings] = []

    def make_accelerator(original: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.num_processes != launch.processes:
            raise RuntimeError(
                f"The config asks for {launch.processes} processes, but this one is in a group of"
                f" {accelerator.num_processes}. Give every machine the same num_processes and num_machines."
            )
        session = session_of(plugin.attach(accelerator))
        if session is not None:
            savings.append(session.savings)

    _wrap_constructors(plugin, make_accelerator, lambda: launch.on_cpu)

    # The worker's own children inherit its environment, by then without the guard.
    if os.environ.get(GUARD_VARIABLE) == GUARD_MESSAGE:
        del os.environ[GUARD_VARIABLE]
        if launch.device is not None:
            os.environ[GUARD_VARIABLE] = launch.device
        if plugin._job_options.min_workers is None:  # or the job may be running already
            handshake_at_launch(plugin._options, launch.on_cpu)
        atexit.register(_finish, savings)


def _finish(savings: "list[Savings]") -> None:
    has_stepped, has_crashed = any(each.totals()["steps"] for each in savings), hasattr(sys, "last_value")
    if not (has_stepped or has_crashed) and os.environ.get("RANK", "0") == "0":
        print(
            "lightning-demo: the config has a demo_config block, but no step was taken with it. It takes over the"
            " optimizers that pass through accelerator.prepare().",
            file=sys.stderr,
        )
    _destroy_gloo_group()


def _destroy_gloo_group() -> None:
    if dist.is_initialized() and set(backends_of(None).values()) == {"gloo"}:
        dist.destroy_process_group()
