"""What the launcher and its workers must both know."""

from dataclasses import dataclass
from typing import Any

# A worker whose interpreter lacks the plugin would train with DDP. Accelerate parses this variable as a device,
# so such a worker stops with the text instead. A worker with the plugin removes it.
GUARD_VARIABLE = "ACCELERATE_TORCH_DEVICE"
GUARD_MESSAGE = "demo_config is set, but lightning-demo is not installed for the Python that runs this worker"

# Set when the config has fsdp_cpu_ram_efficient_loading, to the path of a lock that a node's ranks share.
LOADS_ONCE_VARIABLE = "LIGHTNING_DEMO_LOADS_ONCE"

# distributed_type, its command-line flag, and its name.
REFUSED = (
    ("DEEPSPEED", "use_deepspeed", "DeepSpeed"),
    ("MEGATRON_LM", "use_megatron_lm", "Megatron-LM"),
    ("XLA", "tpu", "XLA"),
)


def refusal(name: str) -> str:
    return f"lightning-demo cannot be combined with {name}, which has its own way of keeping the ranks in step."


@dataclass(frozen=True)
class Launch:
    """Passed to the workers as JSON, in one environment variable."""

    method: str
    options: dict[str, Any]  # the method's and the job's
    processes: int
    on_cpu: bool
    device: str | None  # the user's own value of GUARD_VARIABLE
    place: str | None = None  # set by a worker, for its children: which rank of which group it is
