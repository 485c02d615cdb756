"""The bytes of a run, from its model's shapes. benchmarks/wire_bytes.py and mtdao_bytes.py ask the kernel instead."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic, ring_all_reduce_bytes
from lightning_demo.optim import DeMo
from lightning_demo.optim.mtdao.averaging import choose_wire
from lightning_demo.optim.mtdao.state import slots_of
from losses.optimizers import optimizers_for, rule_of
from losses.runs import Run, Scores


def packet_bytes(shapes: Sequence[Sequence[int]], **options: Any) -> int:
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    return DeMo(params, **options)._engine.packet_bytes


def savings(model: nn.Module, run: Run) -> Scores:
    """``saving`` is DDP's bytes over ours for the whole run, and ``payload`` a bf16 gradient over a packet.

    Call it outside a process group.
    """
    params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    elements = sum(param.numel() for param in params)
    ddp = ring_all_reduce_bytes(4 * elements, run.workers)
    if run.method == "demo":
        packet = packet_bytes([param.shape for param in params], **run.keywords)
        return {"saving": ddp / ((run.workers - 1) * packet), "payload": 2 * elements / packet}
    if run.method == "mtdao":
        sent = sum(_averaged_bytes(run, optimizer) for optimizer in optimizers_for(model, run))
        return {"saving": run.steps * ddp / max(sent, 1)}
    return {}


def _averaged_bytes(run: Run, optimizer: Optimizer) -> float:
    rule = rule_of(run, optimizer)
    counts = Counter(name for step in range(run.steps) for name in rule.due(step + 1))
    return sum(
        count * choose_wire(rule, Topology.of_group(), Traffic(), name, slot).bytes_sent(slot.param.shape, run.workers)
        for name, count in counts.items()
        for slot in slots_of(optimizer.param_groups)
    )
