"""What each method would send between nodes, by the code that lays out its real messages."""

from collections.abc import Sequence
from math import ceil, gcd, lcm
from typing import NamedTuple

from torch import Tensor

from lightning_demo.methods.demo.plan import PacketLayout
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.params import ParamSet
from lightning_demo.sync.reducers import AllGather, AllReduce
from lightning_demo.sync.two_hops import TwoHops
from lightning_demo.sync.wires import BUCKET_ELEMENTS


class Exchange(NamedTuple):
    """A reducer's ``Cost``, and how often it is paid."""

    sent_bytes: float  # by each node
    rounds: int  # messages that each wait for the one before
    frequency: float = 1  # in exchanges a step


def demo(params: Sequence[Tensor], nodes: int, ranks: int, options: DeMoOptions) -> Exchange:
    rule = DeMoRule(options)
    layout = PacketLayout(ParamSet([{"params": params}]), rule, ranks)
    reducer = TwoHops if rule.takes_two_hops(nodes) else AllGather
    return Exchange(*reducer.cost(layout.worker_bytes, nodes, layout.header_bytes))


def mtdao(params: Sequence[Tensor], nodes: int, options: MTDAOOptions) -> list[Exchange]:
    """The averagings until the periods line up again: each an all-gather of headers, and an all-reduce a bucket."""
    rule, everything = MTDAORule(options, "adam"), ParamSet([{"params": params}]).all
    periods = [period for period in rule.periods.values() if period != "never"]
    cycle, elements, exchanges = lcm(*periods), sum(param.numel() for param in params), []
    late = 10**9 * cycle  # past any warm-up
    for due in filter(None, map(rule.due, range(late, late + cycle, gcd(*periods)))):
        sent = sum(rule.wire(name, each).cost(each.tensor.shape, nodes)[0] for name in due for each in everything)
        buckets = ceil(len(due) * elements / BUCKET_ELEMENTS)
        rounds = AllGather.cost(0, nodes).rounds + buckets * AllReduce.cost(0, nodes).rounds
        exchanges.append(Exchange(sent, rounds, 1 / cycle))
    return exchanges
