"""What each method would send between nodes, by the code that lays out its real messages."""

from collections.abc import Sequence
from math import ceil, gcd, lcm
from typing import NamedTuple

from torch import Tensor

from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic, ring_all_reduce_bytes
from lightning_demo.optim.demo.header import HeaderFormat
from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.shares import Shares
from lightning_demo.optim.mtdao.averaging import choose_wire
from lightning_demo.optim.mtdao.buckets import BUCKET_ELEMENTS
from lightning_demo.optim.mtdao.rules import Rule
from lightning_demo.optim.mtdao.state import slots_of
from lightning_demo.options import DeMoOptions, MTDAOOptions


class Exchange(NamedTuple):
    """One meeting of the nodes."""

    sent_bytes: float  # by each node
    rounds: int  # messages that each wait for the one before
    frequency: float = 1  # how often a step


def ddp(params: Sequence[Tensor], nodes: int) -> Exchange:
    """A ring all-reduce. Its buckets follow each other without a gap, so their rounds count once."""
    return Exchange(ring_all_reduce_bytes(sum(param.nbytes for param in params), nodes), 2 * (nodes - 1))


def demo(params: Sequence[Tensor], nodes: int, ranks: int, options: DeMoOptions) -> Exchange:
    """A ring all-gather. Each of a node's ranks sends a header and a share, padded to the largest."""
    layout = Layout([(index, 0, param) for index, param in enumerate(params)], options)
    header = HeaderFormat(1, [0] * len(params), layout.device).size
    share = layout.body_bytes if ranks == 1 else 4 * ceil(max(Shares(layout, ranks).sizes) / 4)
    return Exchange((nodes - 1) * ranks * (header + share), nodes - 1)


def mtdao(params: Sequence[Tensor], nodes: int, options: MTDAOOptions) -> list[Exchange]:
    """The averagings until the periods line up again: each an all-gather of headers, and an all-reduce a bucket."""
    rule, slots = Rule(options, "adam"), slots_of([{"params": params}])
    periods = [period for period in rule.periods.values() if period != "never"]
    cycle, elements, exchanges = lcm(*periods), sum(param.numel() for param in params), []
    late = 10**9 * cycle  # past any warm-up
    for due in filter(None, map(rule.due, range(late, late + cycle, gcd(*periods)))):
        wires = [
            (choose_wire(rule, Topology.of_group(), Traffic(), name, slot), slot) for name in due for slot in slots
        ]
        sent = sum(wire.bytes_sent(slot.param.shape, nodes) for wire, slot in wires)
        buckets = ceil(len(due) * elements / BUCKET_ELEMENTS)
        exchanges.append(Exchange(sent, (nodes - 1) * (1 + 2 * buckets), 1 / cycle))
    return exchanges
