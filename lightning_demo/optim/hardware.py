"""Whether ranks on different devices get the same weights, bit for bit, from the same bytes.

What a rank sends may depend on its device. Only the way from the received bytes to the weights must not:

- Elementwise operations, and sums in a fixed order, round alike on all GPUs of one maker. MT-DAO's dense wires and
  DeMo's default rule in plain torch need nothing else.
- The Triton kernels add packets up on tensor cores, whose rounding depends on the GPU's architecture.
- A transform or an orthogonalisation may call cuBLAS, whose order of summation depends on the architecture and on the
  number of multiprocessors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.options import DeMoOptions, MTDAOOptions, Options
from lightning_demo.sync.engine import Engine
from lightning_demo.sync.params import tensors_of


class Hardware(NamedTuple):
    name: str
    platform: str  # "cpu", "cuda" or "rocm"
    architecture: tuple[int, int] | None = None
    multiprocessors: int | None = None

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls(device.type.upper(), device.type)
        gpu = torch.cuda.get_device_properties(device)
        return cls(gpu.name, "rocm" if torch.version.hip else "cuda", (gpu.major, gpu.minor), gpu.multi_processor_count)


def require_same_rounding(engine: Engine) -> None:
    """Collective."""
    params, options, world = tensors_of(engine.groups), engine.rule.options, engine.topology.world
    device = params[0].device if params else torch.device("meta")
    by_rank = [Hardware(*each) for each in world.all_gather_object(Hardware.of(device))] if world.size > 1 else []
    # Weights on the meta device have yet to be placed, and are checked again with their model.
    refusal = why_ranks_would_part(options, by_rank) if all(each.platform != "meta" for each in by_rank) else ""
    if refusal:
        raise RuntimeError(refusal)


def why_ranks_would_part(options: Options, by_rank: Sequence[Hardware]) -> str:
    """The cause and the fix, or nothing if the ranks stay in step."""
    fields, cause, fix = _what_must_match(options, by_rank)
    for rank, hardware in enumerate(by_rank):
        if any(getattr(hardware, field) != getattr(by_rank[0], field) for field in fields):
            return (
                f"Rank 0 runs on {by_rank[0].name} and rank {rank} on {hardware.name}, where {cause} differently, so"
                f" their weights would drift apart. {fix}"
            )
    return ""


def _what_must_match(options: Options, by_rank: Sequence[Hardware]) -> tuple[tuple[str, ...], str, str]:
    if len({hardware.platform for hardware in by_rank}) > 1:
        return ("platform",), "even plain arithmetic rounds", "Use GPUs of one maker on all ranks."
    for_products, or_else = ("architecture", "multiprocessors"), "or use one model of GPU on all ranks."
    if isinstance(options, MTDAOOptions) and options.wire == "compressed":
        return for_products, "the products that decode wire='compressed' round", f"Remove `wire`, {or_else}"
    if isinstance(options, DeMoOptions):
        settings = DeMoRule(options).compression
        if settings.transform != "identity" or settings.phi == "muon":
            cause = f"the products of update={options.update!r} with transform={settings.transform!r} round"
            return for_products, cause, f"Use DeMo's default update and transform, {or_else}"
        if settings.fused and all(hardware.platform == "cuda" for hardware in by_rank):
            fix = f"Set fused=False, with which DeMo's own step is slower, {or_else}"
            return ("architecture",), "DeMo's Triton kernels round", fix
    return (), "", ""
