"""How long a step will take. docs/settings.md says what the prediction leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lightning_demo.cli import payloads
from lightning_demo.cli.payloads import Exchange
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.link import Link
from lightning_demo.sync.reducers import AllReduce, Cost


class _Work(NamedTuple):
    """The seconds that a method's step takes beyond AdamW's."""

    fixed: float
    each_parameter: float
    each_parameter_and_node: float = 0


# Fitted to the benchmarks, on one core of an AMD EPYC and on an H100.
_WORK = {
    ("demo", "cpu"): _Work(10e-3, 4e-9, 0.65e-9),
    ("mtdao", "cpu"): _Work(6e-3, 0.7e-9),
    ("demo", "cuda"): _Work(1e-3, 2e-12, 0.45e-12),
    ("mtdao", "cuda"): _Work(1e-3, 0),
}
_MOST_PACKETS = 8  # in two hops, a step does no more work than it would to decode this many


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks: int  # on each node
    bandwidth: float  # bits a second, each way
    latency: float  # the seconds of a round trip
    step_time: float  # on one node alone
    device: str

    def seconds_for(self, exchange: Exchange) -> float:
        return Link(self.bandwidth, self.latency).seconds_for(Cost(exchange.sent_bytes, exchange.rounds))


class Forecast(NamedTuple):
    """An average step."""

    method: str  # as in `strategy=`
    overlap: bool
    sent_bytes: float  # by each node
    computing: float
    waiting: float

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting


def forecast(params: Sequence[Tensor], cluster: Cluster, demo: DeMoOptions, mtdao: MTDAOOptions) -> list[Forecast]:
    """DDP, and each method without and with ``overlap``."""
    return [_ddp(params, cluster), *_demo(params, cluster, demo), *_mtdao(params, cluster, mtdao)]


def _ddp(params: Sequence[Tensor], cluster: Cluster) -> Forecast:
    nbytes = sum(param.nbytes for param in params)
    waiting = Link(cluster.bandwidth, cluster.latency).ddp_waits(nbytes, cluster.nodes, cluster.step_time)
    return Forecast("ddp", False, AllReduce.cost(nbytes, cluster.nodes).sent_bytes, cluster.step_time, waiting)


def _demo(params: Sequence[Tensor], cluster: Cluster, options: DeMoOptions) -> list[Forecast]:
    exchange = payloads.demo(params, cluster.nodes, cluster.ranks, options)
    computing, seconds = _computing("demo", params, cluster), cluster.seconds_for(exchange)
    return [
        Forecast("demo", overlap, exchange.sent_bytes, computing, max(seconds - overlap * cluster.step_time, 0))
        for overlap in (False, True)
    ]


def _mtdao(params: Sequence[Tensor], cluster: Cluster, options: MTDAOOptions) -> list[Forecast]:
    exchanges, computing = payloads.mtdao(params, cluster.nodes, options), _computing("mtdao", params, cluster)
    sent, forecasts = sum(each.frequency * each.sent_bytes for each in exchanges), []
    headers = (cluster.nodes - 1) * cluster.latency  # these are waited for at once
    for overlap in (False, True):
        hidden = MTDAORule(replace(options, overlap=overlap)).delay * computing
        waiting = sum(each.frequency * max(cluster.seconds_for(each) - hidden, headers) for each in exchanges)
        forecasts.append(Forecast("mtdao", overlap, sent, computing, waiting))
    return forecasts


def _computing(method: str, params: Sequence[Tensor], cluster: Cluster) -> float:
    work, elements = _WORK[method, cluster.device], sum(param.numel() for param in params)
    each = work.each_parameter + min(cluster.nodes, _MOST_PACKETS) * work.each_parameter_and_node
    return cluster.step_time + work.fixed + elements * each
