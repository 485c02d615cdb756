"""A worker of ``accelerate launch``: every ``Accelerator`` that its script makes gets the plugin."""

import atexit
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

# Imported after the process group is made, this module keeps gloo's threads alive, and they abort the exit.
import torch.distributed.nn.functional  # noqa: F401
from accelerate import Accelerator, PartialState

from accelerate_plugin.contract import GUARD_MESSAGE, GUARD_VARIABLE, Launch
from accelerate_plugin.handshake import handshake_at_launch
from accelerate_plugin.patches import wrap
from accelerate_plugin.plugin import Plugin
from accelerate_plugin.session import require_session
from lightning_demo.distributed.communicator import backends_of
from lightning_demo.options.job import LAUNCH_VARIABLE

if TYPE_CHECKING:
    from lightning_demo.runtime.savings import Savings


def start_worker() -> None:
    launch = Launch(**json.loads(os.environ[LAUNCH_VARIABLE]))
    plugin = Plugin(launch.method, launch.options)
    savings: list[Savings] = []

    def make_state(original: Callable[..., None], state: Any, cpu: bool = False, **kwargs: Any) -> None:
        # A bare PartialState() ignores ACCELERATE_USE_CPU, and would leave the processes unconnected.
        original(state, cpu or launch.on_cpu, **kwargs)

    def make_accelerator(original: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        if accelerator.num_processes != launch.processes:
            raise RuntimeError(
                f"The config asks for {launch.processes} processes, but this one is in a group of"
                f" {accelerator.num_processes}. Give every machine the same num_processes and num_machines."
            )
        plugin.attach(accelerator)
        savings.append(require_session(accelerator).savings)

    wrap(PartialState, init=make_state)
    wrap(Accelerator, init=make_accelerator)

    # The worker's own children inherit its environment, by then without the guard.
    if os.environ.get(GUARD_VARIABLE) == GUARD_MESSAGE:
        del os.environ[GUARD_VARIABLE]
        if launch.device is not None:
            os.environ[GUARD_VARIABLE] = launch.device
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
    if dist.is_initialized() and set(backends_of(None).values()) == {"gloo"}:
        dist.destroy_process_group()
